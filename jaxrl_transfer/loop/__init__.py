"""Rollouts, runs, scores and source collection. Everything here can be traced."""
