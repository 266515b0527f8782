"""One algorithm in each file."""
