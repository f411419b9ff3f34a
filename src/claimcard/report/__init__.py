"""`Document`, its renderers and the shared figure style. Nothing here knows any particular result."""
