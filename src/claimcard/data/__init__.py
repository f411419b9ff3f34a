"""Model inputs and examples, file readers, and counterfactual pair construction."""
