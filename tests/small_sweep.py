"""A sweep that compiles quickly, shared by the tests of the sweep and the command line."""

import tomllib

TEXT = """
seeds = 3
episodes = 40
checkpoints = 4

[task]
name = "hard-mdp"
horizon = 4

[learners.reward-free]
reachability = 0
"""
CONFIG = tomllib.loads(TEXT)
