"""The words, pictures and pages of `shift`, `fit` and `evaluate`."""
