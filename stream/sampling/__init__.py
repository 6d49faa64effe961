"""Chooses the samples that are trained on, and exports them as a table."""
