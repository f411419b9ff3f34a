"""Where in a network the effect travels: sites, candidate subspaces and their checks."""
