"""The claim card: its data, its files and its report."""
