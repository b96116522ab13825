"""`run_estimator_study`: the bias, spread and coverage of an estimator, over simulated paths."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from markovbounds_jax.arguments import (
    Floats,
    InputError,
    Seed,
    check_choice,
    check_float,
    check_integer,
    check_seed,
    raise_invalid_argument,
)
from markovbounds_jax.chains.base import Chain, prepare_chain
from markovbounds_jax.engine.experiment import Experiment, LayoutSelector, Pilot, run_experiment
from markovbounds_jax.engine.runs import MAX_REPLICATION_COUNT, Progress
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.estimators.base import EstimatorFunction, FunctionEstimator, IntervalFunction, PreparedEstimator
from markovbounds_jax.estimators.job import EstimatorJob, EstimatorSummary, EstimatorTotals, Standardisation
from markovbounds_jax.estimators.performance import MEASURES, compute_performance
from markovbounds_jax.estimators.periodic import PeriodicEstimator
from markovbounds_jax.estimators.pilot import run_pilot
from markovbounds_jax.estimators.result import EstimatorStudy
from markovbounds_jax.estimators.truth import Truth, TruthContext, resolve_truth

type Target = float | Mapping[str, float]

_DEFAULT_REPLICATION_COUNT = 10_000
_DEFAULT_REPLICATION_CAP = 10**8
_FIRST_CHECK_COUNT = 1024
_CHECK_BIT_COUNT = 3  # the target is checked at the counts with this many significant bits, at most 25% apart
_MIN_VALID_COUNT = 100  # fewer estimates give too noisy a standard error to stop on


@dataclass(frozen=True)
class EstimatorExperiment(Experiment[EstimatorStudy]):
    """A checked request for an estimator study.

    Attributes:
        truth: The true value of each row, or NaN.
        targets: The largest acceptable standard error, by measure.
    """

    job: EstimatorJob
    truth: Floats
    targets: Mapping[str, float]
    seed: int

    @classmethod
    def from_arguments(
        cls,
        chain: Chain,
        estimator: EstimatorFunction | PeriodicEstimator,
        truth: Truth | None,
        n: int,
        interval: IntervalFunction | None,
        target_standard_error: Target | None,
        seed: Seed,
    ) -> Self:
        """Check the arguments of `run_estimator_study`, and trace the estimator."""
        prepared_chain, n = prepare_chain(chain, n)
        prepared = _prepare_estimator(estimator, interval, prepared_chain, n)
        true_values = resolve_truth(truth, TruthContext(chain, n), prepared.parameters)
        targets = _check_targets(target_standard_error)
        experiment = cls(EstimatorJob(prepared_chain, prepared, n), true_values, targets, check_seed(seed))
        for measure in targets:
            if not experiment._select_rows(measure).any():
                raise InputError(
                    f"target_standard_error names {measure!r}, which no parameter has: bias and rmse need truth, "
                    "width needs interval, and coverage needs both"
                )
        return experiment

    def _select_rows(self, measure: str) -> np.ndarray:
        """Return the mask of the rows for which `measure` is defined."""
        mask = np.ones(len(self.truth), bool)
        if measure in ("bias", "rmse", "coverage"):
            mask &= ~np.isnan(self.truth)
        if measure in ("coverage", "width"):
            mask &= np.isin(np.arange(len(mask)), self.job.estimator.interval_rows)
        return mask

    def run_pilot(self, precision: str, get_layout: LayoutSelector) -> Pilot:
        return run_pilot(self.job, self.truth, self.seed, precision, get_layout)

    def make_summary(self, pilot: Pilot) -> EstimatorSummary:
        rows = self.job.estimator.interval_rows
        estimate_units, width_units = (
            Standardisation(*np.reshape(pilot[name], (-1, 2)).T) for name in ("estimate_units", "width_units")
        )
        return EstimatorSummary(estimate_units, width_units, self.truth[rows], tuple(rows.tolist()))

    def needs_float64(self, pilot: Pilot, totals: Totals) -> bool:
        return pilot["dtype"] == "float32" and bool(totals["irregular"] or totals["not_finite"])

    def find_next_check(self, replication_count: int) -> int:
        if not self.targets:
            return super().find_next_check(replication_count)
        spacing = 1 << max(0, replication_count.bit_length() - _CHECK_BIT_COUNT)
        return max(_FIRST_CHECK_COUNT, (replication_count // spacing + 1) * spacing)

    def is_precise(self, pilot: Pilot, totals: Totals) -> bool:
        columns = compute_performance(self.make_summary(pilot), EstimatorTotals(**totals), self.truth)
        for measure, target in self.targets.items():
            rows = self._select_rows(measure)
            failed_counts = columns["failed_intervals" if measure in ("coverage", "width") else "failed"]
            counts = totals["replications"] - failed_counts[rows]
            errors = columns[f"{measure}_se"][rows]
            # Equal values may hide a rare event, so they count as if one of them differed by 1.
            if (counts < _MIN_VALID_COUNT).any() or not (np.where(errors == 0, 1 / counts, errors) <= target).all():
                return False
        return True

    def build_result(self, pilot: Pilot, totals: Totals) -> EstimatorStudy:
        labels = [label for parameter in self.job.estimator.parameters for label in parameter.labels]
        columns = {
            "parameter": np.array(labels),
            "truth": self.truth,
            **compute_performance(self.make_summary(pilot), EstimatorTotals(**totals), self.truth),
        }
        replications = int(totals["replications"])
        return EstimatorStudy(
            columns, self.job.n, replications, self.seed, pilot["dtype"], self.is_precise(pilot, totals)
        )


def _prepare_estimator(
    estimator: EstimatorFunction | PeriodicEstimator, interval: IntervalFunction | None, chain: Chain, n: int
) -> PreparedEstimator:
    if isinstance(estimator, PeriodicEstimator):
        if interval is not None:
            raise_invalid_argument("interval", interval, "left out for a PeriodicEstimator, which takes confidence=")
        return estimator.prepare(n, chain.shape)
    if not callable(estimator) or isinstance(estimator, type):
        raise_invalid_argument("estimator", estimator, "a function of one path, or PeriodicEstimator(...)")
    path_spec = jax.ShapeDtypeStruct((n, *chain.shape), np.int64 if chain.has_integer_states else np.float64)
    return FunctionEstimator.from_functions(estimator, interval, path_spec)


def _check_targets(target: Target | None) -> dict[str, float]:
    if target is None:
        return {}
    if not isinstance(target, Mapping):
        return {"mean": check_float("target_standard_error", target, greater_than=0)}
    if not target:
        raise_invalid_argument("target_standard_error", target, 'a number, or a dict such as {"coverage": 0.001}')
    return {
        check_choice("each key of target_standard_error", measure, MEASURES): check_float(
            f"target_standard_error.{measure}", target[measure], greater_than=0
        )
        for measure in sorted(target, key=str)
    }


def get_default_replications(target: Target | None) -> int:
    """Return the number of replications or, with a target, their cap."""
    return _DEFAULT_REPLICATION_COUNT if target is None else _DEFAULT_REPLICATION_CAP


def run_estimator_study(
    chain: Chain,
    estimator: EstimatorFunction | PeriodicEstimator,
    truth: Truth | None = None,
    *,
    n: int,
    replications: int | None = None,
    interval: IntervalFunction | None = None,
    target_standard_error: Target | None = None,
    seed: Seed = 0,
    precision: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> EstimatorStudy:
    """Apply an estimator to simulated paths, and measure its performance without storing a path or an estimate.

    Replication r uses row r of `simulate(chain, n, replications, seed=seed)`.

    Args:
        chain: The chain.
        estimator: A JAX function of one path that returns a dict of arrays, or a `PeriodicEstimator`. An estimate
            that is NaN or infinite counts as failed.
        truth: The true values by name: numbers, arrays, or settings such as "chain.coefficients". It may be a function
            that returns them from a context with `chain` and `n`. An omitted parameter has no bias, rmse or coverage.
        n: The length of a path.
        replications: The number of paths; 10,000 by default. With `target_standard_error` it is the cap, 10**8 by
            default. Memory does not grow with it.
        interval: A JAX function of one path that returns (lower, upper) by name, for some or all of the parameters.
        target_standard_error: Stop once the standard error of every mean, and so of every bias, is at most this.
            A dict such as {"coverage": 0.001} sets targets by measure.
        seed: A nonnegative integer, or a JAX key.
        precision: "auto" works in float32 if a pilot shows that its rounding is negligible, and restarts in float64
            if an estimate then fails or is extreme; or "float64".
        threads: The number of concurrent blocks; it changes no result.
        progress: Called with the number of paths that each finished block adds.

    Returns:
        The table `performance`, with a Monte Carlo standard error for each measure and the counts of failures.

    Raises:
        InputError: An argument is invalid, or a function cannot be traced or returns something else than described.
        NonFiniteError: A path overflowed or became NaN.

    Example:
        >>> import markovbounds_jax as mb
        >>> study = mb.run_estimator_study(mb.PeriodicAR(0.0), lambda x: {"mean": x[1:].mean()}, {"mean": 0}, n=5)
        >>> study.performance["sd"].round(1).tolist()
        [0.5]
    """
    replications = get_default_replications(target_standard_error) if replications is None else replications
    replications = check_integer("replications", replications, minimum=2, maximum=MAX_REPLICATION_COUNT)
    experiment = EstimatorExperiment.from_arguments(chain, estimator, truth, n, interval, target_standard_error, seed)
    return run_experiment(experiment, replications, precision=precision, threads=threads, progress=progress)
