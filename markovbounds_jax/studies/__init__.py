"""Study files, sweeps over their settings, and the store of their results."""
