"""Periodic parameters inside kernels. As a `PeriodicTable`, the length of a period is data and compiles nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from markovbounds_jax.arguments import Floats
from markovbounds_jax.numerics.reductions import take_in_bounds

_MIN_TABLE_SIZE = 32  # numbers
_SIZE_CLASS_RATIO = 128
_MAX_COARSE_TABLE_SIZE = 2**12  # larger tables are padded to a power of two, to limit memory


@jax.tree_util.register_static
@dataclass(frozen=True)
class StaticConstant:
    """A periodic array with one value throughout, visible to the compiler, which drops additions of 0 and the like."""

    value: float
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> float:
        return self.value

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.full((1, *self.shape[1:]), self.value, dtype)


class PeriodicTable(NamedTuple):
    """A periodic array whose first `period` rows are in `values`, padded with zeros to a size class."""

    values: Any  # an array, None in the part of a `RowBatch` that lacks it, or `_UnrolledValues`
    period: ArrayLike

    @classmethod
    def from_array(cls, values: Floats) -> PeriodicTable:
        row_size = values[0].size
        capacity = _MIN_TABLE_SIZE
        while capacity < len(values) * row_size:
            capacity *= _SIZE_CLASS_RATIO if capacity < _MAX_COARSE_TABLE_SIZE else 2
        padded = np.zeros((capacity // row_size, *values.shape[1:]))
        padded[: len(values)] = values
        return cls(padded, np.int32(len(values)))


class _UnrolledValues(NamedTuple):
    """The `values` of a `PeriodicTable`, repeated so that every window is a contiguous slice."""

    rows: Array


class PeriodicWindow(NamedTuple):
    """The entries of a periodic array for consecutive steps from `first_step`."""

    values: Array
    first_step: Array


def fold_if_constant[T](neutral_value: float, values: T) -> T | StaticConstant:
    """Return `values` as a `StaticConstant` if all equal `neutral_value`."""
    if isinstance(values, np.ndarray) and (values == neutral_value).all():
        return StaticConstant(neutral_value, values.shape)
    return values


def get_periodic_entry(values: PeriodicTable | PeriodicWindow | StaticConstant | np.ndarray | Array, t: Array) -> Array:
    """Return the entry of a periodic array that makes x[t]."""
    match values:
        case PeriodicWindow(rows, first_step):
            index = t.astype(jnp.int32) - first_step
        case PeriodicTable(rows, period):
            index = lax.rem(t.astype(jnp.int32), period)
        case rows if len(rows) == 1:
            return rows[0]  # type: ignore[return-value]
        case rows:
            index = lax.rem(t, np.array(len(rows), t.dtype))
    return lax.dynamic_index_in_dim(jnp.asarray(rows), index, keepdims=False, allow_negative_indices=False)


def unroll_tables[Models](models: Models, step_count: int) -> Models:
    """Prepare tables with two batch axes for `slice_windows`, which then needs no division for each step."""

    def unroll_rows(values: Array, period: Array) -> Array:
        return take_in_bounds(values, lax.iota(jnp.int32, len(values) + step_count) % period, axis=0)

    def unroll_table(table: PeriodicTable) -> PeriodicTable:
        if table.values is None:
            return table
        return PeriodicTable(
            _UnrolledValues(jax.vmap(jax.vmap(unroll_rows))(table.values, jnp.asarray(table.period))), table.period
        )

    return _map_tables(unroll_table, models)


def slice_windows[Models](models: Models, first_step: Array, step_count: int) -> Models:
    """Replace each `PeriodicTable` by its window of `step_count` steps, so that no kernel divides by a period."""

    def slice_window(table: PeriodicTable) -> PeriodicWindow:
        values, period = table
        if isinstance(values, _UnrolledValues):
            rows = lax.dynamic_slice_in_dim(values.rows, first_step % period, step_count, allow_negative_indices=False)
        else:
            rows = take_in_bounds(jnp.asarray(values), (first_step + lax.iota(jnp.int32, step_count)) % period, axis=0)
        return PeriodicWindow(rows, first_step)

    return _map_tables(slice_window, models)


def _map_tables[Models](function: Callable[[PeriodicTable], object], models: Models) -> Models:
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, PeriodicTable) else node,
        models,
        is_leaf=lambda node: isinstance(node, PeriodicTable),
    )
