"""The default learner for finite tasks."""
