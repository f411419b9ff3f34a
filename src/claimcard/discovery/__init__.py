"""Finding the unit that carries a concept: learned subspaces, dictionaries, scans and steering."""
