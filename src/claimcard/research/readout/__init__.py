"""The geometry of a language model's unembedding: its metric, concept directions and categories."""
