"""A fine histogram of a functional's values: all that a run keeps of them.

Thresholds are deviations from a mean that is known only once the run has ended, so they cannot be counted during it.
The histogram brackets the count at any threshold afterwards, and its totals add up over blocks.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.typing import NDArray

from markovbounds_jax.arguments import Floats
from markovbounds_jax.engine.blocks import Summary
from markovbounds_jax.engine.totals import Totals, get_sparse_counts
from markovbounds_jax.numerics.moments import compute_sample_sd
from markovbounds_jax.numerics.reductions import sum_fused

# A bin is the exponent and the first 12 bits of 1 + |z|, so it is at most (1 + |z|) / 4096 wide. The last is open.
_MANTISSA_BITS = 12
_DROPPED_BITS = 52 - _MANTISSA_BITS
_BITS_OF_ONE = int(np.float64(1).view(np.int64))
_BINS_PER_SIDE = 16 << _MANTISSA_BITS
BIN_COUNT = 2 * _BINS_PER_SIDE


class HistogramTotals(NamedTuple):
    """Over the finite values, with z = (f - centre) / scale: counts by bin, the sum of z and the sum of z^2."""

    counts: Array
    sum: Array
    squares: Array
    not_finite: Array


class HistogramSummary(Summary):
    """Counts values by their distance from `centre`, in units of `scale`."""

    centre: ArrayLike
    scale: ArrayLike

    def __call__(self, measured: Array, valid_mask: Array) -> HistogramTotals:
        z, bins, is_counted = self.locate_values(measured, valid_mask)
        counts = add_counts(jnp.zeros(BIN_COUNT, jnp.int32), bins, is_counted)
        total, squares, not_finite = sum_fused((z, z * z, (valid_mask & ~is_counted).astype(z.dtype)), 0)
        return HistogramTotals(counts, total, squares, not_finite.astype(jnp.int32))

    def locate_values(self, values: Array, valid_mask: Array) -> tuple[Array, Array, Array]:
        """Return z, its bin, and whether it is valid and finite. Where it is not, z is 0."""
        z = (values - self.centre) / self.scale
        is_counted = valid_mask & jnp.isfinite(z)
        z = jnp.where(is_counted, z, 0)
        rank = (lax.bitcast_convert_type(jnp.abs(z) + 1, jnp.int64) - _BITS_OF_ONE) >> _DROPPED_BITS
        rank = jnp.minimum(rank.astype(jnp.int32), _BINS_PER_SIDE - 1)
        return z, jnp.where(z < 0, _BINS_PER_SIDE - 1 - rank, _BINS_PER_SIDE + rank), is_counted


def add_counts(counts: Array, bins: Array, is_counted: Array) -> Array:
    """Add 1 to `counts` at each of `bins` where `is_counted`."""
    indices = jnp.where(is_counted, bins, len(counts)).ravel()
    return counts.at[indices].add(1, mode="drop", wrap_negative_indices=False)


@dataclass(frozen=True)
class Histogram:
    """The occupied bins of a finished run, in increasing order, and the moments of its values."""

    centre: float
    scale: float
    bins: NDArray[np.int64]
    counts: NDArray[np.int64]
    sum: float
    squares: float

    @classmethod
    def from_totals(cls, centre: float, scale: float, totals: Totals) -> Histogram:
        """Convert the sum of the `HistogramTotals` of all blocks."""
        bins, counts, _ = get_sparse_counts(totals, "counts")
        return cls(centre, scale, bins, counts, float(totals["sum"]), float(totals["squares"]))

    @functools.cached_property
    def replications(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        return self.centre + self.scale * self.sum / self.replications

    @property
    def sd(self) -> float:
        return self.scale * float(compute_sample_sd(self.sum, self.squares, self.replications))

    def compute_edges(self, origin: float, indices: slice | NDArray[np.int64] = np.s_[:]) -> tuple[Floats, Floats]:
        """Return the least and the greatest f - origin that each occupied bin can hold, or those at `indices`."""
        bins = self.bins[indices]
        edges = tabulate_edges()
        offset = self.centre - origin
        return self.scale * edges[bins] + offset, self.scale * edges[bins + 1] + offset


@functools.cache
def tabulate_edges() -> Floats:
    """Return the `BIN_COUNT` + 1 edges in z."""
    magnitudes = ((np.arange(_BINS_PER_SIDE + 1) << _DROPPED_BITS) + _BITS_OF_ONE).view(np.float64) - 1
    magnitudes[-1] = np.inf
    return np.concatenate([-magnitudes[:0:-1], magnitudes])
