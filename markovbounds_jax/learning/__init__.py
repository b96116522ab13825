"""Empirical risk minimisation for all periods at once, and the choice of a period."""
