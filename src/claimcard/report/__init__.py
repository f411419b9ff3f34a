"""`Document` and its renderers. Nothing here knows a particular result."""
