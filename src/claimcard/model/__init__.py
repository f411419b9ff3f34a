"""The `Model` protocol, `Subject`, and everything needed to call a predictor without PyTorch."""
