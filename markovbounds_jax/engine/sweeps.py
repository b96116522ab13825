"""Sweeps: scenarios that one program simulates from the same draws."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np

from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.noise.choice import NoiseChoice
from markovbounds_jax.engine.layouts import SweepLayout, select_sweep_layout
from markovbounds_jax.engine.values import SweepJob
from markovbounds_jax.functionals.fold import Row, RowBatch
from markovbounds_jax.numerics.backend import describe_structure

MAX_STACKED_SIZE = 2**12  # larger arrays are not copied for each row: rows that differ in them are not batched


class Member(NamedTuple):
    """The position of a scenario in a sweep."""

    length_index: int
    row_index: int
    functional_index: int


@dataclass(frozen=True)
class Sweep:
    """Scenarios that one program simulates from the same draws.

    Attributes:
        noise: The law of the shared draws.
        rows: The models in device form.
        lengths: The increasing values of n.
        row_capacity: The rows that the program has room for. It determines the rounding, so `select` keeps it.
        members: The scenarios.
    """

    noise: Noise | NoiseChoice
    rows: Sequence[Row]
    lengths: tuple[int, ...]
    row_capacity: int
    members: Sequence[Member]

    def select(self, indices: Sequence[int]) -> Self:
        """Return the sweep of some members, whose values stay the same to the last bit."""
        members = [self.members[index] for index in indices]
        new_indices = {old: new for new, old in enumerate(dict.fromkeys(member.row_index for member in members))}
        return dataclasses.replace(
            self,
            rows=[self.rows[index] for index in new_indices],
            members=[member._replace(row_index=new_indices[member.row_index]) for member in members],
        )

    @property
    def state_size(self) -> int:
        return self.rows[0].chain.size

    @property
    def is_single(self) -> bool:
        """Whether it was planned for one scenario, which then shares nothing."""
        return len(self.members) == self.row_capacity == 1

    @property
    def program_key(self) -> Hashable:
        """Equal for sweeps that share a compiled program."""
        return describe_structure((self.noise, self.rows[0])), len(self.lengths), self.row_capacity

    def select_layout(self, dtype: str) -> SweepLayout:
        """Arrange the rows for the default device."""
        return select_sweep_layout(self.row_capacity, self._outputs_per_row, self.state_size, self.lengths[-1], dtype)

    def get_block_shape(self, dtype: str) -> tuple[int, int, int]:
        """Return the shape (batches, outputs, width) of a block's values on the default device."""
        group_capacity, group_size, _, layout = self.select_layout(dtype)
        return layout.batch_count, group_capacity * group_size * self._outputs_per_row, layout.width

    @property
    def _outputs_per_row(self) -> int:
        return len(self.lengths) * len(self.rows[0].functionals)

    def build_job(self, sweep_layout: SweepLayout) -> tuple[SweepJob, np.ndarray]:
        """Return the job, and the index of each member among its outputs."""
        first_row = self.rows[0]
        functional_count = len(first_row.functionals)
        group_capacity, group_size, tiling, _ = sweep_layout
        row_count = group_capacity * group_size

        def stack_leaves(*leaves: np.ndarray) -> np.ndarray | None:
            if np.size(leaves[0]) > MAX_STACKED_SIZE:
                return None
            padded = np.array([*leaves, *[leaves[0]] * (row_count - len(leaves))])
            return padded.reshape(group_capacity, group_size, *padded.shape[1:])

        rows = RowBatch(
            self.noise,
            shared=jax.tree.map(lambda leaf: leaf if np.size(leaf) > MAX_STACKED_SIZE else None, first_row),
            stacked=jax.tree.map(stack_leaves, *self.rows),
            group_count=np.int32(-(-len(self.rows) // group_size)),
            group_capacity=group_capacity,
            group_size=group_size,
            tiling=tiling,
        )
        positions = np.transpose(self.members)
        job = SweepJob(rows, np.array(self.lengths, np.int32), np.int32(positions[0].max() + 1), self.state_size)
        return job, np.ravel_multi_index(tuple(positions), (len(self.lengths), row_count, functional_count))
