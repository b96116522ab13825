"""Exact (Clopper-Pearson) confidence limits from binomial counts."""

import bisect
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from markovbounds_jax.arguments import Floats

_CACHE_SIZE = 2**16  # an inversion takes microseconds, and the scenarios of a study repeat most counts


def compute_lower_limit(counts: NDArray[np.int64], trial_count: int, alpha: float) -> Floats:
    """Return the Clopper-Pearson lower limits, each above the true value with probability at most `alpha`."""
    return _map_counts(_invert_lower_limit, counts, trial_count, alpha)


def compute_upper_limit(counts: NDArray[np.int64], trial_count: int, alpha: float) -> Floats:
    """Return the Clopper-Pearson upper limits, each below the true value with probability at most `alpha`."""
    return _map_counts(_invert_upper_limit, counts, trial_count, alpha)


def _map_counts(
    invert: Callable[[int, int, float], float], counts: ArrayLike, trial_count: int, alpha: float
) -> Floats:
    counts = np.asarray(counts)
    return np.array([invert(count, trial_count, alpha) for count in counts.ravel().tolist()]).reshape(counts.shape)


@functools.lru_cache(_CACHE_SIZE)
def _invert_lower_limit(count: int, trial_count: int, alpha: float) -> float:
    return float(special.betaincinv(float(count), float(trial_count - count + 1), alpha)) if count else 0.0


@functools.lru_cache(_CACHE_SIZE)
def _invert_upper_limit(count: int, trial_count: int, alpha: float) -> float:
    return float(special.betainccinv(count + 1.0, float(trial_count - count), alpha)) if count < trial_count else 1.0


@functools.lru_cache(maxsize=256)
def find_quantile_ranks(level: float, trial_count: int, alpha: float) -> tuple[int, int]:
    """Return the descending ranks of two order statistics that bracket the quantile of tail probability `level`.

    Each limit fails with probability at most `alpha`. The first rank gives the upper limit. Ranks 0 and
    `trial_count` + 1 mean an infinite limit.
    """
    ranks = range(1, trial_count + 1)
    # With B ~ Binomial(trial_count, level), P(B >= k) is the incomplete beta function at (k, trial_count - k + 1).
    upper_rank = bisect.bisect(ranks, False, key=lambda k: special.betaincc(k, trial_count - k + 1, level) > alpha)
    lower_rank = bisect.bisect(ranks, False, key=lambda k: special.betainc(k, trial_count - k + 1, level) <= alpha)
    return upper_rank, lower_rank + 1
