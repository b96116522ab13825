"""The life cycle that direct calls and studies share: check, pilot, simulate, build the result."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from markovbounds_jax.arguments import NonFiniteError, check_choice
from markovbounds_jax.engine.blocks import Job, Layout, Summary
from markovbounds_jax.engine.layouts import select_layout
from markovbounds_jax.engine.runs import MAX_REPLICATION_COUNT, Progress, Run, accumulate_totals, check_progress
from markovbounds_jax.engine.totals import Totals

PRECISIONS = ("auto", "float64")

type Pilot = dict[str, Any]  # JSON values, which a study stores; "dtype" is the precision of the main run
type LayoutSelector = Callable[[str], Layout]  # from a dtype to the layout of the main run


class Experiment[Result](abc.ABC):
    """A checked request. Its totals may be accumulated on any machines, in any number of runs.

    Attributes:
        job: What to measure for each replication.
        seed: The seed of the pilot and of the main run.
    """

    job: Job
    seed: int

    def check_model(self) -> None:  # noqa: B027
        """Raise if a probe before the simulation contradicts a declared constant."""

    @abc.abstractmethod
    def run_pilot(self, precision: str, get_layout: LayoutSelector) -> Pilot:
        """Fix the precision and the summary's parameters, independently of the number of replications.

        A pilot that uses the layout from `get_layout` shares its compiled program with the main run.
        """

    @abc.abstractmethod
    def make_summary(self, pilot: Pilot) -> Summary:
        """Return the reduction of a block to a named tuple of arrays that add up."""

    def needs_float64(self, pilot: Pilot, totals: Totals) -> bool:
        """Return whether some replications' totals show that float32 is too inaccurate."""
        return False

    def find_next_check(self, replication_count: int) -> int:
        """Return the first count above `replication_count` at which the run may stop early."""
        return MAX_REPLICATION_COUNT

    def is_precise(self, pilot: Pilot, totals: Totals) -> bool:
        """Return whether the totals have reached a requested precision."""
        return False

    def is_complete(self, pilot: Pilot, totals: Totals, replication_count: int) -> bool:
        """Return whether the run stops early. It does so only at fixed counts, however the work was split."""
        is_check = replication_count > 0 and self.find_next_check(replication_count - 1) == replication_count
        return is_check and self.is_precise(pilot, totals)

    @abc.abstractmethod
    def build_result(self, pilot: Pilot, totals: Totals) -> Result:
        """Return the result from the totals of all replications."""

    def check_totals(self, pilot: Pilot, totals: Totals, replication_count: int) -> bool:
        """Return whether the latest totals can be kept; if not, the run restarts in float64.

        Raises:
            NonFiniteError: A path overflowed among the `replication_count` simulated so far.
        """
        if self.needs_float64(pilot, totals):
            return False
        if totals["not_finite"]:
            raise NonFiniteError(int(totals["not_finite"]), replication_count)
        return True


class ProgressCounter:
    """Reports each replication to a `Progress` callback once, even if it is simulated again in float64."""

    def __init__(self, progress: Progress | None) -> None:
        check_progress(progress)
        self._progress = progress
        self._reported_counts: dict[str, int] = {}

    def update(self, replication_count: int, name: str = "") -> None:
        """Record that the experiment called `name` has completed `replication_count` replications."""
        increment = replication_count - self._reported_counts.get(name, 0)
        if increment > 0 and self._progress is not None:
            self._reported_counts[name] = replication_count
            self._progress(increment)


def run_experiment[Result](
    experiment: Experiment[Result],
    replications: int,
    *,
    precision: str = "auto",
    first: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Run an experiment on the local devices, from replication number `first`."""
    check_choice("precision", precision, PRECISIONS)
    counter = ProgressCounter(progress)
    experiment.check_model()
    while True:
        pilot = experiment.run_pilot(precision, functools.partial(select_layout, experiment.job, replications))
        layout = select_layout(experiment.job, replications, pilot["dtype"])
        run = Run(experiment.job, replications, experiment.seed, pilot["dtype"], layout=layout, first=first)
        if (totals := _accumulate_run(experiment, pilot, run, threads, counter)) is not None:
            return experiment.build_result(pilot, totals)
        precision = "float64"


def _accumulate_run[Result](
    experiment: Experiment[Result], pilot: Pilot, run: Run, threads: int | None, counter: ProgressCounter
) -> Totals | None:
    """Return the totals of `run`, up to the check at which it is complete; None if it must restart in float64."""
    summary = experiment.make_summary(pilot)
    totals = None
    completed_count = 0
    while completed_count < run.replications:
        count = min(experiment.find_next_check(completed_count), run.replications) - completed_count
        segment = dataclasses.replace(run, replications=count, first=run.first + completed_count)
        with contextlib.closing(segment.iterate_results(summary, threads=threads)) as results:
            for block, block_totals in results:
                completed_count += block.count
                if not experiment.check_totals(pilot, block_totals._asdict(), completed_count):
                    return None
                totals = accumulate_totals(totals, block_totals._asdict())
                counter.update(completed_count)
        assert totals is not None
        if experiment.is_complete(pilot, totals, completed_count):
            break
    return totals
