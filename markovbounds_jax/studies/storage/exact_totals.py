"""Totals that depend neither on where a run was split nor on the order in which its pieces were added.

Counts add exactly anyway. Each replication's term of a float total is split into integer digits, which do too.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from markovbounds_jax.engine.blocks import Summary
from markovbounds_jax.engine.totals import SparseCounts, SparseTotals
from markovbounds_jax.numerics.reductions import sum_in_chunks

_DIGIT_BITS = 32
_DIGIT_COUNT = 4
_MIN_EXPONENT = -64
_MAX_MAGNITUDE = 2.0 ** (_MIN_EXPONENT + _DIGIT_COUNT * _DIGIT_BITS)
_MAX_FLOAT_SUM_LENGTH = 2 ** (53 - _DIGIT_BITS)  # this many digits add exactly in float64, which is vectorised


class Digits(NamedTuple):
    """A float total: sums of base-2^32 digits on the last axis, and the sum of what lies outside their range."""

    digits: Any
    remainder: Any

    @classmethod
    def from_zeros(cls, total_count: int) -> Digits:
        return cls(np.zeros((total_count, _DIGIT_COUNT), np.int64), np.zeros(total_count))


class ExactSummary(Summary):
    """The totals of `summary` as a dictionary, with `Digits` in place of each float."""

    summary: Summary

    def __call__(self, measured: Any, valid_mask: Array) -> dict[str, Any]:
        # The compiler drops the unused half of each.
        totals = self.summary(measured, valid_mask)
        terms = jax.vmap(self.summary)(*jax.tree.map(lambda rows: rows[:, None], (measured, valid_mask)))
        return {
            name: sum_exactly(rows.astype(float), 0) if jnp.issubdtype(rows.dtype, jnp.floating) else total
            for name, total, rows in zip(totals._fields, totals, terms, strict=True)
        }


def sum_exactly(terms: Array, axis: int) -> Digits:
    """Sum float64 terms along `axis`. Every product is by a power of two, so no fusion by the compiler rounds."""
    is_in_range = jnp.abs(terms) < _MAX_MAGNITUDE
    scaled = jnp.where(is_in_range, terms, 0) * 2.0**-_MIN_EXPONENT
    quotients = [jnp.trunc(scaled * 2.0 ** (-_DIGIT_BITS * index)) for index in range(_DIGIT_COUNT)]
    digits = [
        low - high * 2.0**_DIGIT_BITS for low, high in zip(quotients, [*quotients[1:], jnp.zeros(())], strict=True)
    ]
    remainders = jnp.where(is_in_range, (scaled - quotients[0]) * 2.0**_MIN_EXPONENT, terms)
    if terms.shape[axis] <= _MAX_FLOAT_SUM_LENGTH:
        *digit_sums, remainder = sum_in_chunks([*digits, remainders], axis)
    else:
        digit_sums, remainder = [digit.astype(jnp.int64).sum(axis) for digit in digits], remainders.sum(axis)
    return Digits(jnp.stack(digit_sums, axis=-1).astype(jnp.int64), remainder)


@dataclass(frozen=True, eq=False)
class ExactTotals(SparseTotals):
    """The totals of some replications, by name, with floats rounded once.

    They are immutable, so an interrupt cannot leave them half added.

    Attributes:
        replications: How many.
        count_shapes, sum_shapes: The shape of each integer total and of each float total, by name.
        cells, counts: The indices and values of the nonzero entries of the concatenated integer totals.
        sums: The concatenated floats: fractions, unless they overflowed.
    """

    replications: int
    count_shapes: dict[str, Sequence[int]]
    sum_shapes: dict[str, Sequence[int]]
    cells: np.ndarray
    counts: np.ndarray
    sums: list[Fraction | float]

    @classmethod
    def from_digits(cls, replications: int, totals: Mapping[str, np.ndarray | SparseCounts | Digits]) -> ExactTotals:
        """Convert a result of `ExactSummary`."""
        sums = {name: total for name, total in sorted(totals.items()) if isinstance(total, Digits)}
        counts = {
            name: total if isinstance(total, SparseCounts) else SparseCounts.from_array(total)
            for name, total in sorted(totals.items())
            if not isinstance(total, Digits)
        }
        count_shapes = {name: total.shape for name, total in counts.items()}
        return cls(
            replications,
            count_shapes,
            {name: total.remainder.shape for name, total in sums.items()},
            np.concatenate([total.indices + _find_range(count_shapes, name)[0] for name, total in counts.items()]),
            np.concatenate([total.counts for total in counts.values()], dtype=np.int64),
            [
                _join_digits(digits, remainder)
                for total in sums.values()
                for digits, remainder in zip(
                    total.digits.reshape(-1, _DIGIT_COUNT).tolist(), total.remainder.ravel().tolist(), strict=True
                )
            ],
        )

    def __add__(self, other: ExactTotals) -> ExactTotals:
        occupied_ends = np.concatenate([self.cells[:1], self.cells[-1:], other.cells[:1], other.cells[-1:]])
        start = occupied_ends.min(initial=occupied_ends.max(initial=0))
        dense_counts = np.zeros(occupied_ends.max(initial=0) + 1 - start, np.int64)
        dense_counts[self.cells - start] = self.counts
        dense_counts[other.cells - start] += other.counts
        cells, counts, _ = SparseCounts.from_window(dense_counts, start, ())
        return ExactTotals(
            self.replications + other.replications,
            self.count_shapes,
            self.sum_shapes,
            cells,
            counts,
            [left + right for left, right in zip(self.sums, other.sums, strict=True)],
        )

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self.sum_shapes:
            start, stop = _find_range(self.sum_shapes, name)
            return np.array([float(total) for total in self.sums[start:stop]]).reshape(self.sum_shapes[name])
        indices, counts, shape = self.get_counts(name)
        dense_counts = np.zeros(shape, np.int64)
        dense_counts.ravel()[indices] = counts
        return dense_counts

    def get_counts(self, name: str) -> SparseCounts:
        start, stop = _find_range(self.count_shapes, name)
        entries = slice(*self.cells.searchsorted([start, stop]))
        return SparseCounts(self.cells[entries] - start, self.counts[entries], self.count_shapes[name])

    def __iter__(self) -> Iterator[str]:
        return iter([*self.count_shapes, *self.sum_shapes])

    def __len__(self) -> int:
        return len(self.count_shapes) + len(self.sum_shapes)


def _join_digits(digits: list[int], remainder: float) -> Fraction | float:
    numerator = sum(digit << (_DIGIT_BITS * index) for index, digit in enumerate(digits))
    return Fraction(numerator, 2**-_MIN_EXPONENT) + Fraction(remainder) if math.isfinite(remainder) else remainder


def _find_range(shapes: Mapping[str, Sequence[int]], name: str) -> tuple[int, int]:
    """Return the start and stop of the array called `name` in the concatenation of all the arrays."""
    start = 0
    for other_name, shape in shapes.items():
        if other_name == name:
            return start, start + math.prod(shape)
        start += math.prod(shape)
    raise KeyError(name)
