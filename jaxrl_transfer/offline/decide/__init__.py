"""`fit` and `evaluate`: sources help to choose a policy, and only the target judges it."""
