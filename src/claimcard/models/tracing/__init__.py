"""Learning what runs when in a model, and finding a site among its calls."""
