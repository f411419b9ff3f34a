"""Running a model under edits: with plain hooks, and by faster ways that are checked against them."""
