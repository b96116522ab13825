"""Noise laws drawn through a table of their quantile function.

A draw is Q(Phi(z)) for a standard normal z. As a function of z that is smooth, so a cubic spline gives it to 1e-9
of the law's spread, and the sampler needs no rejection loop.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy import linalg, special

from markovbounds_jax.arguments import Floats, InputError, check_float, raise_invalid_argument
from markovbounds_jax.bounds import envelopes
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.draws import Draws, Pair
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.parameters import Parameter, check_scalar_parameter

_MAX_ABS_Z = 16.0  # in standard deviations of z; the mass beyond is 1e-57
_TOLERANCE = 1e-9
_CELL_COUNTS = (2**11, 2**13, 2**15, 2**17)  # tried in order until the error is within the tolerance


def compute_spline_coefficients(values: Floats) -> Floats:
    """Return the coefficients, cubic first, of the not-a-knot spline through `values` at the integers 0, 1, 2, ...

    `scipy.interpolate.CubicSpline` gives the same numbers, but its import takes longer than a small simulation.
    """
    differences = np.diff(values)
    bands = np.tile([[1.0], [4.0], [1.0]], len(values))
    bands[1, [0, -1]] = 1
    bands[0, 1] = 2
    bands[2, -2] = 2
    first, last = (5 * differences[0] + differences[1]) / 2, (5 * differences[-1] + differences[-2]) / 2
    slopes = linalg.solve_banded((1, 1), bands, np.r_[first, 3 * (differences[:-1] + differences[1:]), last])
    cubic = slopes[:-1] + slopes[1:] - 2 * differences
    return np.stack([cubic, differences - slopes[:-1] - cubic, slopes[:-1], values[:-1]])


@functools.lru_cache(maxsize=64)
def _fit_spline(quantile_function: Callable[..., Floats], *parameters: float) -> Floats:
    """Return the (4, cell_count) coefficients of a cubic spline of `quantile_function` on a uniform grid of z."""
    for cell_count in _CELL_COUNTS:
        values = quantile_function(np.linspace(-_MAX_ABS_Z, _MAX_ABS_Z, 2 * cell_count + 1), *parameters)
        if not np.isfinite(values).all():
            break
        coefficients = compute_spline_coefficients(values[::2])
        error = np.abs(np.polyval(coefficients, 0.5) - values[1::2])
        if (error <= _TOLERANCE * (1 + np.abs(values[1::2]))).all():
            return coefficients
    raise InputError(
        f"the noise parameters {tuple(map(float, parameters))} are too extreme to sample accurately: "
        "use Empirical instead"
    )


def _evaluate_spline(table: Array, z: Array) -> Array:
    cell_count = table.shape[1]
    position = jnp.clip(z, -_MAX_ABS_Z, _MAX_ABS_Z) * (cell_count / (2 * _MAX_ABS_Z))
    left_knot = jnp.minimum(jnp.floor(position), cell_count // 2 - 1)
    cell, offset = left_knot.astype(jnp.int32) + cell_count // 2, position - left_knot
    value, *coefficients = (
        row.at[cell].get(mode="promise_in_bounds", wrap_negative_indices=False) for row in jnp.asarray(table)
    )
    for coefficient in coefficients:
        value = value * offset + coefficient
    return value


def _compute_quantiles(z: Floats, lower: Callable[[Floats], Floats], upper: Callable[[Floats], Floats]) -> Floats:
    """Return the quantiles at Phi(z), from functions of each tail's probability, since 1 - p would round."""

    return np.concatenate([lower(special.ndtr(z[z < 0])), upper(special.ndtr(-z[z >= 0]))])


def _compute_standard_gamma_quantiles(z: Floats, shape: float) -> Floats:
    lower, upper = (functools.partial(invert, shape) for invert in (special.gammaincinv, special.gammainccinv))
    return (_compute_quantiles(z, lower, upper) - shape) / shape**0.5


def _compute_standard_beta_quantiles(z: Floats, a: float, b: float) -> Floats:
    lower, upper = (functools.partial(invert, a, b) for invert in (special.betaincinv, special.betainccinv))
    return (_compute_quantiles(z, lower, upper) - a / (a + b)) / _compute_beta_sd(a, b)


def _compute_beta_sd(a: float, b: float) -> float:
    return (a * b / (a + b + 1)) ** 0.5 / (a + b)


def _compute_truncated_normal_quantiles(z: Floats, low: float, high: float) -> Floats:

    if low + high > 0:  # Phi keeps its relative accuracy on the left only
        return -_compute_truncated_normal_quantiles(-z, -high, -low)
    # Phi(quantile) = Phi(-z) Phi(low) + Phi(z) Phi(high)
    quantile = special.ndtri_exp(
        np.logaddexp(special.log_ndtr(-z) + special.log_ndtr(low), special.log_ndtr(z) + special.log_ndtr(high))
    )
    # The mean is (phi(low) - phi(high)) / (Phi(high) - Phi(low)), with each difference divided by its larger term.
    inverse_mills_ratio = np.sqrt(2 / np.pi) / special.erfcx(-high / np.sqrt(2))
    mean = (
        -inverse_mills_ratio
        * np.expm1((high - low) * (high + low) / 2)
        / np.expm1(special.log_ndtr(low) - special.log_ndtr(high))
    )
    return np.clip(quantile, low, high) - mean


def _compute_arcsinh_student_quantiles(z: Floats, df: float) -> Floats:

    return -np.sign(z) * np.arcsinh(special.stdtrit(df, special.ndtr(-np.abs(z))))


class _TabulatedNoise(Noise):
    """A scalar law whose `from_normal` reads a spline table."""

    scale: eqx.AbstractVar[Parameter]
    table: eqx.AbstractVar[Parameter]

    def from_normal(self, z: Array) -> Array:
        return self.scale * _evaluate_spline(self.table, z)

    def sample(self, draws: Draws) -> Pair:
        first, second = draws.end_stage(draws.sample_normals())
        return self.from_normal(first), self.from_normal(second)


class Gamma(_TabulatedNoise):
    """A gamma variable minus its mean. ``Gamma(1)`` is a centred exponential.

    Args:
        shape: The shape parameter, above 0. It is stored as `k`.
        scale: The scale parameter, at least 0.

    Raises:
        InputError: A parameter is out of range, or too extreme to tabulate.
    """

    k: Parameter
    scale: Parameter
    table: Parameter = eqx.field(repr=False)

    scale_field = "scale"

    def __init__(self, shape: float, scale: float = 1.0) -> None:
        self.k = np.float64(check_float("shape", shape, greater_than=0))
        self.scale = check_scalar_parameter("scale", scale, minimum=0)
        self.table = _fit_spline(_compute_standard_gamma_quantiles, self.k) * self.k**0.5

    def get_displayed_fields(self) -> dict[str, object]:
        return {"shape": self.k, "scale": self.scale}

    @property
    def envelope(self) -> Envelope:
        return envelopes.gamma(float(self.k), float(self.scale))


class Beta(_TabulatedNoise):
    """`scale` times a Beta(a, b) variable, minus its mean.

    Args:
        a, b: The shape parameters, above 0.
        scale: The length of the support, at least 0.

    Raises:
        InputError: A parameter is out of range, or too extreme to tabulate.
    """

    a: Parameter
    b: Parameter
    scale: Parameter
    table: Parameter = eqx.field(repr=False)

    scale_field = "scale"

    def __init__(self, a: float, b: float, scale: float = 1.0) -> None:
        self.a = np.float64(check_float("a", a, greater_than=0))
        self.b = np.float64(check_float("b", b, greater_than=0))
        self.scale = check_scalar_parameter("scale", scale, minimum=0)
        self.table = _fit_spline(_compute_standard_beta_quantiles, self.a, self.b) * _compute_beta_sd(self.a, self.b)

    @property
    def envelope(self) -> Envelope:
        return envelopes.beta(float(self.a), float(self.b), float(self.scale))


class TruncatedNormal(_TabulatedNoise):
    """`scale` times a standard normal conditioned on [low, high], minus its mean.

    Args:
        low, high: The limits in standard deviations, with low < high.
        scale: The standard deviation before truncation, at least 0.

    Raises:
        InputError: A parameter is out of range, or too extreme to tabulate.
    """

    low: Parameter
    high: Parameter
    scale: Parameter
    table: Parameter = eqx.field(repr=False)

    scale_field = "scale"

    def __init__(self, low: float, high: float, scale: float = 1.0) -> None:
        self.low, self.high = np.float64(check_float("low", low)), np.float64(check_float("high", high))
        if not self.low < self.high:
            raise_invalid_argument("high", high, f"above low = {low}")
        self.scale = check_scalar_parameter("scale", scale, minimum=0)
        self.table = _fit_spline(_compute_truncated_normal_quantiles, self.low, self.high)

    @property
    def envelope(self) -> Envelope:
        return envelopes.truncated_normal(float(self.low), float(self.high), float(self.scale))


class StudentT(_TabulatedNoise):
    """`scale` times Student's t. It has no exponential moment.

    Args:
        df: The degrees of freedom, above 1 so that the mean exists.
        scale: A factor, at least 0.

    Raises:
        InputError: A parameter is out of range, or too extreme to tabulate.
    """

    df: Parameter
    scale: Parameter
    table: Parameter = eqx.field(repr=False)

    scale_field = "scale"

    def __init__(self, df: float, scale: float = 1.0) -> None:
        self.df = np.float64(check_float("df", df, greater_than=1))
        self.scale = check_scalar_parameter("scale", scale, minimum=0)
        self.table = _fit_spline(_compute_arcsinh_student_quantiles, self.df)

    def from_normal(self, z: Array) -> Array:
        # `jnp.sinh` is several times slower on a CPU, for relative accuracy near 0 that the spline does not have.
        exponential = jnp.exp(_evaluate_spline(self.table, z))
        return self.scale * (0.5 * (exponential - 1 / exponential))

    @property
    def envelope(self) -> Envelope:
        return envelopes.student(float(self.df), float(self.scale))
