"""The histograms of a sweep's outputs, which stay on the device for a whole work item.

Allocating and reading all bins of hundreds of histograms would cost as much as 10,000 short paths. Only the central
bins are kept at first; the others are allocated once a value falls in them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from markovbounds_jax.chains.scan import run_loop
from markovbounds_jax.engine.blocks import use_device
from markovbounds_jax.engine.totals import SparseCounts
from markovbounds_jax.numerics.backend import MAX_PROGRAM_COUNT, compile_kernel, is_cpu
from markovbounds_jax.studies.storage.exact_totals import Digits, ExactTotals, sum_exactly
from markovbounds_jax.validation.sampling.histogram import BIN_COUNT, HistogramSummary, add_counts

_CENTRAL_BIN_COUNT = BIN_COUNT // 4  # within 15 scales of the centre
_FIRST_CENTRAL_BIN = (BIN_COUNT - _CENTRAL_BIN_COUNT) // 2
# Two cells follow the central bins of each output.
_OUTLIER_CELL = _CENTRAL_BIN_COUNT
_NOT_FINITE_CELL = _CENTRAL_BIN_COUNT + 1
_CELL_COUNT = _CENTRAL_BIN_COUNT + 2


class _CentralTotals(NamedTuple):
    """The totals of all outputs. `cells` is flat, for one scatter."""

    cells: Array
    sum: Digits
    squares: Digits


class _LocatedValues(NamedTuple):
    """The indices of some outputs, and the result of `locate_values` for them, of shape (outputs, batches, width)."""

    outputs: Array
    valid_mask: Array
    z: Array
    bins: Array
    is_counted: Array


class SweepHistograms:
    """Accumulates blocks of values, of shape (batches, outputs, width). Use it under `use_device`.

    Args:
        summary: The centre and the scale of each output, of shape (outputs, 1, 1); NaN for an unused output.
    """

    def __init__(self, summary: HistogramSummary, device: jax.Device) -> None:
        self._summary = jax.device_put(summary)
        self._platform = device.platform
        self._output_count = len(self._summary.centre)
        self._totals = compile_kernel(_allocate_totals, self._platform, 0)(self._output_count)
        self._outlier_count = 0
        self._outlier_bins: Array | None = None
        self._pending_block: tuple[Array, np.int32, Array] | None = None

    def add_block(self, values: Array, count: int) -> None:
        """Add the first `count` replications of `values`. It waits only for the previous block."""
        add_central_totals = compile_kernel(_add_central_totals, self._platform, barriers=True, donated=(0,))
        self._totals, outlier_count = add_central_totals(self._totals, self._summary, values, np.int32(count))
        self._finish_block()
        self._pending_block = values, np.int32(count), outlier_count

    def _finish_block(self) -> None:
        """Wait for the pending block, and count its outliers if it has any."""
        if self._pending_block is None:
            return
        values, count, outlier_count = self._pending_block
        if int(outlier_count) > self._outlier_count:
            self._outlier_count = int(outlier_count)
            if self._outlier_bins is None:
                self._outlier_bins = jnp.zeros(self._output_count * BIN_COUNT, jnp.int32)
            add_outliers = compile_kernel(_add_outliers, self._platform, donated=(0,))
            self._outlier_bins = add_outliers(self._outlier_bins, self._summary, values, count)

    def read_totals(self, replication_count: int, output_indices: np.ndarray) -> list[ExactTotals]:
        """Return the fields of `HistogramTotals` for some outputs."""
        self._finish_block()
        (cells, sums, squares), outlier_bins = jax.device_get((self._totals, self._outlier_bins))
        cells = cells.reshape(self._output_count, _CELL_COUNT)

        def read_counts(index: int) -> np.ndarray | SparseCounts:
            central_counts = cells[index, :_CENTRAL_BIN_COUNT]
            if not cells[index, _OUTLIER_CELL]:
                return SparseCounts.from_window(central_counts, _FIRST_CENTRAL_BIN, (BIN_COUNT,))
            return outlier_bins.reshape(-1, BIN_COUNT)[index] + np.pad(central_counts, _FIRST_CENTRAL_BIN)

        return [
            ExactTotals.from_digits(
                replication_count,
                {
                    "counts": read_counts(index),
                    "sum": Digits(sums.digits[index], sums.remainder[index]),
                    "squares": Digits(squares.digits[index], squares.remainder[index]),
                    "not_finite": cells[index, _NOT_FINITE_CELL],
                },
            )
            for index in output_indices
        ]


@functools.lru_cache(MAX_PROGRAM_COUNT)
def compile_histograms(block_shape: tuple[int, int, int], device: jax.Device) -> None:
    """Compile the programs for blocks of one shape, so that no simulation has to wait for them."""
    with use_device(device):
        summary = HistogramSummary(*np.ones((2, block_shape[1], 1, 1)))
        SweepHistograms(summary, device).add_block(jnp.zeros(block_shape), 0)


def _allocate_totals(output_count: int) -> _CentralTotals:
    sums = Digits.from_zeros(output_count)
    return _CentralTotals(jnp.zeros(output_count * _CELL_COUNT, jnp.int32), sums, sums)


def _add_central_totals(
    totals: _CentralTotals, summary: HistogramSummary, values: Array, count: Array
) -> tuple[_CentralTotals, Array]:
    """Return the new totals, and the number of outliers that they hold."""

    def add_outputs(totals: _CentralTotals, located: _LocatedValues) -> _CentralTotals:
        cells = jnp.where(_is_central(located.bins), located.bins - _FIRST_CENTRAL_BIN, _OUTLIER_CELL)
        cells = jnp.where(located.is_counted, cells, _NOT_FINITE_CELL) + _CELL_COUNT * located.outputs[:, None, None]
        z = lax.optimization_barrier(located.z).reshape(len(cells), -1)
        sums = jax.tree.map(
            lambda total, increment: total.at[located.outputs].add(increment, unique_indices=True),
            totals[1:],
            (sum_exactly(z, 1), sum_exactly(z * z, 1)),
        )
        return _CentralTotals(add_counts(totals.cells, cells, located.valid_mask), *sums)

    totals = _fold_outputs(add_outputs, totals, summary, values, count)
    return totals, totals.cells[_OUTLIER_CELL::_CELL_COUNT].sum()


def _add_outliers(counts: Array, summary: HistogramSummary, values: Array, count: Array) -> Array:
    def add_outputs(counts: Array, located: _LocatedValues) -> Array:
        cells = located.bins + BIN_COUNT * located.outputs[:, None, None]
        return add_counts(counts, cells, located.is_counted & ~_is_central(located.bins))

    return _fold_outputs(add_outputs, counts, summary, values, count)


def _is_central(bins: Array) -> Array:
    return (bins >= _FIRST_CENTRAL_BIN) & (bins < _FIRST_CENTRAL_BIN + _CENTRAL_BIN_COUNT)


def _fold_outputs[T](
    add_outputs: Callable[[T, _LocatedValues], T], totals: T, summary: HistogramSummary, values: Array, count: Array
) -> T:
    """Apply `add_outputs` to all outputs: on a CPU to one at a time, so that its histogram stays in the cache."""
    batch_count, output_count, width = values.shape
    group_size = 1 if is_cpu() else output_count
    valid_mask = (lax.iota(jnp.int32, batch_count * width) < count).reshape(1, batch_count, width)

    def add_group(index: Array, totals: T) -> T:
        def select_group(array: Array, axis: int = 0) -> Array:
            return lax.dynamic_slice_in_dim(array, index * group_size, group_size, axis, allow_negative_indices=False)

        located = jax.tree.map(select_group, summary).locate_values(select_group(values, 1).swapaxes(0, 1), valid_mask)
        outputs = index * group_size + lax.iota(jnp.int32, group_size)
        return add_outputs(totals, _LocatedValues(outputs, valid_mask, *located))

    return run_loop(output_count // group_size, add_group, totals)
