"""The fields of a summary, added up over replications."""

import abc
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

type Totals = Mapping[str, np.ndarray]  # "not_finite" counts overflowed paths


class SparseCounts(NamedTuple):
    """The nonzero entries of an integer array of some `shape`, by increasing flat index."""

    indices: np.ndarray
    counts: np.ndarray
    shape: Sequence[int]

    @classmethod
    def from_window(cls, window: np.ndarray, start: int, shape: Sequence[int]) -> Self:
        """Convert an array that is 0 except for `window`, which begins at the flat index `start`."""
        offsets = (window != 0).nonzero()[0]
        return cls(offsets + start, window.take(offsets), shape)

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls.from_window(array.ravel(), 0, array.shape)


class SparseTotals(Mapping[str, np.ndarray]):
    """Totals that hold their integer fields as `SparseCounts`."""

    @abc.abstractmethod
    def get_counts(self, name: str) -> SparseCounts:
        """Return an integer field."""


def get_sparse_counts(totals: Totals, name: str) -> SparseCounts:
    """Return the nonzero entries of an integer field."""
    return totals.get_counts(name) if isinstance(totals, SparseTotals) else SparseCounts.from_array(totals[name])
