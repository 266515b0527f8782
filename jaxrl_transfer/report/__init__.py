"""A sweep's statistics, figures and page, from its tables alone.

Every other page is made with the same `html`, `style` and `numbers`, which do not import JAX.
"""
