"""Batches: the scenarios of a study that are piloted and simulated together."""

import abc
import collections
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from markovbounds_jax.arguments import InputError
from markovbounds_jax.engine.blocks import Job, Layout, use_device
from markovbounds_jax.engine.experiment import Pilot
from markovbounds_jax.engine.layouts import select_study_layout
from markovbounds_jax.engine.runs import Run, Stream, accumulate_totals
from markovbounds_jax.engine.sweep_planning import plan_sweeps
from markovbounds_jax.engine.sweeps import Sweep
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.numerics.backend import DeviceThreadPool, describe_structure, get_devices
from markovbounds_jax.studies.definition.scenario import Scenario
from markovbounds_jax.studies.definition.verification import VerifiedJob
from markovbounds_jax.studies.execution.sweep_histograms import SweepHistograms, compile_histograms
from markovbounds_jax.studies.storage.exact_totals import ExactSummary, ExactTotals
from markovbounds_jax.validation.sampling.histogram import HistogramSummary
from markovbounds_jax.validation.sampling.pilot import PilotResult, count_pilot_paths


@dataclass(frozen=True)
class Batch(abc.ABC):
    """Scenarios with one seed and one number of replications. Layouts are selected on the device that runs them."""

    scenarios: Sequence[Scenario]

    @property
    @abc.abstractmethod
    def program_key(self) -> Hashable:
        """Equal for batches that share their compiled programs."""

    @abc.abstractmethod
    def select(self, indices: Sequence[int]) -> Self:
        """Return the batch of some scenarios, whose results stay the same to the last bit."""

    @abc.abstractmethod
    def get_block_size(self, dtype: str) -> int:
        """Return the replications in a block on the default device."""

    @abc.abstractmethod
    def run_pilots(self, precision: str) -> Sequence[Pilot | InputError]:
        """Return each scenario's pilot, or the error that only that scenario has."""

    @abc.abstractmethod
    def compute_totals(self, pilots: Sequence[Pilot], first: int, count: int, device: jax.Device) -> list[ExactTotals]:
        """Simulate `count` replications from number `first`. The pilots have one dtype."""

    def build_run(self, job: Job, count: int, dtype: str, layout: Layout, **options: int) -> Run:
        scenario = self.scenarios[0]
        job = job if scenario.snapshot is None else VerifiedJob(job, scenario.snapshot)
        return Run(job, count, scenario.seed, dtype, layout=layout, **options)


class SingleBatch(Batch):
    """One scenario of any kind."""

    @property
    def program_key(self) -> Hashable:
        return describe_structure(self.scenarios[0].outline.to_device_form())

    def select(self, indices: Sequence[int]) -> Self:
        return self

    def get_block_size(self, dtype: str) -> int:
        return select_study_layout(self.scenarios[0].experiment.job, dtype).size

    def run_pilots(self, precision: str) -> list[Pilot]:
        experiment = self.scenarios[0].experiment
        return [experiment.run_pilot(precision, functools.partial(select_study_layout, experiment.job))]

    def compute_totals(self, pilots: Sequence[Pilot], first: int, count: int, device: jax.Device) -> list[ExactTotals]:
        experiment = self.scenarios[0].experiment
        (pilot,) = pilots
        layout = select_study_layout(experiment.job, pilot["dtype"])
        run = self.build_run(experiment.job, count, pilot["dtype"], layout, first=first)
        totals = None
        for block in run.iterate_blocks(ExactSummary(experiment.make_summary(pilot))):
            totals = accumulate_totals(totals, block.evaluate(device))
        assert totals is not None
        return [ExactTotals.from_digits(count, totals)]


@dataclass(frozen=True)
class SweepBatch(Batch):
    """Tail scenarios that share their noise."""

    sweep: Sweep

    @property
    def program_key(self) -> Hashable:
        return self.sweep.program_key

    def select(self, indices: Sequence[int]) -> Self:
        return type(self)([self.scenarios[index] for index in indices], self.sweep.select(indices))

    def get_block_size(self, dtype: str) -> int:
        return self.sweep.select_layout(dtype).layout.size

    def run_pilots(self, precision: str) -> list[Pilot | InputError]:
        jobs: list[ValuesJob] = [scenario.outline for scenario in self.scenarios]
        path_count = count_pilot_paths(jobs[0])
        with DeviceThreadPool(1) as pool:  # the float32 program compiles for as long as the other two together
            future = pool.submit(self._simulate_pilot, path_count, "float32")
            compile_histograms(
                self.sweep.get_block_shape("float32" if precision == "auto" else precision), get_devices()[0]
            )
            all_float64 = self._simulate_pilot(path_count, "float64")
        pilots: list[Pilot | InputError] = []
        for job, values_float64, values_float32 in zip(jobs, all_float64, future.result(), strict=True):
            try:
                pilots.append(vars(PilotResult.from_values(job, values_float64, values_float32, precision)))
            except InputError as error:
                pilots.append(error)
        return pilots

    def _simulate_pilot(self, path_count: int, dtype: str) -> np.ndarray:
        """Return values of shape (scenarios, path_count). In float32 they come from the main run's program."""
        sweep_layout = self.sweep.select_layout(dtype)
        if dtype == "float64":
            sweep_layout = sweep_layout.to_pilot(path_count)
        job, positions = self.sweep.build_job(sweep_layout)
        layout = sweep_layout.layout
        batches = []
        with use_device(None) as device:
            for block in self.build_run(job, path_count, dtype, layout, stream=Stream.PILOT).iterate_blocks():
                values = np.asarray(block.measure(device)[0])
                batches += list(values[: -(-block.count // layout.width), positions, :path_count])
        return np.concatenate(batches, axis=1)[:, :path_count]

    def compute_totals(self, pilots: Sequence[Pilot], first: int, count: int, device: jax.Device) -> list[ExactTotals]:
        dtype = pilots[0]["dtype"]
        with use_device(device):
            sweep_layout = self.sweep.select_layout(dtype)
            job, positions = self.sweep.build_job(sweep_layout)
            centres, scales = np.full((2, job.output_count, 1, 1), np.nan)
            centres[positions, 0, 0] = [pilot["centre"] for pilot in pilots]
            scales[positions, 0, 0] = [pilot["scale"] for pilot in pilots]
            histograms = SweepHistograms(HistogramSummary(centres, scales), device)
            for block in self.build_run(job, count, dtype, sweep_layout.layout, first=first).iterate_blocks():
                histograms.add_block(block.measure(device)[0], block.count)
            return histograms.read_totals(count, positions)


def plan_batches(scenarios: Sequence[Scenario]) -> list[Batch]:
    """Partition a study's scenarios. Pass all of them, so that shards and resumed runs use the same programs."""
    batches: list[Batch] = []
    groups: dict[Hashable, list[Scenario]] = collections.defaultdict(list)
    for scenario in scenarios:
        if isinstance(scenario.outline, ValuesJob) and scenario.outline.is_running:
            groups[scenario.seed, scenario.replications, scenario.precision, scenario.snapshot].append(scenario)
        else:
            batches.append(SingleBatch([scenario]))
    for group in groups.values():
        for indices, sweep in plan_sweeps([scenario.outline for scenario in group]):
            members = [group[index] for index in indices]
            batches.append(SingleBatch(members) if sweep.is_single else SweepBatch(members, sweep))
    return batches


def select_scenarios(batches: Sequence[Batch], names: set[str]) -> list[Batch]:
    """Return the batches reduced to the scenarios with these `names`."""
    selected = []
    for batch in batches:
        if indices := [index for index, scenario in enumerate(batch.scenarios) if scenario.name in names]:
            selected.append(batch.select(indices))
    return selected
