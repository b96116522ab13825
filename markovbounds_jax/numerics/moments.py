"""Sample moments from the sums that blocks of replications accumulate."""

import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import Floats


def compute_sample_sd(total: ArrayLike, squared_total: ArrayLike, count: int) -> Floats:
    """Return the sample standard deviation of `count` values from their sum and their sum of squares.

    The result is NaN if `count` is 1. To avoid cancellation, the values should be centred before they are summed.
    """
    total = np.asarray(total, np.float64)
    if count < 2:
        return np.full(total.shape, np.nan)
    centred_squares = np.subtract(squared_total, total**2 / count)
    return np.sqrt(np.maximum(centred_squares, 0) / (count - 1))
