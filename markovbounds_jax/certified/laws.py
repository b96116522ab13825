"""Scalar laws with their distribution functions, stop-loss functions and complex moment generating functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from markovbounds_jax.arguments import Floats
from markovbounds_jax.certified.fourier import Complexes, TiltError

type TailFunction = Callable[[Floats], tuple[Floats, Floats]]

MAX_QUADRATURE_ORDER = 2**11


class Tails(NamedTuple):
    """Four functions of y, each with a small relative error in the tail where it tends to 0."""

    cdf: Floats  # P(e <= y)
    survival: Floats  # P(e > y)
    lower_stop_loss: Floats  # E max(y - e, 0)
    upper_stop_loss: Floats  # E max(e - y, 0)


@dataclass(frozen=True)
class ScalarLaw:
    """The law of e = mean + scale * u, where u is centred.

    Attributes:
        lower_tail: y -> (P(u <= y), E max(y - u, 0)), called for y < 0.
        upper_tail: y -> (P(u > y), E max(u - y, 0)), called for y >= 0.
        log_mgf: z -> log E exp(zu), on any branch; None if u has no exponential moment.
        unit_variation: The total variation of the density of u on the whole line; infinite without a density.
        unit_spread: The standard deviation of u, or a substitute. It only selects grids.
        unit_support: The smallest interval that contains u.
        mgf_cost: The number of complex exponentials in one value of `log_mgf`.
        atom_count: The number of values of a discrete law.
    """

    lower_tail: TailFunction
    upper_tail: TailFunction
    log_mgf: Callable[[Complexes], Complexes] | None
    unit_variation: float
    unit_spread: float
    unit_support: tuple[float, float] = (-math.inf, math.inf)
    mgf_cost: int = 1
    atom_count: float = math.inf
    mean: float = 0.0
    scale: float = 1.0

    def transform(self, factor: float, offset: float = 0.0) -> ScalarLaw:
        """Return the law of `factor` * e + `offset`, for `factor` >= 0."""
        law = replace(self, mean=factor * self.mean + offset, scale=factor * self.scale)
        return law if law.scale else build_discrete_law(np.array([law.mean]))

    @property
    def total_variation(self) -> float:
        return self.unit_variation / self.scale

    @property
    def spread(self) -> float:
        return self.unit_spread * self.scale

    @property
    def support(self) -> tuple[float, float]:
        return self.mean + self.scale * self.unit_support[0], self.mean + self.scale * self.unit_support[1]

    def compute_tails(self, y: Floats) -> Tails:
        """Evaluate each tail on its own side of the mean, and derive the complementary functions from it."""
        deviations = y - self.mean
        is_upper = deviations >= 0
        tail, stop_loss = np.empty(y.shape), np.empty(y.shape)
        for mask, function in ((is_upper, self.upper_tail), (~is_upper, self.lower_tail)):
            tail[mask], stop_loss[mask] = function(deviations[mask] / self.scale)
        stop_loss = self.scale * np.maximum(stop_loss, 0)
        complement = 1 - tail
        return Tails(
            np.where(is_upper, complement, tail),
            np.where(is_upper, tail, complement),
            stop_loss + np.maximum(deviations, 0),
            stop_loss - np.minimum(deviations, 0),
        )


def _reflect(tail: TailFunction) -> TailFunction:
    return lambda y: tail(-y)


def build_gaussian_law() -> ScalarLaw:
    """Build N(0, 1)."""
    peak = 1 / math.sqrt(2 * math.pi)

    def compute_tail(y: Floats) -> tuple[Floats, Floats]:
        survival = special.ndtr(-y)
        return survival, peak * np.exp(-y * y / 2) - y * survival

    return ScalarLaw(_reflect(compute_tail), compute_tail, lambda z: z * z / 2, 2 * peak, 1.0)


def build_uniform_law() -> ScalarLaw:
    """Build the uniform law on [-1, 1]."""

    def compute_tail(y: Floats) -> tuple[Floats, Floats]:
        survival = np.maximum(1 - y, 0) / 2
        return survival, survival**2

    def compute_log_mgf(z: Complexes) -> Complexes:
        z = np.where(z.real < 0, -z, z)
        return z + np.log(-np.expm1(-2 * z) / (2 * z))

    return ScalarLaw(_reflect(compute_tail), compute_tail, compute_log_mgf, 1.0, 3**-0.5, (-1.0, 1.0))


def build_laplace_law() -> ScalarLaw:
    """Build the law with density exp(-|y|) / 2."""

    def compute_tail(y: Floats) -> tuple[Floats, Floats]:
        survival = np.exp(-y) / 2
        return survival, survival

    def compute_log_mgf(z: Complexes) -> Complexes:
        _check_below_pole(np.abs(z.real))
        return -np.log(1 - z * z)

    return ScalarLaw(_reflect(compute_tail), compute_tail, compute_log_mgf, 1.0, math.sqrt(2))


def _check_below_pole(tilts: Floats) -> None:
    if tilts.max() >= 0.999:
        raise TiltError(f"the moment generating function has a pole at 1, and the tilt is {tilts.max():g}")


def build_student_law(df: float) -> ScalarLaw:
    """Build Student's law with `df` > 1 degrees of freedom."""
    peak = math.exp(-special.betaln(df / 2, 0.5)) / math.sqrt(df)

    def compute_tail(y: Floats) -> tuple[Floats, Floats]:
        survival = special.stdtr(df, -y)
        return survival, peak * df / (df - 1) * np.exp((1 - df) / 2 * np.log1p(y * y / df)) - y * survival

    return ScalarLaw(_reflect(compute_tail), compute_tail, None, 2 * peak, math.sqrt(df / max(df - 2, df / 3)))


def build_gamma_law(shape: float) -> ScalarLaw:
    """Build the centred gamma law of scale 1."""

    def compute_tail(y: Floats, sign: int) -> tuple[Floats, Floats]:
        x = np.maximum(y + shape, 0)
        tail = (special.gammaincc if sign > 0 else special.gammainc)(shape, x)
        return tail, np.exp(special.xlogy(shape, x) - x - special.gammaln(shape)) - sign * y * tail

    def compute_log_mgf(z: Complexes) -> Complexes:
        _check_below_pole(z.real)
        return -shape * (special.log1p(-z) + z)

    peak = math.exp(special.xlogy(shape - 1, shape - 1) - shape + 1 - math.lgamma(shape)) if shape >= 1 else math.inf
    tails = (lambda y: compute_tail(y, -1)), (lambda y: compute_tail(y, 1))
    return ScalarLaw(*tails, compute_log_mgf, 2 * peak, math.sqrt(shape), (-shape, math.inf))


def build_beta_law(a: float, b: float) -> ScalarLaw:
    """Build the centred Beta(a, b) law."""
    mean = a / (a + b)
    log_beta = special.betaln(a, b)

    def compute_lower_tail(y: Floats, a: float, b: float) -> tuple[Floats, Floats]:
        x = np.maximum(y + a / (a + b), 0)
        cdf = special.betainc(a, b, x)
        return cdf, y * cdf + np.exp(special.xlogy(a, x) + special.xlog1py(b, -x) - log_beta) / (a + b)

    def compute_log_mgf(z: Complexes) -> Complexes:
        # An m-point Gauss rule is exact to degree 2m - 1. With this m, the Taylor remainder of exp(zu) about the
        # midpoint is below exp(-100) E exp(u Re z).
        order = 2 ** math.ceil(math.log2(32 + 1.5 * np.abs(z).max()))
        if order > MAX_QUADRATURE_ORDER:
            raise TiltError(f"the beta law needs {order} quadrature nodes, more than {MAX_QUADRATURE_ORDER}")
        nodes, masses = _compute_beta_quadrature(order, a, b)
        return compute_discrete_log_mgf(z[..., None] * (nodes - mean), masses)

    peak = math.inf
    if min(a, b) >= 1:
        mode = (a - 1) / (a + b - 2) if a + b > 2 else 0.5
        peak = math.exp(special.xlogy(a - 1, mode) + special.xlog1py(b - 1, -mode) - log_beta)
    tails = (lambda y: compute_lower_tail(y, a, b)), (lambda y: compute_lower_tail(-y, b, a))
    spread = math.sqrt(a * b / (a + b + 1)) / (a + b)
    return ScalarLaw(*tails, compute_log_mgf, 2 * peak, spread, (-mean, 1 - mean), mgf_cost=256)


@lru_cache(maxsize=32)
def _compute_beta_quadrature(order: int, a: float, b: float) -> tuple[Floats, Floats]:
    with np.errstate(all="ignore"):
        nodes, weights = special.roots_jacobi(order, b - 1, a - 1)
    if not np.isfinite(weights).all():
        raise TiltError(f"the quadrature weights of Beta({a:g}, {b:g}) overflow at order {order}")
    return (nodes + 1) / 2, weights / weights.sum()


def _compute_log_normal_mass(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return log(Phi(high) - Phi(low)), from the tail in which Phi has a small relative error."""
    is_reflected = (low + high).real > 0
    low, high = np.where(is_reflected, -high, low), np.where(is_reflected, -low, high)
    log_low, log_high = special.log_ndtr(low), special.log_ndtr(high)
    with np.errstate(divide="ignore"):
        return log_high + np.log(-np.expm1(log_low - log_high))


def build_truncated_normal_law(low: float, high: float) -> ScalarLaw:
    """Build the centred law of a standard normal variable conditioned on [`low`, `high`]."""
    log_mass = float(_compute_log_normal_mass(np.array(low), np.array(high)))

    def compute_density(x: Floats | float) -> Floats:
        return np.exp(-np.square(np.asarray(x)) / 2 - log_mass) / math.sqrt(2 * math.pi)

    mean = float(compute_density(low) - compute_density(high))
    variance = 1 + float((low - mean) * compute_density(low) - (high - mean) * compute_density(high))

    def compute_upper_tail(x: Floats, end: float) -> tuple[Floats, Floats]:
        x = np.minimum(x, end)
        survival = np.exp(_compute_log_normal_mass(x, np.array(end)) - log_mass)
        return survival, compute_density(x) - compute_density(end) - x * survival

    return ScalarLaw(
        lambda y: compute_upper_tail(-y - mean, -low),
        lambda y: compute_upper_tail(y + mean, high),
        lambda z: z * (z / 2 - mean) + _compute_log_normal_mass(low - z, high - z) - log_mass,
        2 * float(compute_density(min(max(0, low), high))),
        math.sqrt(variance),
        (low - mean, high - mean),
        mgf_cost=8,
    )


def build_discrete_law(values: Floats) -> ScalarLaw:
    """Build the law of an entry of `values` drawn with equal probabilities."""
    atoms, counts = np.unique(values, return_counts=True)
    masses = counts / len(values)
    mean = float(atoms @ masses)
    atoms = atoms - mean
    # Entry i of each table sums over the atoms with an index below i, or with an index from i on.
    lower_mass, lower_moment = (np.append(0, np.cumsum(terms)) for terms in (masses, masses * atoms))
    upper_mass, upper_moment = (np.append(np.cumsum(terms[::-1])[::-1], 0) for terms in (masses, masses * atoms))

    def compute_tail(y: Floats, mass: Floats, moment: Floats, sign: int) -> tuple[Floats, Floats]:
        indices = np.searchsorted(atoms, y, side="right")
        return mass[indices], sign * (moment[indices] - y * mass[indices])

    return ScalarLaw(
        lambda y: compute_tail(y, lower_mass, lower_moment, -1),
        lambda y: compute_tail(y, upper_mass, upper_moment, 1),
        lambda z: compute_discrete_log_mgf(z[..., None] * atoms, masses),
        math.inf,
        math.sqrt(atoms**2 @ masses),
        (atoms[0], atoms[-1]),
        mgf_cost=len(atoms),
        atom_count=len(atoms),
        mean=mean,
    )


def compute_discrete_log_mgf(exponents: Complexes, masses: Floats) -> Complexes:
    """Return the logarithm of the mean of exp(`exponents`) over the last axis."""
    shifts = exponents.real.max(axis=-1)
    return np.asarray(shifts + np.log(np.exp(exponents - shifts[..., None]) @ masses), np.complex128)
