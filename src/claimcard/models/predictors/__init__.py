"""Models that can only be called: scikit-learn's, and functions. They have outputs, and no sites."""
