"""The scan that folds paths into running functionals, for a batch of scenarios that share their noise.

A scenario is a (row, functional, length) triple. A row is a chain with one functional of each type in the batch; all
lengths are read from one pass, since a shorter path is a prefix of a longer one. Rows are vectorised in groups, and a
loop applies each noise tile to every group. Kernels start at multiples of their length, so the value of a scenario
does not depend on the other rows or lengths.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from markovbounds_jax.chains.base import Chain
from markovbounds_jax.chains.draws import Draws
from markovbounds_jax.chains.latent import observe_states
from markovbounds_jax.chains.model import Model
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.noise.choice import NoiseChoice
from markovbounds_jax.chains.parameters import cast_floats
from markovbounds_jax.chains.periodic import slice_windows, unroll_tables
from markovbounds_jax.chains.scan import (
    Index,
    NoiseTile,
    State,
    Step,
    Tiling,
    run_loop,
    sample_initial_states,
    sample_noise_tile,
    split_state,
    take_steps,
)
from markovbounds_jax.numerics.backend import is_cpu
from markovbounds_jax.numerics.reductions import materialise_arrays
from markovbounds_jax.numerics.types import PyTree

# The host reads the condition of a loop whose trip count is data at every iteration, so GPU kernels are longer there.
_GPU_TILING = Tiling(kernel_length=16, kernel_count=32)


class Fold(Model):
    """A reduction of one path, updated step by step. Its state is any small pytree."""

    @abc.abstractmethod
    def begin(self, x: Array) -> PyTree:
        """Return the state after x[0]."""

    @abc.abstractmethod
    def update(self, state: PyTree, t: Array, previous: Array, x: Array) -> PyTree:
        """Return the state after x = x[t], where previous = x[t - 1]."""

    def finish(self, state: PyTree) -> Array:
        """Return the value from the state after the last step."""
        return state

    def reduce_steps(self, state: PyTree, steps: Sequence[Step]) -> PyTree:
        """Reduce the steps of one kernel. The result is computed together with the chain's state."""
        for step in steps:
            state = self.update(state, *step)
        return state

    def merge_steps(self, state: PyTree, reduced: PyTree) -> PyTree:
        """Return the state after a kernel, from the result of `reduce_steps`."""
        return reduced


class Row(NamedTuple):
    """A chain, its functionals, and its factor on the shared noise if it has one."""

    chain: Chain
    functionals: tuple[Fold, ...]
    noise_factor: ArrayLike | None = None


class _Carry(NamedTuple):
    x: State
    states: tuple[PyTree, ...]


class RowBatch(eqx.Module):
    """Rows to simulate on one source of noise.

    Attributes:
        noise: The law of the shared noise.
        shared: A `Row` with the leaves that all rows have in common, and None for the others.
        stacked: A `Row` with the other leaves, on leading axes (group_capacity, group_size); None for a single row.
        group_count: How many groups are in use.
        tiling: By default, the tiling for a single row.
    """

    noise: Noise | NoiseChoice
    shared: Row
    stacked: Row | None = None
    group_count: ArrayLike = 1
    group_capacity: int = eqx.field(static=True, default=1)
    group_size: int = eqx.field(static=True, default=1)
    tiling: Tiling | None = eqx.field(static=True, default=None)


def fold_paths(chain: Chain, functional: Fold, n: int, draws: Draws) -> tuple[Array, Array]:
    """Return the last state and the functional's value of each path of a prepared chain, with the batch last.

    n is static, so `grad` can differentiate the loops.
    """
    scan = _Scan(RowBatch(chain.noise, Row(chain, (functional,))), draws)
    tiling = scan.tiling
    last_kernel = _find_last_kernel(n, tiling)
    tile_count, kernel_count = divmod(last_kernel, tiling.kernel_count)

    def run_tile(index: Array, carries: _Carry) -> _Carry:
        return scan.advance(scan.sample_tile(index * tiling.step_count, n), carries, tiling.kernel_count)

    carries = run_loop(tile_count, run_tile, scan.begin())
    tile = scan.sample_tile(jnp.int32(tile_count * tiling.step_count), n)
    carries = scan.advance(tile, carries, kernel_count)
    step_count = n - 1 - last_kernel * tiling.kernel_length
    last_states, (values,) = scan.finish_group(tile, carries, jnp.int32(0), kernel_count, step_count)
    return last_states[0], values[0]


def fold_prefixes(rows: RowBatch, lengths: np.ndarray | Array, length_count: ArrayLike, draws: Draws) -> Array:
    """Return the functionals' values at the first `length_count` of `lengths`, which increase and are data.

    The shape is (len(lengths), group_capacity, group_size, functionals, replications). The dtype is the widest float.
    A path that was not finite gives NaN.
    """
    scan = _Scan(rows, draws, None if is_cpu() else _GPU_TILING)
    tiling = scan.tiling

    def run_tile(state: tuple[Array, Array, _Carry, Array]) -> tuple[Array, Array, _Carry, Array]:
        length_index, first_kernel, carries, values = state
        n = lax.dynamic_index_in_dim(jnp.asarray(lengths), length_index, keepdims=False, allow_negative_indices=False)
        last_kernel = _find_last_kernel(n, tiling)
        kernel_count = jnp.minimum(last_kernel - first_kernel, tiling.kernel_count)
        tile = scan.sample_tile(first_kernel * tiling.kernel_length, n)
        carries = scan.advance(tile, carries, kernel_count)
        step_count = n - 1 - last_kernel * tiling.kernel_length
        is_last_tile = kernel_count < tiling.kernel_count

        def store_group(index: Array, values: Array) -> Array:
            last_states, group_values = scan.finish_group(tile, carries, index, kernel_count, step_count)
            masked = [jax.vmap(mask_non_finite)(functional_values, last_states) for functional_values in group_values]
            return _set_slice(values, (length_index, index), jnp.stack(masked, axis=1))

        # With a loop of 0 or 1 iterations in place of `cond`, XLA would hoist the body and run it for every tile.
        values = lax.cond(is_last_tile, functools.partial(run_loop, scan.group_count, store_group), lambda x: x, values)
        return length_index + is_last_tile, first_kernel + kernel_count, carries, values

    shape = len(lengths), rows.group_capacity, rows.group_size, len(rows.shared.functionals), len(draws.replications)
    zero = jnp.zeros((), jnp.int32)
    initial_state = zero, zero, scan.begin(), jnp.zeros(shape, float)
    return lax.while_loop(lambda state: state[0] < length_count, run_tile, initial_state)[-1]


def _find_last_kernel[T: (int, Array)](n: T, tiling: Tiling) -> T:
    """Return the index of the kernel that holds step n - 1; 0 if there is no step."""
    return (n - 1 - (n > 1)) // tiling.kernel_length


class _Tile(NamedTuple):
    """The steps after x[offset] of a path of length n."""

    offset: Array
    n: Index
    get_noises: NoiseTile

    def take_steps(self, row: Row, x: State, first_pair: Array, pair_count: int) -> tuple[State, list[Step]]:
        noises = self.get_noises(first_pair, pair_count)
        if row.noise_factor is not None:
            noises = [jnp.asarray(row.noise_factor) * noise for noise in noises]
        return take_steps(row.chain, x, self.offset + 2 * first_pair, noises, self.n)


class _Scan:
    """The operations on all rows. Carries have leading axes (group_capacity, group_size)."""

    def __init__(self, rows: RowBatch, draws: Draws, default_tiling: Tiling | None = None) -> None:
        self.rows = cast_floats(rows, draws.dtype)
        self.draws = draws
        self.tiling = (
            rows.tiling or default_tiling or Tiling.from_width(len(draws.replications) * rows.shared.chain.size)
        )
        self.stacked = unroll_tables(self.rows.stacked, self.tiling.step_count)
        self.group_count: Index = jnp.asarray(rows.group_count) if rows.group_capacity > 1 else 1

    def begin(self) -> _Carry:
        def begin_group(stacked: Row | None) -> _Carry:
            return self._map_rows(lambda row, _: _begin(row, self.draws), stacked, None)

        return jax.vmap(begin_group, axis_size=self.rows.group_capacity)(self.rows.stacked)

    def sample_tile(self, offset: Array, n: Index) -> _Tile:
        noise = self.rows.noise
        is_shared = self.rows.stacked is not None
        return _Tile(offset, n, sample_noise_tile(noise, self.draws, offset, self.tiling.step_count, shared=is_shared))

    def advance(self, tile: _Tile, carries: _Carry, kernel_count: Index) -> _Carry:
        """Run the first `kernel_count` kernels of the tile."""
        stage_count = self.tiling.stage_count
        pair_count = self.tiling.pair_count // stage_count

        def advance_row(row: Row, carry: _Carry) -> _Carry:
            def run_kernel(index: Array, carry: _Carry) -> _Carry:
                for stage in range(stage_count):
                    first_pair = (index * stage_count + stage) * pair_count
                    carry = _fold_steps(row, carry, *tile.take_steps(row, carry.x, first_pair, pair_count))
                return carry

            return run_loop(kernel_count, run_kernel, carry)

        def advance_group(index: Array, carries: _Carry) -> _Carry:
            return _set_slice(carries, (index,), self._map_group(advance_row, tile, carries, index))

        return run_loop(self.group_count, advance_group, carries)

    def finish_group(
        self, tile: _Tile, carries: _Carry, group_index: Array, kernel_index: Index, step_count: Index
    ) -> tuple[Array, list[Array]]:
        """Take `step_count` steps from the start of a kernel. Return the last states and each functional's values."""

        def finish_row(row: Row, carry: _Carry) -> tuple[Array, list[Array]]:
            def run_pair(index: Array, carry: _Carry) -> _Carry:
                x, (first, second) = tile.take_steps(row, carry.x, kernel_index * self.tiling.pair_count + index, 1)
                # After an odd last step only the observed coordinate is read, so the others may be a step ahead.
                carry = _fold_step(row, carry, (first.x, *x[1:]) if isinstance(x, tuple) else first.x, first)
                select = functools.partial(jnp.where, 2 * index + 1 < step_count)
                return jax.tree.map(select, _fold_step(row, carry, x, second), carry)

            x, states = run_loop((step_count + 1) // 2, run_pair, carry)
            pairs = zip(row.functionals, states, strict=True)
            values = [jax.vmap(functional.finish, -1, -1)(state) for functional, state in pairs]
            return x[0] if isinstance(x, tuple) else x, values

        return self._map_group(finish_row, tile, carries, group_index)

    def _map_group[T](self, function: Callable[[Row, _Carry], T], tile: _Tile, carries: _Carry, index: Array) -> T:
        def apply(row: Row, carry: _Carry) -> T:
            return function(slice_windows(row, tile.offset + 1, self.tiling.step_count), carry)

        return self._map_rows(apply, *_get_slice((self.stacked, carries), index))

    def _map_rows[C, T](self, function: Callable[[Row, C], T], group: Row | None, carry: C) -> T:
        def apply(stacked: Row | None, carry: C) -> T:
            return function(self.rows.shared if stacked is None else eqx.combine(self.rows.shared, stacked), carry)

        return jax.vmap(apply, axis_size=self.rows.group_size)(group, carry)


def _begin(row: Row, draws: Draws) -> _Carry:
    x = sample_initial_states(row.chain, draws)
    states = (begin_states(functional, observe_states(row.chain, x)) for functional in row.functionals)
    return _Carry(split_state(row.chain, x), tuple(states))


def begin_states(functional: Fold, x: Array) -> PyTree:
    """Return the states after a batch of x[0], promoted to dtypes that hold every result of `update`.

    A loop's carry has fixed dtypes, but a user's `begin` may return a Python number such as 0 or -inf.
    """
    state = jax.vmap(functional.begin, -1, -1)(x)
    if next(functional.iterate_user_models(), None) is None:
        return state
    t = jnp.ones((), f"int{jnp.finfo(x.dtype).bits}")

    def promote(leaf: Array, updated: jax.ShapeDtypeStruct) -> Array:
        return lax.convert_element_type(leaf, jnp.result_type(leaf, updated.dtype))

    while True:
        updated = jax.eval_shape(jax.vmap(functional.update, (-1, None, -1, -1), -1), state, t, x, x)
        promoted = jax.tree.map(promote, state, updated)
        if [*map(jax.typeof, jax.tree.leaves(promoted))] == [*map(jax.typeof, jax.tree.leaves(state))]:
            return promoted
        state = promoted


def _match_dtypes(states: tuple[PyTree, ...], carry: _Carry) -> tuple[PyTree, ...]:
    return jax.tree.map(lambda new, old: lax.convert_element_type(new, old.dtype), states, carry.states)


def _fold_steps(row: Row, carry: _Carry, x: State, steps: list[Step]) -> _Carry:
    step_axes = [Step._make((None, -1, -1))] * len(steps)
    reduced = [
        jax.vmap(functional.reduce_steps, (-1, step_axes), -1)(state, steps)
        for functional, state in zip(row.functionals, carry.states, strict=True)
    ]
    x, reduced = _materialise_with_state(x, reduced)
    merged = zip(row.functionals, carry.states, reduced, strict=True)
    states = tuple(jax.vmap(functional.merge_steps, -1, -1)(*pair) for functional, *pair in merged)
    return _Carry(x, _match_dtypes(states, carry))


def _materialise_with_state(x: State, outputs: PyTree) -> tuple[State, PyTree]:
    """Compute x and the outputs of its shape and dtype in one kernel, which otherwise each repeat the recurrence."""
    leaves, structure = jax.tree.flatten((x, outputs))
    layout = leaves[0].shape, leaves[0].dtype
    indices = [index for index, leaf in enumerate(leaves) if (leaf.shape, leaf.dtype) == layout]
    if len(indices) == 1:
        return x, outputs
    for index, leaf in zip(indices, materialise_arrays([leaves[index] for index in indices]), strict=True):
        leaves[index] = leaf
    return jax.tree.unflatten(structure, leaves)


def _fold_step(row: Row, carry: _Carry, x: State, step: Step) -> _Carry:
    states = (
        jax.vmap(functional.update, (-1, None, -1, -1), -1)(state, *step)
        for functional, state in zip(row.functionals, carry.states, strict=True)
    )
    return _Carry(x, _match_dtypes(tuple(states), carry))


def mask_non_finite(values: Array, last_states: Array) -> Array:
    """Return `values` in the widest float, with NaN for each path whose last state is not finite."""
    return jnp.where(jnp.isfinite(last_states).reshape(-1, len(values)).all(0), values.astype(float), jnp.nan)


def _get_slice(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False, allow_negative_indices=False), tree
    )


def _set_slice(tree: PyTree, indices: tuple[Index, ...], slices: PyTree) -> PyTree:
    def update(leaf: Array, new: Array) -> Array:
        starts = [jnp.asarray(index, jnp.int32) for index in (*indices, *[0] * new.ndim)]
        return lax.dynamic_update_slice(leaf, new[(None,) * len(indices)], starts, allow_negative_indices=False)

    return jax.tree.map(update, tree, slices)
