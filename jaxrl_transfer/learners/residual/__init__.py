"""The default learner for vector states."""
