"""Fast paths for edits. Each calls the model's own modules, and is checked against plain hooks."""
