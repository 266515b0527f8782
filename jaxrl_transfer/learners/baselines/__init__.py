"""Learners that ignore, pool or simply follow their sources."""
