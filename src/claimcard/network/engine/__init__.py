"""Running a network under edits, and generating text."""
