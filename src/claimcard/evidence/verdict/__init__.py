"""The rules that turn evidence into a verdict. They are pure functions, so a stored card can be re-evaluated."""
