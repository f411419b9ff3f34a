"""Build counterfactual pairs from texts, images, tables and templates."""
