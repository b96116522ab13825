"""Noise laws with a closed-form sampler. Each derives the constants that the bounds need."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import (
    Floats,
    check_covariance,
    check_integer,
    raise_invalid_argument,
)
from markovbounds_jax.bounds import envelopes
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.draws import Draws, Pair
from markovbounds_jax.chains.noise.base import Noise, check_law
from markovbounds_jax.chains.parameters import Parameter, check_parameter, check_scalar_parameter, replace_fields
from markovbounds_jax.chains.schedules import has_tracers
from markovbounds_jax.numerics.polynomials import compute_laplace_quantile


class Gaussian(Noise):
    """N(0, scale^2).

    Args:
        scale: The standard deviation.

    Raises:
        InputError: `scale` is negative or not finite.

    Example:
        >>> Gaussian(2.0)
        Gaussian(scale=2.0)
    """

    scale: Parameter

    scale_field = "scale"

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = check_scalar_parameter("scale", scale, minimum=0)

    def from_normal(self, z: Array) -> Array:
        return self.scale * z

    @property
    def envelope(self) -> Envelope:
        return envelopes.gaussian(float(self.scale))

    @property
    def gaussian_covariance(self) -> Floats:
        return np.square(self.scale)


class Uniform(Noise):
    """Uniform on [-half_width, half_width].

    Args:
        half_width: The largest absolute value.

    Raises:
        InputError: `half_width` is negative or not finite.
    """

    half_width: Parameter

    scale_field = "half_width"

    def __init__(self, half_width: float = 1.0) -> None:
        self.half_width = check_scalar_parameter("half_width", half_width, minimum=0)

    def from_normal(self, z: Array) -> Array:
        return self.half_width * special.erf(z * math.sqrt(0.5))

    def sample(self, draws: Draws) -> Pair:
        first, second = draws.sample_uniforms()
        return self.half_width * first, self.half_width * second

    @property
    def envelope(self) -> Envelope:
        return envelopes.uniform(float(self.half_width))


class Rademacher(Noise):
    """-scale or +scale, with equal probability.

    Args:
        scale: The absolute value of every draw.

    Raises:
        InputError: `scale` is negative or not finite.
    """

    scale: Parameter

    scale_field = "scale"

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = check_scalar_parameter("scale", scale, minimum=0)

    def from_normal(self, z: Array) -> Array:
        return jnp.where(z < 0, -self.scale, self.scale)

    def sample(self, draws: Draws) -> Pair:
        first, second = draws.sample_words()
        return self.from_normal(first.astype(jnp.int32)), self.from_normal(second.astype(jnp.int32))

    @property
    def envelope(self) -> Envelope:
        return envelopes.rademacher(float(self.scale))


class Laplace(Noise):
    """Density proportional to exp(-|y| / scale).

    Args:
        scale: The mean absolute value.

    Raises:
        InputError: `scale` is negative or not finite.
    """

    scale: Parameter

    scale_field = "scale"

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = check_scalar_parameter("scale", scale, minimum=0)

    def from_normal(self, z: Array) -> Array:
        magnitude = -self.scale * jnp.log(special.erfc(jnp.abs(z) * math.sqrt(0.5)))
        return jnp.where(z < 0, -magnitude, magnitude)

    def sample(self, draws: Draws) -> Pair:
        first, second = (self.scale * compute_laplace_quantile(z) for z in draws.sample_normals())
        return first, second

    @property
    def envelope(self) -> Envelope:
        return envelopes.laplace(float(self.scale))


class VectorGaussian(Noise):
    """N(0, covariance) in d dimensions.

    Args:
        covariance: A (d, d) matrix, which may be singular.

    Raises:
        InputError: `covariance` is not symmetric and positive semidefinite.
    """

    factor: Parameter

    def __init__(self, covariance: ArrayLike) -> None:
        # The symmetric root is unique, so the draws do not depend on the eigenvectors that LAPACK picks.
        if has_tracers(covariance):
            self.factor = _compute_traced_root(jnp.asarray(covariance, float))
        else:
            variances, axes = np.linalg.eigh(check_covariance(covariance))
            self.factor = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T

    @property
    def shape(self) -> tuple[int, ...]:
        return self.factor.shape[:1]

    @property
    def gaussian_covariance(self) -> Floats:
        return self.factor @ self.factor.T

    def get_displayed_fields(self) -> dict[str, object]:
        return {"covariance": self.gaussian_covariance}

    def from_normal(self, z: Array) -> Array:
        factors = jnp.broadcast_to(self.factor, (*z.shape[:-2], *self.factor.shape))  # avoids transposing z
        return jnp.matmul(factors, z, precision="highest")

    @property
    def envelope(self) -> Envelope:
        return envelopes.vector_gaussian(self.gaussian_covariance)


def _compute_traced_root(covariance: Array) -> Array:
    """Return the symmetric root, with a first derivative that is finite at repeated eigenvalues, unlike `eigh`'s."""
    fixed = jax.lax.stop_gradient(covariance)
    variances, axes = jnp.linalg.eigh(fixed)
    roots = jnp.sqrt(jnp.maximum(variances, 0))
    root_sums = roots[None] + roots[:, None]
    with jax.default_matmul_precision("highest"):  # The differential solves Sylvester's equation in the eigenbasis.
        differential = axes.T @ (covariance - fixed) @ axes / jnp.where(root_sums > 0, root_sums, jnp.inf)
        return axes @ (jnp.diag(roots) + differential) @ axes.T


class Independent(Noise):
    """A vector of `dim` independent draws of a scalar law. A vector chain wraps any scalar noise in it.

    Args:
        law: A scalar law.
        dim: The dimension, from 1 to 2^20.

    Raises:
        InputError: `law` is not a scalar law, or `dim` is out of range.
    """

    law: Noise
    dim: int = eqx.field(static=True)

    def __init__(self, law: Noise, dim: int) -> None:
        if check_law("law", law).shape:
            raise_invalid_argument("the shape of law", law.shape, "()")
        self.law = law
        self.dim = check_integer("dim", dim, minimum=1, maximum=2**20)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,)

    @property
    def mean(self) -> Floats:
        return np.full(self.dim, self.law.mean)

    @property
    def gaussian_covariance(self) -> Floats | None:
        variance = self.law.gaussian_covariance
        return None if variance is None else variance * np.eye(self.dim)

    def from_normal(self, z: Array) -> Array:
        return self.law.from_normal(z)

    def sample(self, draws: Draws) -> Pair:
        return self.law.sample(draws.replace(shape=self.shape))

    def split_scale(self) -> tuple[Noise, float]:
        unit_law, factor = self.law.split_scale()
        return replace_fields(self, law=unit_law), factor

    @property
    def envelope(self) -> Envelope:
        if (covariance := self.gaussian_covariance) is not None:
            return envelopes.vector_gaussian(covariance)
        if isinstance(self.law, Uniform):
            return envelopes.cube(float(self.law.half_width), self.dim)
        return envelopes.independent(self.law.envelope, self.dim)


def Cube(half_width: float, dim: int) -> Independent:
    """Return the uniform law on [-half_width, half_width]^dim.

    Args:
        half_width: The largest absolute value of a coordinate.
        dim: The dimension.

    Returns:
        `Independent(Uniform(half_width), dim)`.

    Raises:
        InputError: `half_width` is negative, or `dim` is not a positive integer.

    Example:
        >>> Cube(1.0, 3).shape
        (3,)
    """
    return Independent(Uniform(half_width), dim)


class Shifted(Noise):
    """A law plus a constant, such as a start that is not centred.

    Args:
        law: The law to shift.
        by: A number or a vector. With a vector, a scalar `law` is drawn independently in each coordinate.

    Raises:
        InputError: `by` is not finite, or the shapes do not match.
    """

    law: Noise
    by: Parameter

    def __init__(self, law: Noise, by: ArrayLike) -> None:
        self.by = check_parameter("by", by)
        self.law = fit_shape("law", check_law("law", law), self.by.shape or law.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.law.shape

    @property
    def mean(self) -> Floats:
        return self.law.mean + self.by

    @property
    def gaussian_covariance(self) -> Floats | None:
        return self.law.gaussian_covariance

    def from_normal(self, z: Array) -> Array:
        return self._add_shift(self.law.from_normal(z))

    def sample(self, draws: Draws) -> Pair:
        return jax.tree.map(self._add_shift, self.law.sample(draws))

    def _add_shift(self, values: Array) -> Array:
        return values + jnp.broadcast_to(self.by[..., None], values.shape)

    @property
    def envelope(self) -> Envelope:
        return self.law.envelope


class Zero(Noise):
    """No randomness. A start at the point x is ``Shifted(Zero(), x)``."""

    def from_normal(self, z: Array) -> Array:
        return jnp.zeros_like(z)

    def sample(self, draws: Draws) -> Pair:
        zeros = jnp.zeros((*jnp.shape(draws.pairs), *draws.shape, len(draws.replications)), draws.dtype)
        return zeros, zeros

    @property
    def envelope(self) -> Envelope:
        return envelopes.point_mass()

    @property
    def gaussian_covariance(self) -> Floats:
        return np.zeros(())


def fit_shape(name: str, law: Noise, shape: tuple[int, ...]) -> Noise:
    """Return `law` with draws of `shape`. A scalar law is repeated independently in each coordinate."""
    if len(shape) > 1:
        raise_invalid_argument("the shape of a state", shape, "() or (d,)")
    if law.shape not in ((), shape):
        raise_invalid_argument(f"the shape of {name}", law.shape, f"that of the states, {shape}")
    return law if law.shape == shape else Independent(law, shape[0])
