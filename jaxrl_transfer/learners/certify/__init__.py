"""The learner that proves its policy to be near the best."""
