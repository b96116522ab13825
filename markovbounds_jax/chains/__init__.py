"""Noise laws, chains, functionals, losses and predictors, and the one scan that drives them."""
