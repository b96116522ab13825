"""Laws on the line, at unit scale."""

import math
from functools import cache, lru_cache
from typing import Any, Protocol

import numpy as np
from scipy import special

from markovbounds_jax.arguments import Floats, raise_invalid_argument
from markovbounds_jax.bounds.laws.cells import KNOT_PROBABILITIES, Cells, Function, build_mean_distance
from markovbounds_jax.bounds.laws.majorant import Majorant, PowerTail, build_discrete_majorant
from markovbounds_jax.bounds.laws.unit import UnitLaw


class ContinuousDistribution(Protocol):
    """The methods of a frozen SciPy distribution that are called."""

    def cdf(self, x: Floats, /) -> Floats: ...
    def sf(self, x: Floats, /) -> Floats: ...
    def ppf(self, q: Floats, /) -> Floats: ...
    def isf(self, q: Floats, /) -> Floats: ...
    def mean(self) -> float: ...
    def var(self) -> float: ...
    def support(self) -> tuple[float, float]: ...


def _build_closed_form(
    knots: Floats,
    cdf: Function,
    sf: Function,
    excess: Function,
    *,
    variance: float,
    mean: float = 0.0,
    support: tuple[float, float] = (-math.inf, math.inf),
    sigma: float = math.inf,
    moment_order: float = math.inf,
    is_log_concave: bool = False,
    tail_scale: float | None = None,
    tail_index: float | None = None,
) -> UnitLaw:
    """A law with a formula for excess(y) = E[e - mean; e > y], so that G(y) = (y - mean)(cdf - sf) + 2 excess."""

    def G(y: Floats) -> Floats:
        clipped = np.clip(y, *support)
        return (y - mean) * (cdf(clipped) - sf(clipped)) + 2 * excess(clipped)

    cells = Cells.from_knots(knots, cdf, sf, *support)
    cells = cells.drop_distant_endpoints(mean) if is_log_concave else cells
    means = cells.compute_cell_means(mean, excess(cells.knots))
    majorant, deviation = (
        cells.build_majorant(g, means, tail_scale=tail_scale, tail_index=tail_index)
        for g in (G(cells.knots), np.abs(cells.knots - mean))
    )
    return UnitLaw(G, majorant, variance, support[1] - support[0], sigma, deviation, moment_order)


def _build_symmetric(upper_knots: Floats, sf: Function, excess: Function, **properties: Any) -> UnitLaw:
    knots = np.concatenate([-upper_knots[1:], [0.0], upper_knots[1:]])
    return _build_closed_form(knots, lambda y: sf(-y), sf, excess, **properties)


def _compute_normal_density(y: float | Floats) -> Floats:
    return np.exp(-np.square(np.clip(y, -40, 40)) / 2) / math.sqrt(2 * math.pi)


@cache
def build_gaussian() -> UnitLaw:
    return _build_symmetric(
        -special.ndtri(KNOT_PROBABILITIES), lambda y: special.ndtr(-y), _compute_normal_density, variance=1.0, sigma=1.0
    )


@cache
def build_uniform() -> UnitLaw:
    return _build_symmetric(
        np.linspace(0, 1, 2001),
        lambda y: (1 - y) / 2,
        lambda y: (1 - y * y) / 4,
        variance=1 / 3,
        support=(-1.0, 1.0),
        sigma=math.sqrt(2 / math.pi),
    )


@cache
def build_rademacher() -> UnitLaw:
    unit_atom = build_discrete_majorant(np.ones(1), np.ones(1))
    return UnitLaw(lambda y: np.abs(y).clip(min=1), unit_atom, variance=1.0, diameter=2.0, deviation=unit_atom)


@cache
def build_laplace() -> UnitLaw:
    def sf(y: Floats) -> Floats:
        half = np.exp(-np.abs(y)) / 2
        return np.where(y > 0, half, 1 - half)

    return _build_symmetric(
        -np.log(2 * KNOT_PROBABILITIES), sf, lambda y: (1 + np.abs(y)) * sf(np.abs(y)), variance=2.0, tail_scale=1.0
    )


@lru_cache(maxsize=128)
def build_student(df: float) -> UnitLaw:
    def excess(y: Floats) -> Floats:
        """(df + y^2) density(y) / (df - 1)."""
        log_shape = -(df - 1) / 2 * np.log1p(y * y / df) - special.betaln(df / 2, 0.5)
        return math.sqrt(df) / (df - 1) * np.exp(log_shape)

    def sf(y: Floats) -> Floats:
        return special.stdtr(df, -y)

    knots = -special.stdtrit(df, KNOT_PROBABILITIES)
    # y density(y) / sf(y) increases towards df, so its value at the last knot is a safe Pareto index.
    last = knots[-1:]
    index = float((last * excess(last) * (df - 1) / (df + last**2) / sf(last))[0])
    variance = df / (df - 2) if df > 2 else math.inf
    return _build_symmetric(knots, sf, excess, variance=variance, moment_order=df, tail_index=min(index, df))


@lru_cache(maxsize=128)
def build_gamma(shape: float) -> UnitLaw:
    return _build_closed_form(
        np.append(special.gammaincinv(shape, KNOT_PROBABILITIES), special.gammainccinv(shape, KNOT_PROBABILITIES[1:])),
        lambda y: special.gammainc(shape, y),
        lambda y: special.gammaincc(shape, y),
        lambda y: np.exp(special.xlogy(shape, y) - y - special.gammaln(shape)),
        mean=shape,
        variance=shape,
        support=(0.0, math.inf),
        is_log_concave=shape > 1,
        tail_scale=1.0 if shape <= 1 else None,  # up to shape 1 the hazard rate is at least 1
    )


@lru_cache(maxsize=128)
def build_beta(a: float, b: float) -> UnitLaw:
    quantiles = np.append(
        special.betaincinv(a, b, KNOT_PROBABILITIES[::2]), 1 - special.betaincinv(b, a, KNOT_PROBABILITIES[2::2])
    )
    return _build_closed_form(
        np.append(quantiles, np.linspace(0, 1, 2001)),
        lambda y: special.betainc(a, b, y),
        lambda y: special.betainc(b, a, 1 - y),
        lambda y: np.exp(special.xlogy(a, y) + special.xlog1py(b, -y) - special.betaln(a, b)) / (a + b),
        mean=a / (a + b),
        variance=a * b / ((a + b) ** 2 * (a + b + 1)),
        support=(0.0, 1.0),
        is_log_concave=min(a, b) >= 1,
    )


@lru_cache(maxsize=128)
def build_truncated_normal(low: float, high: float) -> UnitLaw:
    def compute_interval_mass(a: float | Floats, b: float | Floats) -> Floats:
        return np.where(a > 0, special.ndtr(-a) - special.ndtr(-b), special.ndtr(b) - special.ndtr(a))

    mass = float(compute_interval_mass(low, high))
    density_at_low, density_at_high = _compute_normal_density(low), _compute_normal_density(high)
    if mass < 1e-200 or high - low < 1e-3 * max(1, abs(low)):
        # The formulas cancel here. Truncation never raises the variance above 1.
        return build_bounded(high - low, min(1.0, (high - low) ** 2 / 4), sigma=1.0)
    mean = float(density_at_low - density_at_high) / mass
    return _build_closed_form(
        np.linspace(max(low, -math.hypot(min(high, 0), 14)), min(high, math.hypot(max(low, 0), 14)), 8001),
        lambda y: compute_interval_mass(low, y) / mass,
        lambda y: compute_interval_mass(y, high) / mass,
        lambda y: (
            np.where(
                y > mean,
                _compute_normal_density(y) - density_at_high - mean * compute_interval_mass(y, high),
                _compute_normal_density(y) - density_at_low + mean * compute_interval_mass(low, y),
            )
            / mass
        ),
        mean=mean,
        variance=float(1 + (low * density_at_low - high * density_at_high) / mass - mean**2),
        support=(low, high),
        is_log_concave=True,
        sigma=1.0,
    )


def build_bounded(diameter: float, variance: float, sigma: float = math.inf) -> UnitLaw:
    """G <= diameter and E G^2 <= 2 variance, so G^2 is dominated in convex order by a law on two points."""
    upper_mass = min(1.0, 2 * variance / diameter**2)
    majorant = Majorant(np.array([0.0, diameter]), np.array([1 - upper_mass, upper_mass]), min_order=2.0)
    return UnitLaw(lambda y: np.full_like(y, diameter), majorant, variance, diameter, sigma)


def build_from_distribution(law: ContinuousDistribution, tail_scale: float | None, tail_index: float | None) -> UnitLaw:
    """Build the unit law of a continuous distribution. Each cell's mass goes to the endpoint with the larger value."""
    low, high = map(float, law.support())
    mean, variance = float(law.mean()), float(law.var())
    if not math.isfinite(mean):
        raise_invalid_argument("the mean of law", mean, "finite")
    variance = variance if variance > 0 else math.inf
    if math.isinf(high - low) and tail_scale is None and tail_index is None:
        if variance == math.inf:
            raise_invalid_argument("tail_index", None, "given for a law of infinite variance")
        chebyshev = Majorant(np.zeros(1), np.ones(1), PowerTail(1.0, math.sqrt(2 * variance), 2.0))
        return UnitLaw(lambda y: np.sqrt((y - mean) ** 2 + variance), chebyshev, variance, moment_order=2.0)

    with np.errstate(all="ignore"):
        cells = Cells.from_knots(
            np.append(law.ppf(KNOT_PROBABILITIES), law.isf(KNOT_PROBABILITIES[1:])), law.cdf, law.sf, low, high
        )
    _check_declared_tail(cells, mean, tail_scale, tail_index)
    knots = cells.knots
    overshoots = np.abs(knots[[0, -1]] - mean) / (tail_index - 1) if tail_index else np.full(2, tail_scale or 0.0)
    G = build_mean_distance(
        np.append(knots[0] - overshoots[0], knots),
        np.append(knots, knots[-1] + overshoots[1]),
        np.concatenate([cells.below[:1], cells.masses, cells.above[-1:]]),
    )
    majorant, deviation = (
        cells.build_majorant(g, None, tail_scale=tail_scale, tail_index=tail_index)
        for g in (G(knots), np.abs(knots - mean))
    )
    order = tail_index if tail_index and majorant.tail else math.inf
    return UnitLaw(G, majorant, variance, high - low, deviation=deviation, moment_order=order)


def _check_declared_tail(cells: Cells, mean: float, tail_scale: float | None, tail_index: float | None) -> None:
    """Raise `InputError` if the declared tail is lighter than the law's over the outermost computable cells."""
    for knots, probabilities in ((cells.knots, cells.below), (cells.knots[::-1], cells.above[::-1])):
        if probabilities[0] == 0:
            continue
        inner_index = int(np.searchsorted(probabilities, math.sqrt(probabilities[0])))
        log_decay = math.log(probabilities[inner_index] / probabilities[0])
        outer_distance, inner_distance = abs(knots[0] - mean), abs(knots[inner_index] - mean)
        if tail_scale and tail_scale < 0.99 * (observed := (outer_distance - inner_distance) / log_decay):
            raise_invalid_argument("tail_scale", tail_scale, f"at least {observed:.3g}, which the law's far tail shows")
        if tail_index and tail_index > 1.01 * (observed := log_decay / math.log(outer_distance / inner_distance)):
            raise_invalid_argument("tail_index", tail_index, f"at most {observed:.3g}, which the law's far tail shows")
