"""Changing the concept, in the input or at a site, and estimating what that does, with intervals."""
