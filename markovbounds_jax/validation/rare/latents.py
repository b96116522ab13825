"""Paths as functions of latent standard normals, which the samplers modify whatever the noise law.

Paths are always simulated in float64. Their latent normals are drawn in float32, whose truncation near 7.4 does not
limit a sampler, because it shifts, scales or accumulates them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.base import Chain
from markovbounds_jax.chains.draws import Draws, Pair
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.parameters import replace_fields
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.numerics.backend import is_cpu
from markovbounds_jax.numerics.reductions import materialise_arrays


def sample_latent_normals(draws: Draws, pairs: Array, shape: tuple[int, ...]) -> Pair:
    """Two arrays of float32 standard normals, of shape (*pairs.shape, *shape, batch)."""
    draws = draws.replace(dtype="float32", pairs=pairs, shape=shape, staged=is_cpu())
    return materialise_arrays(draws.sample_normals()) if draws.staged else draws.sample_normals()


def flatten_coordinates(batch: Array) -> Array:
    """Reshape (..., batch) to (coordinates, batch)."""
    return batch.reshape(-1, batch.shape[-1])


class Latents(NamedTuple):
    """The latent normals of a batch of paths: of the start, and of the odd and the even steps, one row per pair."""

    start: Array
    odd: Array
    even: Array

    @classmethod
    def from_draws(cls, model: ValuesJob, draws: Draws, iteration: Array | int = 0) -> Latents:
        """Normals that are independent between values of `iteration`. An even n leaves the last even step unused."""
        pair_count = max(1, model.n // 2)
        first_pair = jnp.asarray(iteration * (pair_count + 1)).astype(jnp.uint32)
        start = sample_latent_normals(draws, first_pair, model.chain.start.shape)[0]
        step_pairs = first_pair + 1 + lax.iota(jnp.uint32, pair_count)
        return cls(start, *sample_latent_normals(draws, step_pairs, model.chain.noise.shape))

    def substitute_noise(self, chain: Chain) -> Chain:
        """`chain` with these normals instead of its random draws."""
        start = _ReplayedNoise(chain.start, self.start[None], self.start[None])
        return replace_fields(chain, start=start, noise=_ReplayedNoise(chain.noise, self.odd, self.even))

    def compute_max_magnitude(self) -> Array:
        """The largest absolute latent normal of each path."""
        return jnp.stack([jnp.abs(flatten_coordinates(normals)).max(0) for normals in self]).max(0)


class _ReplayedNoise(Noise):
    """A law whose draws come from stored normals, so that the ordinary scan and every functional can use them."""

    law: Noise
    odd: Array
    even: Array

    def sample(self, draws: Draws) -> Pair:
        rows = (normals.at[jnp.maximum(draws.pairs, 0)].get(mode="clip") for normals in (self.odd, self.even))
        first, second = (self.from_normal(row.astype(draws.dtype)) for row in rows)
        return first, second

    def from_normal(self, z: Array) -> Array:
        return self.law.from_normal(z)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.law.shape

    @property
    def envelope(self) -> Envelope:
        return self.law.envelope
