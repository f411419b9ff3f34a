"""The user's rows and examples, the files that they come from, and counterfactual pairs."""
