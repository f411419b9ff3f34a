"""Research tools that stand apart from an audit."""
