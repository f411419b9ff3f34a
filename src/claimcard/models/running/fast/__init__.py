"""Fast paths for edits. Each drives the model's own modules, and is checked against plain hooks before use."""
