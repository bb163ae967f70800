"""Trained trees, and two ways to evaluate them: vectorized steps, or row-by-row traversal."""
