"""One adapter for each library of predictors."""
