"""Bounds on the risk of fitted predictors, from constants alone (section 4 of the paper)."""
