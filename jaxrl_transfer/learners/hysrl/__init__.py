"""HySRL (Qu et al., 2024), and the two algorithms that it is made of."""
