"""Constructors of the `Envelope` of common noise laws.

Everything derives from G(y) = E|y - e| (section 3.1 of the paper), which a shift of the law leaves unchanged in
distribution. Every constant is an upper bound.

Example:
    >>> V, M = gaussian(1.0).bernstein()
    >>> round(V, 4), round(M, 4)
    (1.436, 0.4908)
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import (
    check_covariance,
    check_float,
    check_floats,
    check_instance,
    check_integer,
    raise_invalid_argument,
)
from markovbounds_jax.bounds.laws import scalar, vector
from markovbounds_jax.bounds.noise_constants import Envelope

_MAX_SHAPE = 1e8  # above it the log-density loses the precision that the safety margins need


def _check_scale(name: str, value: float) -> float:
    return check_float(name, value, minimum=0)


def _check_shape(name: str, value: float) -> float:
    return check_float(name, value, greater_than=0, maximum=_MAX_SHAPE)


def point_mass() -> Envelope:
    """Return the envelope of a constant."""
    return rademacher(0.0)


def gaussian(scale: float = 1.0) -> Envelope:
    """Return the envelope of N(0, scale^2).

    Args:
        scale: The standard deviation.

    Raises:
        InputError: `scale` is invalid.
    """
    return Envelope(scalar.build_gaussian(), _check_scale("scale", scale))


def uniform(half_width: float = 1.0) -> Envelope:
    """Return the envelope of the uniform law on [-half_width, half_width].

    Args:
        half_width: Half the length of the interval.

    Raises:
        InputError: `half_width` is invalid.
    """
    return Envelope(scalar.build_uniform(), _check_scale("half_width", half_width))


def rademacher(scale: float = 1.0) -> Envelope:
    """Return the envelope of the law with equal mass at -scale and scale.

    Args:
        scale: The scale, at least 0.

    Raises:
        InputError: `scale` is invalid.
    """
    return Envelope(scalar.build_rademacher(), _check_scale("scale", scale))


def laplace(scale: float = 1.0) -> Envelope:
    """Return the envelope of the law with density exp(-|y| / scale) / (2 scale).

    Args:
        scale: The scale, at least 0.

    Raises:
        InputError: `scale` is invalid.
    """
    return Envelope(scalar.build_laplace(), _check_scale("scale", scale))


def gamma(shape: float, scale: float = 1.0) -> Envelope:
    """Return the envelope of the gamma law.

    `G` refers to the law on [0, inf). The constants also hold for the centred law.

    Args:
        shape: The shape, in (0, 1e8].
        scale: The scale, at least 0.

    Raises:
        InputError: An argument is invalid.
    """
    return Envelope(scalar.build_gamma(_check_shape("shape", shape)), _check_scale("scale", scale))


def beta(a: float, b: float, scale: float = 1.0) -> Envelope:
    """Return the envelope of the beta law.

    `G` refers to the law on [0, scale]. The constants also hold for the centred law.

    Args:
        a: The first shape, in (0, 1e8].
        b: The second shape, in (0, 1e8].
        scale: The scale, at least 0.

    Raises:
        InputError: An argument is invalid.
    """
    return Envelope(scalar.build_beta(_check_shape("a", a), _check_shape("b", b)), _check_scale("scale", scale))


def truncated_normal(low: float, high: float, scale: float = 1.0) -> Envelope:
    """Return the envelope of a standard normal variable truncated to [low, high] and multiplied by `scale`.

    Args:
        low: The lower limit.
        high: The upper limit, above `low`.
        scale: The scale, at least 0.

    Raises:
        InputError: An argument is invalid.
    """
    low = check_float("low", low)
    return Envelope(
        scalar.build_truncated_normal(low, check_float("high", high, greater_than=low)), _check_scale("scale", scale)
    )


def student(df: float, scale: float = 1.0) -> Envelope:
    """Return the envelope of Student's t law, to which no exponential bound applies.

    Args:
        df: The degrees of freedom, above 1. Only moments of lower order are finite.
        scale: The scale, at least 0.

    Raises:
        InputError: An argument is invalid.
    """
    return Envelope(scalar.build_student(check_float("df", df, greater_than=1)), _check_scale("scale", scale))


def empirical(values: ArrayLike) -> Envelope:
    """Return the envelope of the uniform law on a sample.

    Args:
        values: The sample, of shape (m,) or (m, d).

    Raises:
        InputError: `values` is invalid.
    """
    points = check_floats("values", values)
    if points.ndim not in (1, 2) or not points.size:
        raise_invalid_argument("the shape of values", points.shape, "(m,) or (m, d), and not empty")
    dim = points.shape[1] if points.ndim == 2 else None
    points = points[:, 0] if dim == 1 else points
    scale = float(np.ptp(points, axis=0).max())
    if not scale:
        return Envelope(scalar.build_rademacher(), 0.0, dim)
    offsets = (points - points[0]) / scale
    mean_offset = offsets.mean(axis=0)
    return Envelope(vector.build_empirical(offsets - mean_offset, points[0] / scale + mean_offset), scale, dim)


def vector_gaussian(covariance: ArrayLike) -> Envelope:
    """Return the envelope of a centred Gaussian vector.

    Args:
        covariance: A symmetric positive semidefinite matrix of shape (d, d).

    Raises:
        InputError: `covariance` is invalid.
    """
    matrix = check_covariance(covariance)
    dim = len(matrix)
    eigenvalues = np.linalg.eigvalsh(matrix)
    max_eigenvalue = float(eigenvalues[-1])
    if dim == 1 or not max_eigenvalue:
        return Envelope(scalar.build_gaussian(), math.sqrt(max_eigenvalue), dim)
    return Envelope(
        vector.build_gaussian(dim, float(np.sum(np.maximum(eigenvalues, 0) / max_eigenvalue))),
        math.sqrt(max_eigenvalue),
        dim,
    )


def cube(half_width: float, dim: int) -> Envelope:
    """Return the envelope of the uniform law on [-half_width, half_width]^dim.

    Args:
        half_width: Half the length of an edge.
        dim: The dimension.

    Raises:
        InputError: An argument is invalid.
    """
    dim = check_integer("dim", dim, minimum=1)
    return Envelope(
        vector.build_cube(dim) if dim > 1 else scalar.build_uniform(), _check_scale("half_width", half_width), dim
    )


def independent(envelope: Envelope, dim: int) -> Envelope:
    """Return the envelope of a vector of independent copies of a scalar law.

    Args:
        envelope: The envelope of the scalar law.
        dim: The number of copies.

    Raises:
        InputError: An argument is invalid.
    """
    if check_instance("envelope", envelope, Envelope, "laplace(1.0)").dim:
        raise_invalid_argument("the dimension of envelope", envelope.dim, "None, that of a scalar law")
    dim = check_integer("dim", dim, minimum=1)
    return Envelope(vector.build_independent(envelope.law, dim) if dim > 1 else envelope.law, envelope.scale, dim)


def bounded(diameter: float, variance: float | None = None) -> Envelope:
    """Build an envelope valid for any law whose support has this diameter, in any dimension.

    Args:
        diameter: Twice the half-width, for an interval.
        variance: An upper bound on E|e - E e|^2. By default diameter^2 / 2, which holds in every dimension.

    Returns:
        The envelope.

    Raises:
        InputError: `diameter` or `variance` is negative.
    """
    diameter = _check_scale("diameter", diameter)
    variance = math.inf if variance is None else _check_scale("variance", variance)
    if not (diameter and variance):
        return point_mass()
    return Envelope(scalar.build_bounded(1.0, min(0.5, variance / diameter / diameter)), diameter)


def from_distribution(
    law: scalar.ContinuousDistribution, *, tail_scale: float | None = None, tail_index: float | None = None
) -> Envelope:
    """Build the envelope of a continuous scalar law, such as ``scipy.stats.logistic()``.

    The decay of an unbounded tail cannot be computed, so it is declared. It is used only beyond the quantiles
    of level 1e-44, or as far as `law` can compute them. Undeclared, only the variance is used.

    Args:
        law: A frozen SciPy distribution, or an object with its methods `pdf`, `cdf`, `sf`, `ppf`, `isf`, `mean`,
            `var` and `support`.
        tail_scale: Asymptotically, both tails decay at least as fast as exp(-|y| / tail_scale).
        tail_index: Or at least as fast as |y| ** -tail_index.

    Returns:
        The envelope.

    Raises:
        InputError: `law` lacks a method or a finite mean, or its tail is heavier than declared.
    """
    if not all(hasattr(law, name) for name in ("pdf", "cdf", "sf", "ppf", "isf", "mean", "var", "support")):
        raise_invalid_argument(
            "law", law, "a continuous distribution, such as scipy.stats.logistic(); for a discrete one use empirical"
        )
    if tail_scale is not None and tail_index is not None:
        raise_invalid_argument("tail_index", tail_index, "left out when tail_scale is given")
    tail_scale = None if tail_scale is None else check_float("tail_scale", tail_scale, greater_than=0)
    tail_index = None if tail_index is None else check_float("tail_index", tail_index, greater_than=1)
    return Envelope(scalar.build_from_distribution(law, tail_scale, tail_index), 1.0)
