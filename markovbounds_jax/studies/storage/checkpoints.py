"""The index of a store's finished scenarios and resumable states, and the batched saving of new ones."""

import collections
import functools
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from markovbounds_jax.studies.definition.scenario import Scenario, Tables
from markovbounds_jax.studies.storage.records import (
    STATE_COLUMNS,
    Record,
    SimulationState,
    decode_state,
    encode_records,
)
from markovbounds_jax.studies.storage.store import CHECKPOINTS, RESULTS, Store, read_columns

__all__ = ["CheckpointIndex", "SimulationState"]

_MAX_CACHED_FILE_COUNT = 8


class _IndexRow(NamedTuple):
    """The indexed columns of a stored row."""

    scenario: str
    simulation: str
    target: int
    least: int  # the stored column name of `min_replications`
    replications: int
    error: str | None


class _StateLocation(NamedTuple):
    replications: int
    min_replications: int
    source: Path | pa.Table
    row: int


def _read_index_rows(table: pa.Table) -> list[_IndexRow]:
    columns = (table[name].to_pylist() for name in _IndexRow._fields)
    return list(map(_IndexRow._make, zip(*columns, strict=True)))


class CheckpointIndex:
    """Reads the store once, then appends to it in batches.

    Attributes:
        finished: By name, the replications of the scenarios that had tables when the store was read.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.finished: dict[str, int] = {}
        self._locations: dict[str, list[_StateLocation]] = {}  # by simulation
        self._unsaved_records: dict[Hashable, list[Record]] = collections.defaultdict(list)
        self._unwritten_tables: collections.deque[pa.Table] = collections.deque()
        self._writer = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._checkpoint_rows: dict[Path, list[_IndexRow]] = {}  # of other runs
        self._current_checkpoint_path: Path | None = None
        self._read_states = functools.lru_cache(_MAX_CACHED_FILE_COUNT)(lambda path: read_columns(path, STATE_COLUMNS))
        for path, file in store.iterate_files(RESULTS):
            rows = self._index_table(file.read(list(_IndexRow._fields), use_threads=False), path)
            self.finished.update((row.scenario, row.replications) for row in rows if row.error is None)
        for path, file in store.iterate_files(CHECKPOINTS):
            table = file.read(use_threads=False)  # kept in memory, since a concurrent run may remove the file
            self._checkpoint_rows[path] = self._index_table(table, table)

    def _index_table(self, table: pa.Table, source: Path | pa.Table) -> list[_IndexRow]:
        rows = _read_index_rows(table)
        for row_index, row in enumerate(rows):
            if row.replications:
                location = _StateLocation(row.replications, row.least, source, row_index)
                self._locations.setdefault(row.simulation, []).append(location)
        return rows

    def _find_latest_checkpoint(self, scenario: Scenario) -> _StateLocation | None:
        usable_locations = [
            location
            for location in self._locations.get(scenario.simulation, ())
            if max(location.replications, location.min_replications) <= scenario.replications
        ]
        # A state that has switched to float64 takes precedence, since a float32 run would switch again.
        return max(usable_locations, key=lambda state: (state.min_replications > 0, state.replications), default=None)

    def count_reusable(self, scenario: Scenario) -> int:
        """Count the replications of `scenario` that need no simulation."""
        if scenario.name in self.finished:
            return scenario.replications
        location = self._find_latest_checkpoint(scenario)
        return 0 if location is None else location.replications

    def load_state(self, scenario: Scenario) -> SimulationState | None:
        """Load the stored state with the most replications that does not exceed `scenario.replications`."""
        if scenario.has_rare_tails:
            scenario.stored_rare_tails = [
                text
                for stored in self._locations.get(scenario.simulation, ())
                if stored.replications == scenario.replications
                and (text := self._read_table(stored)["rare_tails"][stored.row].as_py())
            ]
        if (location := self._find_latest_checkpoint(scenario)) is None:
            return None
        return decode_state(self._read_table(location), location.row)

    def _read_table(self, location: _StateLocation) -> pa.Table:
        return self._read_states(location.source) if isinstance(location.source, Path) else location.source

    @property
    def unsaved_count(self) -> int:
        """The number of records that no save has taken yet."""
        return sum(map(len, self._unsaved_records.values()))

    def add_record(self, scenario: Scenario, state: SimulationState | None, outcome: Tables | str) -> None:
        """Buffer the tables of `scenario`, or its error message."""
        record = Record(scenario, state or SimulationState({}), outcome)
        self._unsaved_records[record.schema_key].append(record)

    def save_results(self) -> None:
        """Write the buffered records, and remove the checkpoints of other runs that they supersede."""
        self.start_saving_results()
        self._wait_for_write()

    def start_saving_results(self) -> None:
        """Run `save_results` on another thread. The next save raises its error, and the one after that retries."""
        self._wait_for_write()
        for schema_key, records in list(self._unsaved_records.items()):
            self._unwritten_tables.append(encode_records(records))
            del self._unsaved_records[schema_key]
        self._pending_write = self._writer.submit(self._write_results)

    def _write_results(self) -> None:
        while self._unwritten_tables:
            self.store.write_table(RESULTS, self._unwritten_tables[0])
            self._remove_superseded_checkpoints(_read_index_rows(self._unwritten_tables.popleft()))

    def _wait_for_write(self) -> None:
        if self._pending_write is not None:
            error = self._pending_write.exception()
            self._pending_write = None
            if error is not None:
                raise error

    def save(self, running: Iterable[tuple[Scenario, SimulationState]]) -> None:
        """Write the buffered records and a checkpoint of the `running` scenarios; remove superseded checkpoints."""
        self.save_results()
        written_rows = []
        previous_path = self._current_checkpoint_path
        if records := [Record(scenario, state, {}) for scenario, state in running if state.replications]:
            table = encode_records(records)
            self._current_checkpoint_path = self.store.write_table(CHECKPOINTS, table)
            written_rows = _read_index_rows(table)
        else:
            self._current_checkpoint_path = None
        if previous_path is not None and previous_path != self._current_checkpoint_path:
            previous_path.unlink(missing_ok=True)
        self._remove_superseded_checkpoints(written_rows)

    def _remove_superseded_checkpoints(self, written_rows: Iterable[_IndexRow]) -> None:
        written_counts = collections.defaultdict(list)
        for row in written_rows:
            written_counts[row.simulation].append(row.replications)

        def is_superseded(row: _IndexRow) -> bool:
            counts = written_counts.get(row.simulation, ())
            return row.scenario in self.finished or any(row.replications <= count <= row.target for count in counts)

        for path, rows in list(self._checkpoint_rows.items()):
            rows[:] = [row for row in rows if not is_superseded(row)]
            if not rows and path != self._current_checkpoint_path:
                del self._checkpoint_rows[path]
                path.unlink(missing_ok=True)
