"""The penalty of the Bayesian information criterion, ``N deviance(risk) + penalty(T)`` with N the number of pairs."""

import numpy as np
lazy from scipy.special import betaincinv

from markovbounds_jax.arguments import Floats
from markovbounds_jax.learning.layout.eligibility import find_max_eligible_period

MAX_FALSE_POSITIVE_RATE = 0.03


def compute_bic_penalties(
    periods: np.ndarray, pair_counts: np.ndarray, coefficient_count: int, dimension: int
) -> Floats:
    """Return the (periods, batch) penalties of series with `pair_counts` pairs; infinite for an ineligible period.

    The penalty is log N for each parameter, and a phase has ``coefficient_count * dimension`` parameters. In a short
    series that is too small, so it is raised until, by the F test, the probability that any period beats the shortest
    candidate on noise alone is at most `MAX_FALSE_POSITIVE_RATE`. With 400 pairs or more, it is hardly ever raised.
    """
    distinct_counts, inverse = np.unique(np.maximum(pair_counts, 1), return_inverse=True)
    pair_count = distinct_counts[None].astype(np.float64)
    parameter_count = coefficient_count * periods[:, None].astype(np.float64)
    rank = np.arange(1, len(periods))[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        critical_ratio = betaincinv(
            (pair_count - parameter_count[1:]) / 2,
            (parameter_count[1:] - parameter_count[0]) / 2,
            MAX_FALSE_POSITIVE_RATE / (rank * (rank + 1)),
        )
        penalty = parameter_count * np.log(pair_count)
        critical_penalty = penalty[:1] - pair_count * np.log(critical_ratio)
        penalty[1:] = np.fmax(penalty[1:], critical_penalty)
    return (dimension * penalty)[:, inverse] + mask_ineligible_periods(periods, pair_counts, coefficient_count)


def mask_ineligible_periods(periods: np.ndarray, pair_counts: np.ndarray, coefficient_count: int) -> Floats:
    """Return a (periods, batch) penalty: infinite for a period with too few cycles, except the shortest; else 0."""
    max_period = np.maximum(find_max_eligible_period(pair_counts, coefficient_count), periods[0])
    return np.where(periods[:, None] > max_period[None], np.inf, 0.0)
