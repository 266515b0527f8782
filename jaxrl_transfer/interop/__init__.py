"""Tasks and environments from other packages, which are optional."""
