"""Grouping of scenarios into sweeps, which share their noise, their paths and their programs where they can."""

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from markovbounds_jax.chains.base import Chain
from markovbounds_jax.chains.model import Model
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.noise.choice import NoiseChoice
from markovbounds_jax.chains.noise.laws import Zero, fit_shape
from markovbounds_jax.chains.parameters import replace_fields
from markovbounds_jax.engine.layouts import CPU_GROUP_SIZE, get_size_class
from markovbounds_jax.engine.sweeps import MAX_STACKED_SIZE, Member, Sweep
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.functionals.fold import Fold, Row
from markovbounds_jax.numerics.backend import describe_structure

MAX_SCENARIO_COUNT = 256  # each has a dense histogram of up to 0.6 MB while it is simulated
MAX_ROW_COUNT = 128  # drawing the noise is then about a tenth of the work
MAX_FUNCTIONAL_COUNT = 4  # in a row; more would lengthen the compilation
MAX_SAMPLER_COUNT = 8  # in a program, which receives the tables of all of them


class _Keyed[T](NamedTuple):
    """A model in device form. Those of one `structure` can be stacked; those of one `content` too are equal."""

    model: T
    structure: int
    content: bytes


class _Keys:
    """Numbers the structures of models in order of appearance."""

    def __init__(self) -> None:
        self._structures: dict[Hashable, int] = {}

    def attach[T: Model](self, model: T) -> _Keyed[T]:
        leaves, tree_structure = jax.tree.flatten(model)
        digest = hashlib.blake2b(digest_size=16)
        specs = []
        for array in map(np.asarray, leaves):
            data = array.tobytes()
            digest.update(data)
            specs.append(
                (array.shape, array.dtype, hashlib.blake2b(data).digest() if array.size > MAX_STACKED_SIZE else None)
            )
        structure = self._structures.setdefault((tree_structure, *specs), len(self._structures))
        return _Keyed(model, structure, digest.digest())


class _Series(NamedTuple):
    """One chain and one functional, with the indices of their jobs by n."""

    chain: _Keyed[Chain]
    functional: _Keyed[Fold]
    job_indices: dict[int, list[int]]


def plan_sweeps(jobs: Sequence[ValuesJob]) -> list[tuple[list[int], Sweep]]:
    """Partition jobs with running functionals into sweeps. Each comes after the indices of its members' jobs."""
    keys = _Keys()
    families: dict[Hashable, list[list[_Series]]] = collections.defaultdict(list)
    for row in _group_rows(_group_series(jobs, keys)):
        chain = row[0].chain
        unit_noise = keys.attach(chain.model.noise.split_scale()[0])
        structures = tuple(series.functional.structure for series in row)
        families[chain.structure, unit_noise[1:], structures, tuple(sorted(row[0].job_indices))].append(row)
    planned = [pair for rows in families.values() for pair in _split_family(rows)]
    sweeps = _share_programs([sweep for _, sweep in planned])
    return [(indices, sweep) for (indices, _), sweep in zip(planned, sweeps, strict=True)]


def _share_programs(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """Give one program to sweeps that differ only in the structure of their noise. Samplers are quick to compile."""
    groups: dict[Hashable, dict[Hashable, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, sweep in enumerate(sweeps):
        has_user_model = next(sweep.rows[0].chain.iterate_user_models(), None) is not None  # it may read `noise`
        if not (sweep.is_single or has_user_model):
            size_class = get_size_class(sweep.lengths[-1] * sweep.state_size)
            key = describe_structure(_remove_noise(sweep.rows[0])), len(sweep.lengths), sweep.row_capacity, size_class
            groups[key][describe_structure(sweep.noise)].append(index)
    shared_sweeps = list(sweeps)
    for indices_by_structure in groups.values():
        for branches in itertools.batched(indices_by_structure.values(), MAX_SAMPLER_COUNT):  # noqa: B911
            if len(branches) == 1:
                continue
            laws = [sweeps[indices[0]].noise for indices in branches]
            for branch_index, indices in enumerate(branches):
                for index in indices:
                    shared_sweeps[index] = _add_samplers(sweeps[index], laws, branch_index)
    return shared_sweeps


def _add_samplers(sweep: Sweep, laws: Sequence[Noise | NoiseChoice], branch_index: int) -> Sweep:
    """Return `sweep` with a choice among `laws`, in which its own law replaces the one at `branch_index`."""
    options = cast(tuple[Noise, ...], (*laws[:branch_index], sweep.noise, *laws[branch_index + 1 :]))
    choice = NoiseChoice(options, np.int32(branch_index))
    return dataclasses.replace(sweep, noise=choice, rows=list(map(_remove_noise, sweep.rows)))


def _remove_noise(row: Row) -> Row:
    """Keep only the shape of the chain's noise. Kernels draw from the sweep's."""
    return row._replace(chain=replace_fields(row.chain, noise=fit_shape("noise", Zero(), row.chain.noise.shape)))


def _group_series(jobs: Sequence[ValuesJob], keys: _Keys) -> list[_Series]:
    series: dict[Hashable, _Series] = {}
    for index, job in enumerate(jobs):
        assert isinstance(job.functional, Fold)
        chain = keys.attach(job.chain.to_device_form())
        functional: _Keyed[Fold] = keys.attach(job.functional.to_device_form())
        key = chain[1:], functional[1:], get_size_class(job.cost.step_count)
        series.setdefault(key, _Series(chain, functional, {})).job_indices.setdefault(job.n, []).append(index)
    return list(series.values())


def _group_rows(all_series: Sequence[_Series]) -> Iterator[list[_Series]]:
    """Put functionals of different types on one path. Those of one type get a row each, and are vectorised."""
    occurrence_counts: collections.Counter[Hashable] = collections.Counter()
    rows: dict[Hashable, list[_Series]] = collections.defaultdict(list)
    for series in all_series:
        path_key = series.chain[1:], frozenset(series.job_indices)
        occurrence_counts[path_key, series.functional.structure] += 1
        rows[path_key, occurrence_counts[path_key, series.functional.structure]].append(series)
    for row in rows.values():
        row.sort(key=lambda series: series.functional.structure)
        yield from map(list, itertools.batched(row, MAX_FUNCTIONAL_COUNT))  # noqa: B911


def _split_family(family: Sequence[list[_Series]]) -> Iterator[tuple[list[int], Sweep]]:
    """Split rows that can share a program and their noise into sweeps of nearly equal size."""
    noise = family[0][0].chain.model.noise
    factors = [np.float64(row[0].chain.model.noise.split_scale()[1]) for row in family]
    has_one_scale = len(set(factors)) == 1  # then the kernel saves a multiplication
    rows = [
        Row(row[0].chain.model, tuple(series.functional.model for series in row), None if has_one_scale else factor)
        for row, factor in zip(family, factors, strict=True)
    ]
    if not has_one_scale:
        noise = noise.split_scale()[0]
    functional_count = len(family[0])
    all_lengths = sorted(family[0][0].job_indices)
    length_capacity = _find_even_size(len(all_lengths), MAX_SCENARIO_COUNT // functional_count)
    max_row_count = min(MAX_ROW_COUNT, MAX_SCENARIO_COUNT // (functional_count * length_capacity))
    row_capacity = _find_even_size(len(rows), max_row_count)
    if row_capacity < len(rows):  # only the last sweep then has padding
        row_capacity = min(max_row_count, row_capacity + -row_capacity % CPU_GROUP_SIZE)
    for length_start, row_start in itertools.product(
        range(0, len(all_lengths), length_capacity), range(0, len(rows), row_capacity)
    ):
        lengths = tuple(all_lengths[length_start : length_start + length_capacity])
        members = {
            job_index: Member(length_index, row_index, functional_index)
            for row_index, row in enumerate(family[row_start : row_start + row_capacity])
            for functional_index, series in enumerate(row)
            for length_index, n in enumerate(lengths)
            for job_index in series.job_indices[n]
        }
        sweep_rows = rows[row_start : row_start + row_capacity]
        yield list(members), Sweep(noise, sweep_rows, lengths, row_capacity, list(members.values()))


def _find_even_size(count: int, max_size: int) -> int:
    """Return the smallest chunk size that splits `count` items into as few chunks as `max_size` does."""
    return -(-count // -(-count // max_size))
