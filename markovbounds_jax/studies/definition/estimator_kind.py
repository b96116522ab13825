"""The kind of study that measures an estimator's performance."""

from collections.abc import Mapping
from typing import Any

from markovbounds_jax.engine.experiment import Pilot
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.engine.workers import Workers
from markovbounds_jax.estimators.experiment import EstimatorExperiment, get_default_replications, run_estimator_study
from markovbounds_jax.estimators.job import EstimatorJob
from markovbounds_jax.studies.definition.scenario import Scenario, Tables


class EstimatorScenario(Scenario):
    """The bias, spread and coverage of an estimator, as from `run_estimator_study`."""

    direct_call = run_estimator_study

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if settings.get("replications") is None:
            settings = {**settings, "replications": get_default_replications(settings.get("target_standard_error"))}
        super().__init__(settings)

    def build_outline(self) -> EstimatorJob:
        arguments = self.select_arguments(EstimatorExperiment.from_arguments)
        self._experiment = EstimatorExperiment.from_arguments(**arguments)
        return self._experiment.job

    @property
    def experiment(self) -> EstimatorExperiment:
        return self._experiment

    def describe_simulation(self) -> object:
        """The targets are included: a state saved under another target may lie past this one's stopping point."""
        job = self.outline
        return job.chain, job.n, job.estimator.describe(), self.experiment.truth, self.experiment.targets

    def build_tables(self, pilot: Pilot, totals: Totals, workers: Workers | None) -> Tables:
        result = self.experiment.build_result(pilot, totals)
        summary = {
            "precision": result.precision,
            "used_replications": result.replications,
            "target_reached": result.target_reached,
            "failed": result.failed,
            "notes": " ".join(result.notes),
        }
        return {"summary": {name: [value] for name, value in summary.items()}, "performance": dict(result.columns)}
