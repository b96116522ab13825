"""Blocks of replications: their size, their evaluation on devices, and the merging of their summaries."""
