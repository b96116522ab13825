"""Noise resampled from data."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import Floats, check_floats, raise_invalid_argument
from markovbounds_jax.bounds import envelopes
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.chains.draws import Draws, Pair
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.parameters import Parameter


class Empirical(Noise):
    """The uniform law on a sample. The sample is not centred.

    Args:
        values: Numbers of shape (m,), or vectors of shape (m, d).

    Raises:
        InputError: `values` is empty, not finite, or of another shape.

    Example:
        >>> float(Empirical([1, 2, 6]).mean)
        3.0
    """

    values: Parameter

    def __init__(self, values: ArrayLike) -> None:
        values = check_floats("values", values)
        if values.ndim not in (1, 2) or values.size == 0:
            raise_invalid_argument("the shape of values", values.shape, "(m,) or (m, d), with at least one value")
        # Sorted, so that `from_normal` is monotone.
        self.values = np.sort(values) if values.ndim == 1 else values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    @property
    def mean(self) -> Floats:
        return np.mean(self.values, axis=0)

    def from_normal(self, z: Array) -> Array:
        probability = special.ndtr(z[..., 0, :] if self.shape else z)
        return self._take_rows(jnp.minimum((probability * len(self.values)).astype(jnp.int32), len(self.values) - 1))

    def sample(self, draws: Draws) -> Pair:
        # One word would favour some values by m / 2^32, so each index takes two.
        first, second = (_scale_to_index(len(self.values), *draws.sample_words(lane)) for lane in (0, 1))
        first, second = draws.end_stage((first, second))
        return self._take_rows(first), self._take_rows(second)

    def _take_rows(self, index: Array) -> Array:
        rows = jnp.asarray(self.values).at[index].get(mode="promise_in_bounds")
        return jnp.swapaxes(rows, -1, -2) if self.shape else rows

    @property
    def envelope(self) -> Envelope:
        return _compute_envelope(np.asarray(self.values).tobytes(), self.values.shape)


@functools.lru_cache(maxsize=4)
def _compute_envelope(values: bytes, shape: tuple[int, ...]) -> Envelope:
    return envelopes.empirical(np.frombuffer(values).reshape(shape))


def _scale_to_index(count: int, high: Array, low: Array) -> Array:
    """Return floor(count * u) for the 64-bit fraction u = high.low, in 32-bit arithmetic."""
    factor = np.uint32(count)
    low_product = high * factor
    return _multiply_high(high, factor) + (low_product + _multiply_high(low, factor) < low_product)


def _multiply_high(word: Array, factor: np.uint32) -> Array:
    """Return the high 32 bits of the 64-bit product."""
    word_high, word_low = word >> 16, word & 0xFFFF
    factor_high, factor_low = factor >> 16, factor & 0xFFFF
    middle = word_high * factor_low + (word_low * factor_low >> 16)
    return word_high * factor_high + (middle >> 16) + ((middle & 0xFFFF) + word_low * factor_high >> 16)
