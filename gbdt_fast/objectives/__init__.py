"""Losses, link functions and evaluation metrics, and the per-row metadata that they read."""
