"""Simulated tails, their confidence bands, and their comparison with the bounds."""
