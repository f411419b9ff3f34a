"""Changes of the concept, and estimates of what they do to the output."""
