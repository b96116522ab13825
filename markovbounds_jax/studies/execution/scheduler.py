"""Keeps the workers supplied with a study's pilots, simulations and tables, adds up the results, and saves them."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from markovbounds_jax.arguments import InputError
from markovbounds_jax.engine.experiment import Pilot, ProgressCounter
from markovbounds_jax.engine.layouts import floor_power_of_two
from markovbounds_jax.engine.runs import Progress
from markovbounds_jax.engine.workers import LocalWorkers, Work, Workers
from markovbounds_jax.studies.definition.scenario import Scenario, Tables
from markovbounds_jax.studies.definition.verification import VerifyingWorkers
from markovbounds_jax.studies.execution.batches import Batch, SingleBatch
from markovbounds_jax.studies.execution.work_items import (
    PilotWork,
    SimulationOutcome,
    SimulationWork,
    TableWork,
    capture_failure,
)
from markovbounds_jax.studies.storage.checkpoints import CheckpointIndex, SimulationState

# Short work items keep Ctrl-C prompt. They are longer where this process could not otherwise keep up with them: on a
# large cluster, and for a batch of many scenarios, each of which has totals to merge.
MIN_WORK_SECONDS = 0.4
WORK_SECONDS_PER_SLOT = 1 / 300
WORK_SECONDS_PER_SCENARIO = 0.016
# The interval between checkpoints grows with the run, so that a crash loses little and a long run makes few files.
MIN_SAVE_SECONDS = 1.0
MAX_SAVE_SECONDS = 60.0
_SAVE_SECONDS_PER_SCENARIO = 0.02
_MAX_UNSAVED_TIME_FRACTION = 0.02
_MAX_UNSAVED_COUNT = 128
_MIN_BATCH_WORK_STEPS = 2**25  # for each scenario of a work item, whose histogram costs a tenth of that to merge
_PATH_OVERHEAD_STEPS = 100  # the cost of starting and counting a path
_TABLE_WORK_SIZE = 16
_MAX_TABLE_BACKLOG = 512


@dataclass(eq=False)
class _Task:
    """A scenario that has neither finished nor failed."""

    scenario: Scenario
    state: SimulationState | None = None


@dataclass(eq=False)
class _Simulation:
    """The remaining replications of a batch whose scenarios have one dtype and equal progress.

    Attributes:
        active_indices: The tasks that still take its results.
        next_first: The first replication that has not been submitted.
        futures: The submitted work items, in order.
    """

    batch: Batch
    tasks: list[_Task]
    pilots: list[Pilot]
    next_first: int
    active_indices: set[int]
    futures: collections.deque[Future[SimulationOutcome]] = field(default_factory=collections.deque)

    @functools.cached_property
    def max_length(self) -> int:
        return max(scenario.n for scenario in self.batch.scenarios)

    @functools.cached_property
    def speed_key(self) -> Hashable:
        return self.batch.program_key, self.pilots[0]["dtype"], self.max_length

    @property
    def unsubmitted_count(self) -> int:
        return self.tasks[0].scenario.replications - self.next_first if self.active_indices else 0

    def count_to_next_check(self) -> int:
        """Return the replications from `next_first` to the next count at which a scenario may stop early."""
        return min(task.scenario.experiment.find_next_check(self.next_first) for task in self.tasks) - self.next_first


class Scheduler:
    """Runs batches until each scenario has finished or failed.

    Earlier batches take priority, so few are open at a time. Free slots go to the pilots of later ones, whose programs
    then compile concurrently.

    Attributes:
        simulated_count: How many replications it has added.
    """

    def __init__(self, index: CheckpointIndex, workers: Workers, progress: Progress | None = None) -> None:
        self._index = index
        self._workers = workers
        self._progress = ProgressCounter(progress)
        self._unstarted: collections.deque[tuple[Batch, list[_Task], str]] = collections.deque()
        self._simulations: collections.deque[_Simulation] = collections.deque()
        self._table_backlog: collections.deque[_Task] = collections.deque()
        self._callbacks: dict[Future[Any], Callable[[Future[Any]], None]] = {}
        self._unmerged_count = 0  # finished work items that wait for an earlier one
        self._open_tasks: dict[_Task, None] = {}
        self._max_open_count = 0  # since the last checkpoint
        self._work_sizes: dict[Hashable, int] = {}
        self._start_time = self._checkpoint_time = time.monotonic()
        self.simulated_count = 0

    def run(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._unstarted.append((batch, list(map(_Task, batch.scenarios)), batch.scenarios[0].precision))
        try:
            while self._advance():
                self._save_if_due()
        except BaseException:
            with contextlib.suppress(OSError):  # the first error is the one to report
                self._save_checkpoint()
            raise
        self._save_checkpoint()

    def _advance(self) -> bool:
        """Fill the workers' slots and handle what is ready. Return whether anything was left to do."""
        while len(self._callbacks) + self._unmerged_count < self._workers.capacity and self._submit_next():
            pass
        if not (self._callbacks or self._table_backlog):
            return False
        finished, _ = wait(self._callbacks, 0 if self._table_backlog else None, FIRST_COMPLETED)
        for future in [future for future in self._callbacks if future in finished]:
            self._callbacks.pop(future)(future)
        if self._table_backlog:
            self._build_tables()
        return True

    def _submit(self, work: Work, callback: Callable[[Future[Any]], None]) -> Future[Any]:
        future = self._workers.submit(work)
        self._callbacks[future] = callback
        return future

    def _submit_next(self) -> bool:
        while self._simulations and not self._simulations[0].unsubmitted_count:
            self._simulations.popleft()
        if self._simulations:
            self._submit_simulation(self._simulations[0])
        elif self._unstarted and len(self._table_backlog) < _MAX_TABLE_BACKLOG:
            self._submit_pilots(*self._unstarted.popleft())
        else:
            return False
        return True

    def _submit_pilots(self, batch: Batch, tasks: list[_Task], precision: str) -> None:
        for task in tasks:
            task.state = task.state or self._index.load_state(task.scenario)
            self._open_tasks[task] = None
        pilots = [task.state.plan or None if task.state else None for task in tasks]
        self._submit(PilotWork(batch, pilots, precision), functools.partial(self._receive_pilots, batch, tasks))

    def _receive_pilots(self, batch: Batch, tasks: list[_Task], future: Future[list[Pilot | Exception]]) -> None:
        outcomes = capture_failure(future.result)
        if isinstance(outcomes, Exception):
            self._isolate_failure(batch, dict(enumerate(tasks)), outcomes)
            return
        groups: dict[tuple[str, int], dict[int, Pilot]] = collections.defaultdict(dict)
        for index, (task, outcome) in enumerate(zip(tasks, outcomes, strict=True)):
            if isinstance(outcome, Exception):
                self._record(task, outcome)
                continue
            if task.state is None or not task.state.plan:
                task.state = SimulationState(outcome, task.state.min_replications if task.state else 0)
            if not self._report_progress(task, task.state):
                groups[outcome["dtype"], task.state.replications][index] = outcome
        for (_, first), pilots in groups.items():
            selected_tasks = [tasks[index] for index in pilots]
            self._simulations.append(
                _Simulation(batch.select([*pilots]), selected_tasks, [*pilots.values()], first, {*range(len(pilots))})
            )

    def _submit_simulation(self, simulation: _Simulation) -> None:
        block_size = capture_failure(simulation.batch.get_block_size, simulation.pilots[0]["dtype"])
        if isinstance(block_size, Exception):  # a resumed scenario may be too large for this machine
            self._abandon(simulation, block_size)
            return
        min_size = block_size
        if len(simulation.tasks) > 1:
            min_size *= floor_power_of_two(
                _MIN_BATCH_WORK_STEPS / (simulation.max_length + _PATH_OVERHEAD_STEPS) / block_size
            )
        size = self._work_sizes.get(simulation.speed_key, min_size)
        # Near the end of the study, smaller work items keep all workers busy.
        later_batch_count = len(self._simulations) + len(self._unstarted) - 1
        remaining_count = simulation.unsubmitted_count + later_batch_count * simulation.batch.scenarios[0].replications
        while size > min_size and size * self._workers.capacity > 2 * remaining_count:
            size //= 2
        count = min(size - simulation.next_first % size, simulation.unsubmitted_count, simulation.count_to_next_check())
        work = SimulationWork(simulation.batch, simulation.pilots, simulation.next_first, count)
        simulation.futures.append(self._submit(work, functools.partial(self._receive_totals, simulation)))
        simulation.next_first += count

    def _receive_totals(self, simulation: _Simulation, _: Future[SimulationOutcome]) -> None:
        """Merge finished work items in order, so that a checkpoint always holds the first replications."""
        self._unmerged_count += 1
        while simulation.futures and simulation.futures[0] not in self._callbacks:
            self._unmerged_count -= 1
            outcome = capture_failure(simulation.futures.popleft().result)
            if isinstance(outcome, Exception):
                self._abandon(simulation, outcome)
                continue
            seconds = max(
                MIN_WORK_SECONDS,
                WORK_SECONDS_PER_SLOT * self._workers.capacity,
                WORK_SECONDS_PER_SCENARIO * len(simulation.tasks),
            )
            key = simulation.speed_key
            self._work_sizes[key] = max(self._work_sizes.get(key, 1), outcome.estimate_count(seconds))
            for index in sorted(simulation.active_indices):
                if not self._add_totals(simulation, index, outcome):
                    simulation.active_indices.remove(index)

    def _add_totals(self, simulation: _Simulation, index: int, outcome: SimulationOutcome) -> bool:
        """Add a work item's totals to a task. Return whether the task continues with this simulation."""
        task = simulation.tasks[index]
        totals = outcome.totals[index]
        assert task.state is not None
        replication_count = task.state.replications + totals.replications
        is_accepted = capture_failure(task.scenario.experiment.check_totals, task.state.plan, totals, replication_count)
        if isinstance(is_accepted, Exception):
            self._record(task, is_accepted)
            return False
        if not is_accepted:
            task.state = SimulationState({}, min_replications=replication_count)
            self._unstarted.appendleft((simulation.batch.select([index]), [task], "float64"))
            return False
        task.state = task.state.add_totals(totals, outcome.environment)
        self.simulated_count += totals.replications
        return not self._report_progress(task, task.state)

    def _report_progress(self, task: _Task, state: SimulationState) -> bool:
        """Report a task's progress, and queue its tables if its totals are complete. Return whether they are."""
        scenario = task.scenario
        is_complete = state.replications == scenario.replications or scenario.experiment.is_complete(
            state.plan, state.totals or {}, state.replications
        )
        if is_complete:
            self._table_backlog.append(task)
        self._progress.update(scenario.replications if is_complete else state.replications, scenario.name)
        return is_complete

    def _abandon(self, simulation: _Simulation, error: Exception) -> None:
        tasks = {index: simulation.tasks[index] for index in sorted(simulation.active_indices)}
        simulation.active_indices.clear()
        self._isolate_failure(simulation.batch, tasks, error)

    def _isolate_failure(self, batch: Batch, tasks: dict[int, _Task], error: Exception) -> None:
        """After a batch fails, retry each scenario separately: with the batch's program, then with its own."""
        for index, task in tasks.items():
            if isinstance(batch, SingleBatch):
                self._record(task, error)
            else:
                retry = batch.select([index]) if len(batch.scenarios) > 1 else SingleBatch(batch.scenarios)
                self._unstarted.appendleft((retry, [task], task.scenario.precision))

    def _build_tables(self) -> None:
        """Build some tables on the workers. Quick ones are built here if local threads would compete for the GIL."""
        tasks = [self._table_backlog.popleft()]
        has_rare_tails, has_slow_tables = tasks[0].scenario.has_rare_tails, tasks[0].scenario.has_slow_tables
        while self._table_backlog and len(tasks) < _TABLE_WORK_SIZE and not (has_rare_tails or has_slow_tables):
            next_scenario = self._table_backlog[0].scenario
            if next_scenario.has_rare_tails or next_scenario.has_slow_tables:
                break
            tasks.append(self._table_backlog.popleft())
        scenarios = [task.scenario for task in tasks]
        states = [task.state for task in tasks if task.state]
        if has_rare_tails or (isinstance(self._workers, LocalWorkers) and not has_slow_tables):
            self._record_tables(
                tasks, TableWork(scenarios, states, self._get_rare_tail_workers(scenarios[0])).evaluate(None)
            )
        else:
            self._submit(
                TableWork(scenarios, states), lambda future: self._record_tables(tasks, capture_failure(future.result))
            )

    def _get_rare_tail_workers(self, scenario: Scenario) -> Workers:
        """Local threads need no verification: they share the globals that `require_unchanged` checks."""
        if scenario.snapshot is None or isinstance(self._workers, LocalWorkers):
            return self._workers
        return VerifyingWorkers(self._workers, scenario.snapshot)

    def _record_tables(self, tasks: list[_Task], outcomes: Sequence[Tables | Exception] | Exception) -> None:
        for index, task in enumerate(tasks):
            self._record(task, outcomes if isinstance(outcomes, Exception) else outcomes[index])

    def _record(self, task: _Task, outcome: Tables | Exception) -> None:
        """Close a task with its tables or its error."""
        if isinstance(outcome, Exception):
            task.scenario.require_unchanged()  # the error of a changed model is not this scenario's
            reason = str(outcome) if isinstance(outcome, InputError) else f"{type(outcome).__name__}: {outcome}"
            self._index.add_record(task.scenario, task.state, " ".join(reason.split()))
        else:
            task.scenario.require_unchanged_host_code()
            self._index.add_record(task.scenario, task.state, outcome)
        del self._open_tasks[task]

    def _save_if_due(self) -> None:
        now = time.monotonic()
        self._max_open_count = max(self._max_open_count, len(self._open_tasks))
        interval = max(
            MIN_SAVE_SECONDS,
            _MAX_UNSAVED_TIME_FRACTION * (now - self._start_time),
            _SAVE_SECONDS_PER_SCENARIO * self._max_open_count,
        )
        if now - self._checkpoint_time >= min(interval, MAX_SAVE_SECONDS):
            self._save_checkpoint()
        elif self._index.unsaved_count >= _MAX_UNSAVED_COUNT:
            self._index.start_saving_results()

    def _save_checkpoint(self) -> None:
        self._index.save((task.scenario, task.state) for task in self._open_tasks if task.state)
        self._checkpoint_time = time.monotonic()
        self._max_open_count = 0
