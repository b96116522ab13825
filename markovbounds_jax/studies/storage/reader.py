"""Reading the result tables of a store, whole or for some scenarios. This module must not import JAX."""

import collections
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from markovbounds_jax.studies.storage.store import RESULTS, TABLE_PREFIX, Store
from markovbounds_jax.validation.tails.checks import Checks

_RECORD_COLUMNS = ["scenario", "error", "written", "plan", "environments"]
_BATCH_ROW_COUNT = 64  # scenarios decoded at once


class StoredRecord(NamedTuple):
    """The location of a scenario's tables, or its error, and how it was simulated."""

    path: Path
    row: int
    tables: list[str]
    error: str | None
    written: str
    plan: str
    environments: str

    @property
    def priority(self) -> tuple[bool, str]:
        return self.error is None, self.written


def read_latest_records(store: Store, scenario_names: Sequence[str]) -> tuple[list[StoredRecord | None], set[str]]:
    """Read each scenario's latest finished record, or else its latest failure, and the names of all stored tables."""
    latest: dict[str, StoredRecord | None] = dict.fromkeys(scenario_names)
    table_names: set[str] = set()
    for path, file in store.iterate_files(RESULTS):
        path = path.absolute()
        tables = [name.removeprefix(TABLE_PREFIX) for name in file.schema_arrow.names if name.startswith(TABLE_PREFIX)]
        table_names.update(tables)
        columns = file.read(_RECORD_COLUMNS, use_threads=False).to_pydict()
        rows = zip(*(columns[name] for name in _RECORD_COLUMNS), strict=True)
        for row, (scenario, error, written, plan, environments) in enumerate(rows):
            if scenario in latest:
                record = StoredRecord(path, row, tables, error, written, plan, sys.intern(environments))
                if (previous := latest[scenario]) is None or record.priority > previous.priority:
                    latest[scenario] = record
    return [latest[name] for name in scenario_names], table_names


def read_table(name: str, records: Mapping[int, StoredRecord]) -> pd.DataFrame:
    """Read table `name` of one or more `records`, sorted and indexed by their keys."""
    rows_by_path: dict[Path, dict[int, int]] = collections.defaultdict(dict)
    for scenario_index, record in records.items():
        rows_by_path[record.path][scenario_index] = record.row
    chunks = [chunk for path, rows in rows_by_path.items() for chunk in _read_chunks(name, path, rows)]
    # The column types of an empty table are unreliable.
    tables = [table for table, _ in chunks if len(table)] or [chunks[0][0]]
    frame = pa.concat_tables(tables, promote_options="permissive").to_pandas()
    frame.index = np.concatenate([indices for _, indices in chunks])
    return frame.sort_index(kind="stable")


def _read_chunks(name: str, path: Path, rows: Mapping[int, int]) -> list[tuple[pa.Table, np.ndarray]]:
    """Read table `name` from the file `path`, with the scenario index of each line.

    `rows` maps scenario indices to rows of the file.
    """
    scenario_indices, file_rows = np.array(list(rows.items())).T
    chunks = []
    start = 0
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH_ROW_COUNT, columns=[TABLE_PREFIX + name], use_threads=False):
            if (is_in_batch := (start <= file_rows) & (file_rows < start + len(batch))).any():
                lists = batch[0].take(file_rows[is_in_batch] - start)
                table = pa.Table.from_struct_array(lists.flatten())
                chunks.append((table, np.repeat(scenario_indices[is_in_batch], lists.value_lengths())))
            if (start := start + len(batch)) > file_rows.max():
                break
    if name != "verdicts" or "checked_down_to" in chunks[0][0].column_names:
        return chunks
    # A verdict table without checked_down_to says "holds" for a bound with unresolved points: recompute it.
    verdicts = {
        index: _recompute_verdicts(checks)
        for table, indices in _read_chunks("checks", path, rows)
        for index, checks in table.to_pandas().groupby(indices)
    }
    return [(table, np.full(len(table), index)) for index, table in verdicts.items()] or chunks


def _recompute_verdicts(checks: pd.DataFrame) -> pa.Table:
    checks = checks.dropna(axis="columns", how="all")
    return pa.table(Checks.from_columns({name: checks[name].to_numpy() for name in checks.columns}).summarise())
