"""The tabular MDP, and one file for each task."""
