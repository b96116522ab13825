"""A vector of independent noises with different laws."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from markovbounds_jax.arguments import Floats, raise_invalid_argument
from markovbounds_jax.bounds.laws.majorant import ExponentialTail, Majorant, PowerTail, Tail
from markovbounds_jax.bounds.laws.unit import UnitLaw
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.model import Model
from markovbounds_jax.chains.noise.base import Noise


class Joint(Noise):
    """A vector whose coordinates are independent, each with a scalar law of its own.

    Args:
        laws: The law of each coordinate.

    Raises:
        InputError: `laws` is not a list of one or more scalar laws.

    Example:
        >>> import markovbounds_jax as mb
        >>> Joint([mb.Gaussian(2.0), mb.Rademacher()]).envelope.variance
        5.0
    """

    laws: tuple[Noise, ...]

    def __init__(self, laws: Sequence[Noise]) -> None:
        is_list = isinstance(laws, list | tuple) and len(laws) > 0
        if not (is_list and all(isinstance(law, Noise) and not law.shape for law in laws)):
            raise_invalid_argument("laws", laws, "a list of scalar laws, such as [Gaussian(), Uniform()]")
        self.laws = tuple(laws)

    def iterate_user_models(self) -> Iterator[Model]:
        yield from super().iterate_user_models()
        for law in self.laws:
            yield from law.iterate_user_models()

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.laws),)

    @property
    def mean(self) -> Floats:
        return np.array([law.mean for law in self.laws])

    @property
    def gaussian_covariance(self) -> Floats | None:
        variances = [law.gaussian_covariance for law in self.laws]
        return None if any(variance is None for variance in variances) else np.diag(np.array(variances))

    def from_normal(self, z: Array) -> Array:
        return jnp.stack([law.from_normal(z[..., index, :]) for index, law in enumerate(self.laws)], axis=-2)

    @property
    def envelope(self) -> Envelope:
        return _build_envelope(tuple(law.envelope for law in self.laws))


@functools.lru_cache(maxsize=128)
def _build_envelope(coordinates: tuple[Envelope, ...]) -> Envelope:
    """G <= sum_i G_i = sum_i w_i (G_i / w_i), which the w-mixture of the G_i / w_i dominates in convex order."""
    dimension = len(coordinates)
    random_coordinates = [envelope for envelope in coordinates if envelope.scale]
    if not random_coordinates:
        return Envelope(coordinates[0].law, 0.0, dimension)
    scale = max(envelope.scale for envelope in random_coordinates)
    envelopes = [envelope.scaled(1 / scale) for envelope in random_coordinates]
    sizes = np.array([envelope.scale * envelope.law.size for envelope in envelopes])
    weights = sizes / sizes.sum()
    components = [
        _scale_majorant(envelope.law.majorant, envelope.scale / weight, weight)
        for envelope, weight in zip(envelopes, weights.tolist(), strict=True)
    ]
    majorant = Majorant(
        np.concatenate([component.values for component in components]),
        np.concatenate([component.masses for component in components]),
        _merge_tails([component.tail for component in components if component.tail]),
        min_order=max(component.min_order for component in components),
    )

    def G(y: Floats) -> Floats:
        if dimension == 1:  # `Envelope.G` has removed the last axis.
            y = y[..., None]
        return np.sum([envelope.G(scale * y[..., index]) for index, envelope in enumerate(coordinates)], 0) / scale

    law = UnitLaw(
        G,
        majorant,
        variance=sum(envelope.variance for envelope in envelopes),
        diameter=math.hypot(*(envelope.diameter for envelope in envelopes)),
        sigma=max(envelope.sigma for envelope in envelopes),
        moment_order=min(envelope.moment_order for envelope in envelopes),
    )
    return Envelope(law, scale, dimension)


def _scale_majorant(majorant: Majorant, factor: float, weight: float) -> Majorant:
    """Multiply the values by `factor` and the masses by `weight`."""
    tail = majorant.tail
    if isinstance(tail, ExponentialTail):
        tail = replace(tail, scale=factor * tail.scale)
    if tail is not None:
        tail = replace(tail, mass=weight * tail.mass, start=factor * tail.start)
    return Majorant(factor * majorant.values, weight * majorant.masses, tail, min_order=majorant.min_order)


def _merge_tails(tails: Sequence[Tail]) -> Tail | None:
    """Return one tail that dominates each of `tails` stochastically, with their total mass."""
    if not tails:
        return None
    mass = sum(tail.mass for tail in tails)
    start = max(tail.start for tail in tails)
    scale = max((tail.scale for tail in tails if isinstance(tail, ExponentialTail)), default=0.0)
    order = min(tail.order for tail in tails)
    if order == math.inf:
        return ExponentialTail(mass, start, scale)
    # start + scale E <= s exp(E / order) for s = max(start, scale order), and exp(E / order) is Pareto.
    return PowerTail(mass, max(start, scale * order), order)
