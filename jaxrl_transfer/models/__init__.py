"""What is learned: counts, the posterior, and approximators."""
