"""RWT Q-learning (Chai et al., 2026), with tables, kernels or networks."""
