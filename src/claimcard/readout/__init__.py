"""The geometry of a language model's readout: its metric, concept directions and categories."""
