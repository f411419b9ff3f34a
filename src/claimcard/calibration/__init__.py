"""Models whose true effect is known, and the error rates of an audit on them."""
