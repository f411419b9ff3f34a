"""Running a model: the only layer that sets hooks."""
