"""Simulated decision problems with a known truth, for judging what is learned from logs."""
