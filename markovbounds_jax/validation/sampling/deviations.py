"""Counts and order statistics of the deviations S = f - E f and -S, from a histogram of f."""

import numpy as np
from numpy.typing import NDArray

from markovbounds_jax.arguments import Floats
from markovbounds_jax.validation.sampling.histogram import BIN_COUNT, Histogram, tabulate_edges
from markovbounds_jax.validation.sampling.pilot import PilotResult

type Integers = NDArray[np.int64]

_ROUNDING_RANGE = 4  # scales, within which the pilot measured the rounding error
_FIRST_KEYS = np.array([[0], [BIN_COUNT + 2]])  # the gap keeps a search that passes the last bin within its side
_ROUNDING_SIGNS = np.reshape([1, -1, -1], (3, 1, 1))  # for the minimum count, the maximum count and the estimate
_NEIGHBOUR_OFFSETS = np.reshape([1, -1, 0], (3, 1, 1))


class Deviations:
    """The occupied bins of S and then those of -S, with edges widened by a rounding error that grows with the value.

    Results have a row for S and one for -S. Each query is a binary search, so its cost does not depend on the number
    of occupied bins.
    """

    def __init__(self, histogram: Histogram, mean: float, pilot: PilotResult) -> None:
        bins = histogram.bins
        self._scale = histogram.scale
        self._offsets = np.array([[histogram.centre - mean], [mean - histogram.centre]])
        self._keys = np.concatenate([bins, (_FIRST_KEYS[1, 0] + BIN_COUNT - 1) - bins[::-1]])
        self._ends = np.array([[len(bins)], [2 * len(bins)]])
        self._counts = histogram.counts
        self._total = histogram.replications
        self._absolute_rounding = pilot.rounding
        self._relative_rounding = pilot.rounding / (_ROUNDING_RANGE * pilot.scale)
        self._counts_below = np.zeros(2 * len(bins) + 1, np.int64)  # entry k: the values in the first k bins
        np.add.accumulate(histogram.counts, out=self._counts_below[1 : len(bins) + 1])
        np.subtract(2 * self._total, self._counts_below[: len(bins)][::-1], out=self._counts_below[len(bins) + 1 :])

    def count_exceedances(self, x: Floats, mean_error: float) -> tuple[Integers, Integers, Floats]:
        """Return the minimum, the maximum and the estimated number of deviations that are at least `x`.

        In the bin that contains `x`, the estimate takes as many values as an adjacent bin holds as uniformly
        distributed. The rest form an atom, which counts as an exceedance. It is NaN if `x` lies in an open bin.
        """
        edge_indices = tabulate_edges().searchsorted((self._add_margins(x, mean_error) - self._offsets) / self._scale)
        # The minimum counts bins whose low edge reaches x, and the others count bins whose high edge does.
        first_indices = self._keys.searchsorted(edge_indices + (_FIRST_KEYS - (_ROUNDING_SIGNS < 0)))
        min_count, max_count, count = self._counts_below[self._ends] - self._counts_below[first_indices]
        indices = np.minimum(first_indices[2], self._ends - 1)
        low, high = self._compute_limits(indices)
        neighbours = np.minimum(np.maximum(indices + _NEIGHBOUR_OFFSETS, 0), len(self._keys) - 1)
        bin_counts = self._counts_below[neighbours + 1] - self._counts_below[neighbours]
        adjacent_counts = bin_counts * (self._keys[neighbours] == self._keys[indices] + _NEIGHBOUR_OFFSETS)
        uniform_count = np.minimum(bin_counts[2], np.maximum(adjacent_counts[0], adjacent_counts[1]))
        with np.errstate(invalid="ignore"):
            fraction_below = np.minimum(np.maximum((x - low) / (high - low), 0), 1)
        excluded_count = np.where(count > 0, np.rint(fraction_below * uniform_count), 0)
        return min_count, max_count, np.where(np.isinf(high) & (x > low), np.nan, count - excluded_count)

    def find_order_statistics(self, ranks: Integers) -> tuple[Floats, Floats]:
        """Return limits on the k-th largest deviation for each k in `ranks`: +inf for k = 0, -inf beyond the last."""
        valid_ranks = np.minimum(np.maximum(ranks, 1), self._total)
        indices = self._counts_below.searchsorted(self._counts_below[self._ends] - valid_ranks, side="right") - 1
        low, high = np.where(ranks == valid_ranks, self._compute_limits(indices), np.where(ranks < 1, np.inf, -np.inf))
        return low, high

    def find_absolute_order_statistics(self, ranks: Integers) -> tuple[Floats, Floats]:
        """`find_order_statistics` for |S|, without the axis of sides."""
        (low, _), (high, _) = self._compute_limits(self._ends + np.arange(-len(self._counts), 0))
        return (
            _select_by_rank(np.maximum(np.maximum(low, -high), 0), self._counts, ranks),
            _select_by_rank(np.maximum(high, -low), self._counts, ranks),
        )

    def _compute_limits(self, indices: Integers) -> tuple[Floats, Floats]:
        """Return limits on the deviations in the occupied bins at `indices`."""
        bins = self._keys[indices] - _FIRST_KEYS
        edges = self._scale * tabulate_edges()[np.array([bins, bins + 1])] + self._offsets
        rounding = self._compute_rounding(edges)
        return edges[0] - rounding[0], edges[1] + rounding[1]

    def _compute_rounding(self, x: Floats) -> Floats:
        return np.maximum(self._absolute_rounding, self._relative_rounding * np.abs(x))

    def _add_margins(self, x: Floats, mean_error: float) -> Floats:
        """Move `x` by the mean's error, and by the rounding error of any edge whose widened value is the result."""
        x = np.array([x + mean_error, x - mean_error, x])[:, None]
        if self._relative_rounding >= 1:
            return np.broadcast_to(_ROUNDING_SIGNS * np.inf, x.shape)
        return x + _ROUNDING_SIGNS * self._compute_rounding(x / (1 - self._relative_rounding))


def _select_by_rank(values: Floats, counts: Integers, ranks: Integers) -> Floats:
    """Return the k-th largest of `values`, which have multiplicities: +inf for k = 0, and -inf beyond the last."""
    order = np.argsort(-values, kind="stable")
    padded_values = np.concatenate([[np.inf], values[order], [-np.inf]])
    return padded_values[np.searchsorted(np.append(0, np.cumsum(counts[order])), ranks)]
