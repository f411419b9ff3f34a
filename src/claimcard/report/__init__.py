"""Ways to show a card. Nothing here runs a model."""
