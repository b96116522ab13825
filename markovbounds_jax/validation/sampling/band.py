"""A simultaneous confidence band for the tails of S = f - E f, over all thresholds, sides and quantiles.

The error rate alpha = 1 - confidence is split by a union bound: `MEAN_ALPHA_FRACTION` of it goes to the interval for
E f, and the rest equally to the limits. If that interval covers E f, the true exceedance count at a threshold lies
between a minimum and a maximum count, and Clopper-Pearson limits are monotone in the count. One pass therefore
estimates both the mean and the tails.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from markovbounds_jax.arguments import Floats, check_choice, raise_invalid_argument
from markovbounds_jax.validation import binomial
from markovbounds_jax.validation.sampling.deviations import Deviations, Integers
from markovbounds_jax.validation.sampling.histogram import Histogram
from markovbounds_jax.validation.sampling.pilot import PilotResult

SIDES = ("upper", "lower", "both")
MEAN_ALPHA_FRACTION = 0.1
_MIN_EXCEEDANCE_COUNT = 10


def check_sides(side: str | Sequence[str]) -> tuple[str, ...]:
    """Return `side` as a tuple of distinct names from `SIDES`, or raise `InputError`."""
    names = side if isinstance(side, list | tuple) else (side,)
    if not names:
        raise_invalid_argument("side", side, "at least one side")
    return tuple(dict.fromkeys(check_choice("side", name, SIDES) for name in names))


class Interval(NamedTuple):
    """Point estimates with their lower and upper confidence limits."""

    estimate: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True)
class Band:
    """The band of a finished run.

    Attributes:
        pilot: The scale, precision and rounding allowance that the pilot selected.
        histogram: The simulated values of f.
        mean: E f, exact or estimated.
        mean_error: The half-width of its interval.
        thresholds: The deviations x at which tails are reported.
        confidence: The probability that every limit holds.
    """

    pilot: PilotResult
    histogram: Histogram
    mean: float
    mean_error: float
    thresholds: Floats
    confidence: float

    @functools.cached_property
    def levels(self) -> Floats:
        """The tail probabilities 0.1, 0.01, ... whose quantiles the run can locate."""
        decades = int(math.log10(self.histogram.replications / _MIN_EXCEEDANCE_COUNT) + 1e-9)
        return np.array([float(f"1e-{decade}") for decade in range(1, decades + 1)])

    @functools.cached_property
    def alpha(self) -> float:
        """The error rate of a single limit."""
        limit_count = 2 * len(SIDES) * (len(self.thresholds) + len(self.levels))
        return (1 - MEAN_ALPHA_FRACTION) * (1 - self.confidence) / limit_count

    def estimate_tail(self, side: str) -> Interval:
        """Estimate P(S >= x), P(-S >= x) or P(|S| >= x) at `thresholds`."""
        trial_count = self.histogram.replications
        truncation_probability = self.pilot.truncation_probability
        min_count, max_count, count = (
            counts[0] + counts[1] if side == "both" else counts[SIDES.index(side)] for counts in self._exceedance_counts
        )
        max_count = np.minimum(max_count, trial_count)  # the two tails overlap if the mean's error exceeds x
        lower = np.maximum(binomial.compute_lower_limit(min_count, trial_count, self.alpha) - truncation_probability, 0)
        upper = np.minimum(binomial.compute_upper_limit(max_count, trial_count, self.alpha) + truncation_probability, 1)
        return Interval(np.minimum(np.maximum(count, min_count), max_count) / trial_count, lower, upper)

    def estimate_quantiles(self, side: str) -> Interval:
        """Estimate the deviation that is exceeded with each probability in `levels`."""
        if side == "both":
            low, high = self._deviations.find_absolute_order_statistics(self._ranks)
        else:
            low, high = (limits[SIDES.index(side)] for limits in self._order_statistics)
        low, high = low.reshape(3, -1), high.reshape(3, -1)
        midpoints = np.where((low[0] <= 0) & (high[0] >= 0), 0, (low[0] + high[0]) / 2)
        estimate = np.where(np.isfinite(midpoints), midpoints, np.nan)
        return Interval(estimate, low[1] - self.mean_error, high[2] + self.mean_error)

    @functools.cached_property
    def _ranks(self) -> Integers:
        """The descending ranks of the quantiles' estimates, then of their lower limits, then of their upper limits."""
        trial_count = self.histogram.replications
        truncation_probability = self.pilot.truncation_probability

        def find_ranks(level: float) -> tuple[int, int]:
            return binomial.find_quantile_ranks(max(level, 0), trial_count, self.alpha)

        levels = self.levels.tolist()
        return np.array(
            [round(level * trial_count) for level in levels]
            + [find_ranks(level + truncation_probability)[1] for level in levels]
            + [find_ranks(level - truncation_probability)[0] for level in levels],
            np.int64,
        )

    @functools.cached_property
    def _deviations(self) -> Deviations:
        return Deviations(self.histogram, self.mean, self.pilot)

    @functools.cached_property
    def _exceedance_counts(self) -> tuple[Integers, Integers, Floats]:
        return self._deviations.count_exceedances(self.thresholds, self.mean_error)

    @functools.cached_property
    def _order_statistics(self) -> tuple[Floats, Floats]:
        return self._deviations.find_order_statistics(self._ranks)
