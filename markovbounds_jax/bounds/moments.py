"""Bounds that need only a few moments, and so cover heavy tails."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from markovbounds_jax.arguments import Floats, check_float
from markovbounds_jax.bounds.base import Formula, NotApplicable
from markovbounds_jax.bounds.laws.unit import LEVELS, POINTS_PER_OCTAVE, UnitLaw
from markovbounds_jax.bounds.weights import FRACTIONS, Source

# The truncation levels that Fuk-Nagaev tries, as indices into LEVELS: denser in the range of light tails.
_TRUNCATION_INDICES = np.unique(
    np.r_[
        2 * POINTS_PER_OCTAVE : 9 * POINTS_PER_OCTAVE,
        9 * POINTS_PER_OCTAVE : 24 * POINTS_PER_OCTAVE : 4,
        0 : len(LEVELS) : 16,
    ]
)
_ROUNDING_EXPONENT = 38  # exp(-38) is below float64 rounding error


class Cantelli(Formula):
    """P(S >= x) <= v / (v + x^2), when Var S <= v."""

    def __init__(self, v: float) -> None:
        self.v = check_float("v", v, greater_than=0)

    def _compute_log_tail(self, x: Floats) -> Floats:
        return -np.logaddexp(0, 2 * np.log(x) - math.log(self.v))

    def _compute_deviation(self, u: Floats) -> Floats:
        return math.sqrt(self.v) * np.exp(u / 2) * np.sqrt(-np.expm1(-u))


class Markov(Formula):
    """P(S >= x) <= min_p E|S|^p / x^p, from bounds on log E|S|^p."""

    def __init__(self, p: Floats, log_moments: Floats) -> None:
        self.p, self.log_moments = p, log_moments

    def _compute_log_tail(self, x: Floats) -> Floats:
        return (self.log_moments - self.p * np.log(x)[:, None]).min(axis=1)

    def _compute_deviation(self, u: Floats) -> Floats:
        return np.exp(((self.log_moments + u[:, None]) / self.p).min(axis=1))


def _interpolate_log_moments(
    sources: Sequence[Source], min_order: float, max_order: float
) -> tuple[Floats, list[Floats]]:
    """Return the orders in [`min_order`, `max_order`] that all `sources` have, and log E G^p (convex in p) for each."""
    return _tabulate_log_moments(tuple((source.name, source.law) for source in sources), min_order, max_order)


@lru_cache(maxsize=256)
def _tabulate_log_moments(
    named_laws: tuple[tuple[str, UnitLaw], ...], min_order: float, max_order: float
) -> tuple[Floats, list[Floats]]:
    name, heaviest = min(named_laws, key=lambda named_law: named_law[1].moment_table[0][-1])
    p = heaviest.moment_table[0]
    p = p[(min_order <= p) & (p <= max_order)]
    if not len(p):
        raise NotApplicable(f"the {name} has no moment of order {min_order:g}")
    return p, [np.interp(p, *law.moment_table) for _, law in named_laws]


def build_von_bahr_esseen(sources: Sequence[Source]) -> Markov:
    """E|S|^p <= 2^(2-p) sum_t w_t^p E G_t^p, for 1 <= p <= 2."""
    p, moments = _interpolate_log_moments(sources, 1, 2)
    terms = [source.weights.bound_log_power_sums(p) + moment for source, moment in zip(sources, moments, strict=True)]
    return Markov(p, (2 - p) * math.log(2) + reduce(np.logaddexp, terms))


def build_marcinkiewicz_zygmund(sources: Sequence[Source]) -> Markov:
    """||S||_p^2 <= (p - 1) sum_t w_t^2 ||G_t||_p^2, for p >= 2, with the constant of Rio (2009)."""
    p, moments = _interpolate_log_moments(sources, 2, math.inf)
    terms = [math.log(source.weights.squares) + 2 / p * moment for source, moment in zip(sources, moments, strict=True)]
    return Markov(p, p / 2 * (np.log(p - 1) + reduce(np.logaddexp, terms)))


def _compute_bennett_h(r: Floats) -> Floats:
    """Return Bennett's h(r) = (1 + r) ln(1 + r) - r, or a tight lower bound for small r, where that form cancels."""
    values = (1 + r) * np.log1p(r) - r
    return values if r.min() >= 1e-4 else np.where(r < 1e-4, r * r / (2 + r), values)


@cache
def _tabulate_bennett_inverse() -> tuple[Floats, Floats]:
    """Return log h(r) and log r on a grid that is densest where their relation is not linear."""
    log_r = 4 * np.sinh(np.linspace(-5.16, 4.8, 4001))
    return np.log(_compute_bennett_h(np.exp(log_r))), log_r


class FukNagaev(Formula):
    """P(S >= x) <= sum_t P(w_t G_t > y) + exp(-(v / y^2) h(x y / v)) at the best y, with Bennett's function h.

    Args:
        v: A bound on the sum of the increments' conditional variances.
        y: Truncation levels.
        exceedance_bounds: The first sum at each level.
    """

    def __init__(self, v: float, y: Floats, exceedance_bounds: Floats) -> None:
        # A higher level helps only if its exceedance probability is lower.
        keep_mask = exceedance_bounds < 1
        keep_mask[1:] &= exceedance_bounds[1:] < np.minimum.accumulate(exceedance_bounds[:-1])
        keep_mask[-1] |= not keep_mask.any()
        self.v = v
        self.y = y[keep_mask]
        self.exceedance_bounds = exceedance_bounds[keep_mask]

    def _select_levels(self, u: float) -> tuple[Floats, Floats]:
        """Return y and the first sum at the levels that can matter for a tail probability of at least exp(-`u`).

        The second term increases with y, so the list ends where the first becomes smaller than rounding error.
        """
        count = 1 + np.count_nonzero(self.exceedance_bounds > math.exp(-u - _ROUNDING_EXPONENT))
        return self.y[:count], self.exceedance_bounds[:count]

    def _compute_log_tail(self, x: Floats) -> Floats:
        y, exceedance_bounds = self._select_levels(x.max() ** 2 / (2 * self.v))  # h(r) <= r^2 / 2
        ratio = y / self.v
        log_bennett = _compute_bennett_h(np.minimum(ratio[:, None] * x, 1e150)) * (-1 / (ratio * y))[:, None]
        # After underflow, only a level with exceedance probability 0 improves the bound.
        total = np.log((exceedance_bounds[:, None] + np.exp(np.maximum(log_bennett, -700))).min(axis=0))
        return total if exceedance_bounds[-1] else np.minimum(total, log_bennett[-1])

    def _compute_deviation(self, u: Floats) -> Floats:
        y, exceedance_bounds = self._select_levels(u.max())
        ratio = y / self.v
        exponents = u[:, None]
        remaining_fraction = 1 - np.exp(np.minimum(np.log(exceedance_bounds) + exponents, 0))
        target: Floats = (exponents - np.log(remaining_fraction)) * (ratio * y)
        target = np.minimum(np.maximum(target, 1e-300), 1e100)
        r = np.exp(np.interp(np.log(target), *_tabulate_bennett_inverse()))
        # h is convex, so a Newton step ends above the root, where the bound is valid.
        r -= (_compute_bennett_h(r) - target) / np.log1p(r)
        return np.where(target < 1e100, r / ratio, np.inf).min(axis=1)


@lru_cache(maxsize=128)
def _tabulate_survival_windows(law: UnitLaw) -> tuple[Floats, int]:
    """Return windows[i, j] = P(G > LEVELS[i + j] size), and how many truncation levels precede its constant end."""
    table = law.survival_table  # nonincreasing, so that its last entry bounds all later ones
    windows = sliding_window_view(np.append(table, np.full(len(FRACTIONS) - 1, table[-1])), len(FRACTIONS))
    return windows, 1 + int(_TRUNCATION_INDICES.searchsorted(np.count_nonzero(table > table[-1])))


def build_fuk_nagaev(sources: Sequence[Source], v: float) -> FukNagaev:
    """Build the Fuk-Nagaev bound for `sources` and variance bound `v`, with the weights rounded up."""
    tables = [_tabulate_survival_windows(source.law) for source in sources]
    sizes = [source.law.size * source.weights.largest for source in sources]
    indices = _TRUNCATION_INDICES[: max(level_count for _, level_count in tables)]
    y = LEVELS[indices] * max(sizes)
    exceedance_bounds = np.zeros(len(y))
    for source, (windows, _), size in zip(sources, tables, sizes, strict=True):
        rows = indices if size == max(sizes) else (LEVELS * size).searchsorted(y, side="right") - 1
        # A weight j lattice steps below the largest shifts the table index by j.
        counts = source.weights.counts_rounded_up[::-1].copy()
        exceedance_bounds += windows[rows, : len(counts)] @ counts
    return FukNagaev(v, y, exceedance_bounds)
