"""The posterior over a target given its counts and its sources'."""
