"""`Document` and its renderers. Nothing here depends on a particular kind of result."""
