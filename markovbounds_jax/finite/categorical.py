"""Probability vectors: validation, and sampling from one standard normal draw.

States are ordered by increasing probability, so every small probability is an interval in the lower tail of the
normal law. Floats resolve it to a small relative error there, which they would not do near the median.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import special

from markovbounds_jax.arguments import Floats, InputError, check_floats
from markovbounds_jax.bounds import envelopes
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.parameters import check_parameter
from markovbounds_jax.chains.schedules import has_tracers

MAX_UNROLLED_STATE_COUNT = 6  # up to this count, selects fuse into the step's kernel and are faster than gathers


def check_probabilities(name: str, value: ArrayLike) -> Floats:
    """Return `value` in float64 after checking that its last axis sums to 1, up to the rounding of its dtype."""
    if has_tracers(value):  # as in `check_parameter`
        return check_parameter(name, value)
    probabilities = check_floats(name, value, minimum=0)
    totals = probabilities.sum(axis=-1, keepdims=True)
    invalid = np.abs(totals - 1) > (1e-6 if np.asarray(value).dtype == np.float32 else 1e-9)
    if invalid.any():
        index = tuple(np.argwhere(invalid)[0].tolist())
        label = name + "".join(f"[{entry}]" for entry in index[:-1])
        hint = "; entry [i][j] is the probability of moving from i to j" if probabilities.ndim > 1 else ""
        raise InputError(f"{label} must sum to 1, got {totals[index]:.12g}: divide it by its sum{hint}")
    return probabilities / totals


def select_state_value(values: Array, state: Array) -> Array:
    """Return `values[state]`, for a state that is held in a float."""
    if len(values) > MAX_UNROLLED_STATE_COUNT:
        return values.at[state.astype(jnp.int32)].get(mode="clip")
    value = values[0]
    for index in range(1, len(values)):
        value = jnp.where(state == index, values[index], value)
    return value


class SamplingTable(eqx.Module):
    """Inverse distribution functions: a draw z gives `states[..., j]`, where j counts the `thresholds` at most z."""

    thresholds: Floats | Array
    states: Floats | Array

    @classmethod
    def from_probabilities(cls, probabilities: Floats) -> Self:
        """Build the table of each probability vector along the last axis."""
        if has_tracers(probabilities):
            thresholds = jax.scipy.special.ndtri(jnp.sort(probabilities).cumsum(axis=-1)[..., :-1])
            return cls(jax.lax.stop_gradient(thresholds), jnp.argsort(probabilities).astype(float))
        order = np.argsort(probabilities, axis=-1, kind="stable")
        cumulative = np.take_along_axis(probabilities, order, -1).cumsum(axis=-1)
        return cls(special.ndtri(cumulative[..., :-1]), order.astype(float))

    def select_state(self, z: Array) -> Array:
        """Return the state for each draw in `z`, from a table of one probability vector."""
        state = jnp.broadcast_to(self.states[0], z.shape)
        for index in range(len(self.thresholds)):
            state = jnp.where(z >= self.thresholds[index], self.states[index + 1], state)
        return state

    def search_state(self, row_index: tuple[Array, ...], z: Array) -> Array:
        """Return the state for each draw in `z` by binary search, in the probability vector at `row_index`."""
        thresholds = jnp.asarray(self.thresholds)
        count = self.thresholds.shape[-1]
        rank = jnp.zeros(z.shape, jnp.int32)
        for bit in reversed(range(count.bit_length())):
            candidate = jnp.minimum(rank + (1 << bit), count)
            rank = jnp.where(z >= thresholds.at[*row_index, candidate - 1].get(mode="clip"), candidate, rank)
        return jnp.asarray(self.states).at[*row_index, rank].get(mode="clip")


class Categorical(Noise):
    """A law on the states 0..K-1, from checked probabilities. Its envelope refers to the discrete metric."""

    probabilities: Floats
    table: SamplingTable = eqx.field(repr=False)

    def __init__(self, probabilities: Floats) -> None:
        self.probabilities = probabilities
        self.table = SamplingTable.from_probabilities(probabilities)

    def from_normal(self, z: Array) -> Array:
        return self.table.search_state((), z)

    @property
    def mean(self) -> Floats:
        return np.asarray(self.probabilities @ np.arange(len(self.probabilities)))

    @property
    def envelope(self) -> Envelope:
        return envelopes.bounded(float(np.count_nonzero(self.probabilities) > 1))
