"""How many replications and scenarios are simulated side by side, and how many make a block.

No layout depends on the number of threads or devices, so float totals are merged in the same order everywhere.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from markovbounds_jax.arguments import require_memory
from markovbounds_jax.chains.scan import Tiling
from markovbounds_jax.engine.blocks import Job, JobCost, Layout
from markovbounds_jax.numerics.backend import get_devices, get_memory_limit, is_cpu

_MAX_CPU_WIDTH = 2**12
_MAX_GPU_WIDTH = 2**23
_MIN_EFFICIENT_WIDTH = 64  # below this, the loop's overhead outweighs the steps
_VECTOR_WIDTH = 16  # a batch narrower than a vector register is slower than its paths one by one
_CACHE_PADDING_BYTES = 64  # rows whose length is a power of two compete for the same cache sets
_CPU_BATCH_BYTES = 2**20  # about a core's own cache
_CPU_BLOCK_BYTES = 2**23
_GPU_MEMORY_DIVISOR = 16
# Tens of milliseconds, to amortise the cost of dispatch and merging.
_CPU_BLOCK_STEPS = 2**25
_GPU_BLOCK_STEPS = 2**34
# To keep the cores busy.
_MIN_CPU_BATCH_COUNT = 16
_MIN_CPU_BLOCK_COUNT = 4
_MIN_CPU_BLOCK_STEPS = 2**22
_MIN_BATCH_STEPS = 2**19  # not worth sharing among cores, or compiling a narrower program to save

# Where n is data, one program serves each size class of it: up to 2^14 steps, then each factor of 16.
MAX_SHORT_PATH_STEPS = 2**14
_SHORT_PATH_STEPS = 2**11
_SIZE_CLASS_RATIO = 16

_FREE_PADDING_SIZE = 2**20  # numbers; copying them takes about as long as the fixed costs of a call
_MAX_PADDED_RESULT_SIZE = 2**22

_CPU_STUDY_REPLICATIONS = 2**19  # the size of run for which a study's layout is selected
_GPU_STUDY_REPLICATIONS = 2**21
_MAX_CPU_STUDY_BATCH_STEPS = 2**28  # limits what a short run of long paths wastes

_MAX_CPU_SINGLE_GROUP_SIZE = 8
CPU_GROUP_SIZE = 4  # rows, where there are several groups
_CPU_GROUP_STATE_COUNT = 2**10  # with their noise, they fit the first-level cache
_CPU_GROUP_TILING = Tiling(kernel_length=12, kernel_count=12, stage_count=2)
_CPU_PILOT_TILING = Tiling(kernel_length=2, kernel_count=32)
_GPU_PILOT_TILING = Tiling(kernel_length=8, kernel_count=32)
_CPU_SWEEP_BLOCK_BYTES = 2**24
_GPU_SWEEP_TILING = Tiling(kernel_length=32, kernel_count=16)
_GPU_SWEEP_BATCH_SIZE = 2**25  # states

_CPU_ISLAND_BATCH_SIZE = 2**17  # numbers
_GPU_ISLAND_BATCH_SIZE = 2**28

_MIN_FIT_BATCH_SIZE = 8
_DEFAULT_FIT_BATCH_SIZE = 64
_CPU_FIT_BYTES = 2**24
_GPU_FIT_BYTES = 2**28
_MIN_FIT_STEPS = 2**17  # fewer do not amortise the dispatch
_FOLDED_OBSERVATION_COUNT = 20_000
_MAX_REUSED_BYTES = 2**25  # glibc maps a larger buffer again, page by page, at every call


def floor_power_of_two(count: float) -> int:
    """Return the largest power of two that does not exceed `count`, and at least 1."""
    return 1 << (max(1, int(count)).bit_length() - 1)


def get_size_class(step_count: int) -> int:
    """Return the typical step count of the paths that share a program with paths of `step_count` steps."""
    if step_count <= MAX_SHORT_PATH_STEPS:
        return _SHORT_PATH_STEPS
    limit = MAX_SHORT_PATH_STEPS
    while limit < step_count:
        limit *= _SIZE_CLASS_RATIO
    return limit // 4


def select_padded_length(n: int, values_per_step: int) -> int | None:
    """Return the steps to allocate for stored paths of length n, so that other lengths reuse the program.

    Return None for a result so large that copying its padding could cost as much as a compilation.
    """
    if n * values_per_step > _MAX_PADDED_RESULT_SIZE:
        return None
    free_length = min(MAX_SHORT_PATH_STEPS, floor_power_of_two(_FREE_PADDING_SIZE / values_per_step))
    return max(free_length, floor_power_of_two(2 * n - 1))


def select_layout(job: Job, replications: int, dtype: str) -> Layout:
    """Return the layout of a direct call: `select_power_of_two_layout`, tuned for a CPU's caches and threads."""
    layout = select_power_of_two_layout(job, replications, dtype)
    if not is_cpu():
        return layout
    return dataclasses.replace(layout, width=_pad_width(layout.width, dtype), tapers=replications > layout.size)


def select_power_of_two_layout(job: Job, replications: int, dtype: str) -> Layout:
    """Return a layout in powers of two, so that few programs are compiled."""
    cost = job.cost
    item_bytes = np.dtype(dtype).itemsize
    working_bytes = cost.working_size * item_bytes
    require_memory(4 * working_bytes, "one replication")
    step_count = _get_layout_steps(cost)
    min_batch_size = _MIN_BATCH_STEPS // step_count
    if is_cpu():
        block_bytes, block_steps = _CPU_BLOCK_BYTES, _CPU_BLOCK_STEPS
        cached_width = max(
            _CPU_BATCH_BYTES // working_bytes, min(_MIN_EFFICIENT_WIDTH, 4 * block_bytes // working_bytes)
        )
        efficient_width = max(_MIN_EFFICIENT_WIDTH, replications // _MIN_CPU_BATCH_COUNT, min_batch_size)
        width = min(_MAX_CPU_WIDTH, cached_width, efficient_width)
        max_block_size = max(replications // _MIN_CPU_BLOCK_COUNT, _MIN_CPU_BLOCK_STEPS // step_count)
    else:
        block_bytes = _get_gpu_block_bytes()
        block_steps = _GPU_BLOCK_STEPS
        width = min(_MAX_GPU_WIDTH, block_bytes // working_bytes)
        max_block_size = 2 * replications
    width = floor_power_of_two(min(width, max(2 * replications - 1, min_batch_size)))
    if is_cpu() and width < _VECTOR_WIDTH:
        width = 1
    capacity = min(block_bytes // (cost.output_size * item_bytes), max_block_size, 2 * replications - 1)
    batch_count = floor_power_of_two(capacity // width)
    max_batch_count = floor_power_of_two(block_steps // (cost.step_count * width))
    if cost.has_dynamic_length and step_count == _SHORT_PATH_STEPS:
        return Layout(width, batch_count, max_batch_count=2 * max_batch_count)
    return Layout(width, min(batch_count, floor_power_of_two(block_steps // (step_count * width))))


def select_study_layout(job: Job, dtype: str) -> Layout:
    """Return a layout that does not depend on the number of replications.

    The compiler rounds some models differently at different widths, and an extended run must match an unbroken one.
    """
    layout = select_power_of_two_layout(job, _CPU_STUDY_REPLICATIONS if is_cpu() else _GPU_STUDY_REPLICATIONS, dtype)
    return dataclasses.replace(layout, width=min(layout.width, _get_max_study_width(_get_layout_steps(job.cost))))


class SweepLayout(NamedTuple):
    """The arrangement of scenarios that share their noise; see `RowBatch`."""

    group_capacity: int
    group_size: int
    tiling: Tiling
    layout: Layout

    def to_pilot(self, path_count: int) -> SweepLayout:
        """Return the layout of a program that simulates only `path_count` paths. It compiles quickly."""
        layout = Layout(min(path_count, self.layout.width), 1, reduces_optimisation=True)
        return self._replace(tiling=_CPU_PILOT_TILING if is_cpu() else _GPU_PILOT_TILING, layout=layout)


def select_sweep_layout(row_count: int, output_count: int, state_size: int, n: int, dtype: str) -> SweepLayout:
    """Arrange `row_count` chains, which have `output_count` values a path each, for paths of length up to `n`."""
    step_count = n * state_size
    max_width = _get_max_study_width(get_size_class(step_count) * row_count)
    if not is_cpu():
        bytes_per_path = 8 * row_count * (4 * state_size + 4 * output_count)
        width = min(_GPU_SWEEP_BATCH_SIZE // (row_count * state_size), _get_gpu_block_bytes() // bytes_per_path)
        width = floor_power_of_two(min(width, _MAX_GPU_WIDTH, max_width))
        return SweepLayout(1, row_count, _GPU_SWEEP_TILING, Layout(width, 1))
    group_capacity = 1 if row_count <= _MAX_CPU_SINGLE_GROUP_SIZE else -(-row_count // CPU_GROUP_SIZE)
    group_size = -(-row_count // group_capacity)
    state_count = _CPU_GROUP_STATE_COUNT if group_capacity > 1 else _MAX_CPU_WIDTH
    width = max(_MIN_EFFICIENT_WIDTH, min(state_count // (group_size * state_size), max_width))
    width = _pad_width(floor_power_of_two(width), dtype)
    tiling = _CPU_GROUP_TILING if group_capacity > 1 else Tiling.from_width(width * state_size)
    batch_count = floor_power_of_two(_CPU_SWEEP_BLOCK_BYTES / (8 * group_capacity * group_size * output_count * width))
    max_batch_count = floor_power_of_two(32 * _CPU_BLOCK_STEPS / ((row_count + 8) * step_count * width))
    batch_count = min(batch_count, 2**16 // floor_power_of_two(width))
    return SweepLayout(group_capacity, group_size, tiling, Layout(width, batch_count, max_batch_count=max_batch_count))


def select_island_layout(job: Job, island_count: int) -> Layout:
    """Return one batch of as many islands of particles, up to `island_count`, as fit a cache or a GPU's memory."""
    require_memory(16 * job.cost.working_size, "one island of particles")
    batch_size = _CPU_ISLAND_BATCH_SIZE if is_cpu() else _GPU_ISLAND_BATCH_SIZE
    return Layout(floor_power_of_two(min(batch_size / job.cost.working_size, island_count)), 1)


def select_fit_batch_size(
    series_count: int, cost: JobCost, *, is_iterative: bool, folded_observation_count: int | None
) -> int:
    """Return how many series to fit at once: a power of two, so that similar counts share a compiled program.

    Args:
        series_count: The series in all.
        cost: That of one series.
        is_iterative: Whether the solver iterates until the slowest series of a batch converges.
        folded_observation_count: The observations of one series, if the solver folds a batch into one series.
    """
    if not is_cpu():
        return floor_power_of_two(min(2 * series_count - 1, _GPU_FIT_BYTES // (8 * cost.working_size)))
    max_cached_size = min(_CPU_FIT_BYTES // cost.working_size, _MAX_REUSED_BYTES // cost.output_size) // 8
    amortising_size = _MIN_FIT_STEPS // cost.step_count
    if folded_observation_count is not None:  # a folded batch of any size fills the vector units
        preferred_size = max(_FOLDED_OBSERVATION_COUNT // folded_observation_count, amortising_size)
        return floor_power_of_two(min(series_count // 2, max_cached_size, preferred_size))
    preferred_size = max(_DEFAULT_FIT_BATCH_SIZE, amortising_size)
    batch_size = floor_power_of_two(min(2 * series_count - 1, max_cached_size, preferred_size))
    # A single series is vectorised over its own observations. That is faster than a batch too narrow to fill a
    # register, or one that waits for its slowest series.
    is_single_faster = batch_size < _MIN_FIT_BATCH_SIZE or (is_iterative and cost.step_count > _MIN_FIT_STEPS)
    return 1 if is_single_faster else batch_size


def _get_layout_steps(cost: JobCost) -> int:
    return get_size_class(cost.step_count) if cost.has_dynamic_length else cost.step_count


def _get_max_study_width(step_count: int) -> int:
    max_batch_steps = _MAX_CPU_STUDY_BATCH_STEPS if is_cpu() else _GPU_BLOCK_STEPS
    return max(floor_power_of_two(max_batch_steps // step_count), _MIN_EFFICIENT_WIDTH)


def _get_gpu_block_bytes() -> int:
    return get_memory_limit(get_devices()[0]) // _GPU_MEMORY_DIVISOR


def _pad_width(width: int, dtype: str) -> int:
    return width + _CACHE_PADDING_BYTES // np.dtype(dtype).itemsize if width > _MIN_EFFICIENT_WIDTH else width
