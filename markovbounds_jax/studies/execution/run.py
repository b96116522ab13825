"""`run_study`: computes what an output directory lacks of a study."""

import importlib
import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

import jax

from markovbounds_jax.arguments import check_instance, check_integer, raise_invalid_argument
from markovbounds_jax.engine.environment import get_code_version
from markovbounds_jax.engine.runs import Progress, check_progress
from markovbounds_jax.engine.workers import LocalWorkers, Workers
from markovbounds_jax.numerics.backend import is_cpu
from markovbounds_jax.resources import count_cores
from markovbounds_jax.studies.definition.scenario import Scenario
from markovbounds_jax.studies.definition.study import Study
from markovbounds_jax.studies.execution.batches import plan_batches, select_scenarios
from markovbounds_jax.studies.execution.scheduler import Scheduler
from markovbounds_jax.studies.storage.checkpoints import CheckpointIndex
from markovbounds_jax.studies.storage.store import Store
lazy from markovbounds_jax.studies.results import Activity, StudyResults

type PathArgument = str | os.PathLike[str]

_logger = logging.getLogger(__name__)


def run_study(
    study: Study | PathArgument,
    out: PathArgument,
    *,
    scheduler: object = None,
    shard: tuple[int, int] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Compute the results of a study that are missing from `out`. A failed scenario is recorded; the run continues.

    Args:
        study: A `Study`, or the path of a study file.
        out: A new or empty directory, or one that a study was run into.
        scheduler: The address of a Dask scheduler, or a Dask client or cluster. By default, all local devices work.
        shard: (i, N), to run only shard i of N. Count from 0 or from 1: shard N is shard 0.
        threads: How many work items run at once on this machine; it changes no result.
        progress: Called with each number of replications that are simulated or found in the directory.

    Returns:
        The study's tables, and in `activity` what this run simulated and reused.

    Raises:
        InputError: If `out` cannot be used, if a user's class or bound has changed since `Study(...)`, or if a worker
            runs other code.
        ConnectionError: If the cluster is lost. Running again resumes the study.

    Example:
        >>> import tempfile
        >>> import markovbounds_jax as mb
        >>> study = mb.Study("tails", chain=mb.PeriodicAR(0.5), functional="sum", sweep={"n": [10, 20]})
        >>> with tempfile.TemporaryDirectory() as out:
        ...     mb.run_study(study, out).complete
        True
    """
    study = check_study(study)
    scenarios = select_shard(study, shard)
    check_progress(progress)
    store = Store(out)
    store.require_writable()
    store.require_study_directory()
    require_unchanged_code(scenarios)
    with _create_workers(scheduler, threads) as workers:
        index = CheckpointIndex(store)
        warn_if_outdated(store)
        store.start_run(study.manifest)
        reused_count = sum(
            index.finished.get(scenario.name) or index.count_reusable(scenario) for scenario in scenarios
        )
        pending_names = {
            scenario.name for scenario in scenarios if scenario.name not in index.finished or not scenario.reuses_tables
        }
        if progress is not None:
            progress(sum(scenario.replications for scenario in scenarios if scenario.name not in pending_names))
        study_scheduler = Scheduler(index, workers, progress)
        if pending_names:
            study_scheduler.run(select_scenarios(plan_batches(list_distinct_scenarios(study)), pending_names))
    damaged = tuple(str(path.relative_to(store.directory)) for path in store.damaged)
    return StudyResults(out, study, Activity(study_scheduler.simulated_count, reused_count, damaged))


def check_study(study: Study | PathArgument) -> Study:
    """Return the study, read from its file if `study` is a path."""
    if isinstance(study, str | os.PathLike):
        return Study.read(study)
    return check_instance("study", study, Study, 'Study("tails", ...), or the path of a study file')


def require_unchanged_code(scenarios: Sequence[Scenario]) -> None:
    """Raise `CodeMismatchError` if a user's class has changed since its scenario was created."""
    representatives = {scenario.snapshot: scenario for scenario in scenarios if scenario.snapshot is not None}
    if representatives:
        jax.clear_caches()  # JAX would reuse a program even if a global that the user's class reads has changed
    for scenario in representatives.values():
        scenario.require_unchanged()


def warn_if_outdated(store: Store) -> None:
    """Log that the store's results are not reused, if other source code wrote them."""
    if (archive_path := store.find_archive_path(get_code_version())) is not None:
        _logger.warning(
            f"{store.directory} was last run with other source code than markovbounds-jax {get_code_version()}, and "
            f"that work is not reused. It is kept: after this run, load_study and report open it as {archive_path}"
        )


def list_distinct_scenarios(study: Study) -> list[Scenario]:
    """Return the scenarios in the order of the grid, without repetitions."""
    return list({scenario.name: scenario for scenario in study.scenarios}.values())


def select_shard(study: Study, shard: tuple[int, int] | None) -> list[Scenario]:
    """Return the distinct scenarios of one shard. They are assigned by size, so that shards take equally long."""
    scenarios = list_distinct_scenarios(study)
    if shard is None:
        return scenarios
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise_invalid_argument("shard", shard, "a pair (i, N)")
    count = check_integer("the number of shards", shard[1], minimum=1)
    index = check_integer("the number of the shard", shard[0], maximum=count) % count
    return sorted(scenarios, key=lambda scenario: -scenario.n * scenario.replications)[index::count]


def _create_workers(scheduler: object, threads: int | None) -> AbstractContextManager[Workers]:
    if scheduler is None:
        # A spare CPU thread would take time from the calling one, which builds the tables.
        return LocalWorkers(count_cores() if threads is None and is_cpu() else threads)
    if threads is not None:
        raise_invalid_argument("threads", threads, "left out with a scheduler, whose workers have their own")
    # Dask is optional, and a `lazy` import would need it wherever lazy imports are disabled.
    return importlib.import_module("markovbounds_jax.engine.cluster").DaskWorkers(scheduler)
