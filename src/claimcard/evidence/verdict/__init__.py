"""From evidence to a verdict. These are pure functions, so a stored card can be judged again."""
