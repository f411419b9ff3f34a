"""Running a model under edits: with plain hooks, and on fast paths that are checked against them."""
