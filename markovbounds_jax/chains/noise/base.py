"""The base class of noise laws."""

import abc
from typing import ClassVar

import numpy as np
from jax import Array

from markovbounds_jax.arguments import (
    Floats,
    check_instance,
)
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.draws import Draws, Pair
from markovbounds_jax.chains.model import Model
from markovbounds_jax.chains.parameters import replace_fields


class Noise(Model):
    """The law of a chain's noise, or of its start. A subclass implements `from_normal` and `envelope`."""

    scale_field: ClassVar[str | None] = None  # the field that multiplies every draw

    @abc.abstractmethod
    def from_normal(self, z: Array) -> Array:
        """Map standard normals of shape (..., *self.shape, batch) to draws of this law, of the same shape."""

    @property
    @abc.abstractmethod
    def envelope(self) -> Envelope:
        """The function G(y) = E|y - e| and the constants that follow from it, for the Euclidean norm."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw: () or (d,)."""
        return ()

    @property
    def mean(self) -> Floats:
        """The mean, of shape `shape`. A law that is not centred overrides it."""
        return np.zeros(self.shape)

    @property
    def gaussian_covariance(self) -> Floats | None:
        """The variance, or the covariance matrix, if the law is Gaussian or a point."""
        return None

    def sample(self, draws: Draws) -> Pair:
        """Return the noise of two consecutive steps. Override it only with a faster sampler of the same law."""
        first, second = draws.replace(shape=self.shape or draws.shape).sample_normals()
        return self.from_normal(first), self.from_normal(second)

    def split_scale(self) -> tuple[Noise, float]:
        """Return a law and a factor whose product is this law. Scenarios with the same unit law share their draws."""
        if self.scale_field is None:
            return self, 1.0
        return replace_fields(self, **{self.scale_field: np.float64(1)}), float(getattr(self, self.scale_field))


def check_law(name: str, law: object) -> Noise:
    """Return `law` after checking that it is a `Noise`."""
    return check_instance(name, law, Noise, "Gaussian(1.0)")
