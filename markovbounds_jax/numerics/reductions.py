"""Reductions and gathers written so that XLA compiles each to one vectorised kernel."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from markovbounds_jax.numerics.backend import is_cpu

MAX_UNROLLED_TERMS = 16  # terms of an unrolled sum, or sums computed by one kernel
_CHUNK_COUNT = 4  # LLVM does not unroll a longer sum of large terms


def take_in_bounds(array: Array, indices: Array | np.ndarray, axis: int = -2) -> Array:
    """Gather along `axis`, at nonnegative indices that the caller guarantees to be in bounds."""
    index = (slice(None),) * (axis % array.ndim) + (indices,)
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sum_terms(terms: Iterable[Array]) -> Array:
    """Return the unrolled elementwise sum of one or more arrays."""
    return functools.reduce(jnp.add, terms)


def sum_leading_axis(array: Array) -> Array:
    """Sum over the first axis. XLA's CPU reductions are slow along it, so short sums are unrolled."""
    return sum_terms(array) if 0 < len(array) <= MAX_UNROLLED_TERMS else array.sum(axis=0)


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide, returning 0 with a finite gradient where `denominator` is 0."""
    return jnp.where(denominator == 0, 0, numerator / jnp.where(denominator == 0, 1, denominator))


def materialise_arrays(arrays: Sequence[Array]) -> Any:
    """Return `arrays`, which have one shape and dtype, computed once and written to memory by one kernel.

    XLA's CPU backend builds a kernel per output and duplicates shared work in each. A variadic reduction is the
    exception, so the arrays pass through one that changes no bit: each entry is summed with -0.
    """
    return _materialise_arrays(tuple(arrays)) if is_cpu() else tuple(arrays)


@jax.custom_jvp
def _materialise_arrays(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    negative_zero = np.array(-0.0).astype(arrays[0].dtype)
    axis = arrays[0].ndim
    padded = tuple(lax.pad(array[..., None], negative_zero, [(0, 0, 0)] * axis + [(0, 1, 0)]) for array in arrays)
    return tuple(sum_fused(padded, axis))


# JAX's own rule for a variadic reduction fails if only some of the operands have a tangent.
_materialise_arrays.defjvp(lambda primals, tangents: (_materialise_arrays(*primals), tangents[0]))


def sum_fused(arrays: Sequence[Array], axis: int) -> tuple[Array, ...]:
    """Sum each of `arrays`, which have one shape and dtype, along `axis` in one kernel."""
    zeros = (np.array(-0.0).astype(arrays[0].dtype),) * len(arrays)
    return lax.reduce(tuple(arrays), zeros, lambda left, right: jax.tree.map(lax.add, left, right), (axis,))


def sum_in_chunks(arrays: Sequence[Array], axis: int) -> tuple[Array, ...]:
    """`sum_fused` for terms that are costly to compute.

    A CPU does not vectorise a variadic reduction along the last axis, but it does vectorise a sum of a few chunks.
    """
    *leading_shape, length = arrays[0].shape
    if is_cpu() and axis == len(leading_shape) and length % _CHUNK_COUNT == 0:
        arrays = sum_fused([array.reshape(*leading_shape, _CHUNK_COUNT, -1) for array in arrays], axis)
    return sum_fused(arrays, axis)
