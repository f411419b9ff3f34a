"""Questions about a model besides its outputs: its default sites, its inputs, its head and its symmetries."""
