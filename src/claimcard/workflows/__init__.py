"""The four workflows: screen, audit, repair and gate."""
