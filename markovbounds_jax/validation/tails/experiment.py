"""Simulate a functional of a chain, and compare its tails with the bounds."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from markovbounds_jax.arguments import (
    Floats,
    Seed,
    check_float,
    check_floats,
    check_integer,
    check_seed,
    raise_invalid_argument,
)
from markovbounds_jax.bounds.base import NotApplicable
from markovbounds_jax.chains.base import Chain
from markovbounds_jax.engine.experiment import Experiment, LayoutSelector, Pilot, run_experiment
from markovbounds_jax.engine.runs import MAX_REPLICATION_COUNT, Progress
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.engine.workers import Workers
from markovbounds_jax.functionals.base import Functional, prepare_model
from markovbounds_jax.validation.bound_selection import (
    DEFAULT,
    BoundRequest,
    BoundsArgument,
    build_families,
    check_bound_requests,
    select_bounds,
)
from markovbounds_jax.validation.probed_bounds import probe_declared_constants
from markovbounds_jax.validation.sampling.band import MEAN_ALPHA_FRACTION, Band, check_sides
from markovbounds_jax.validation.sampling.histogram import Histogram, HistogramSummary
from markovbounds_jax.validation.sampling.mean import MeanInterval, check_declared_mean, compute_mean_interval
from markovbounds_jax.validation.sampling.pilot import PilotResult, run_pilot
from markovbounds_jax.validation.tails.result import Validation
lazy from markovbounds_jax.validation.rare.extension import extend_tail

_MAX_THRESHOLD_COUNT = 10**5
MIN_TAIL_PROBABILITY = 1e-50  # the noise laws are tabulated down to 1e-57 a draw


@dataclass(frozen=True)
class TailExperiment(Experiment[Validation]):
    """A checked request for a tail study."""

    job: ValuesJob
    seed: int
    thresholds: Floats | None
    bounds: tuple[BoundRequest, ...]
    sides: tuple[str, ...]
    confidence: float
    mean: float | None
    down_to: float | None = None
    effort: float = 1.0
    probe: bool = True

    @classmethod
    def from_arguments(
        cls,
        chain: Chain,
        functional: Functional,
        n: int,
        *,
        seed: Seed = 0,
        thresholds: ArrayLike | None = None,
        bounds: BoundsArgument | None = None,
        side: str | Sequence[str] = ("upper", "lower"),
        confidence: float = 0.95,
        mean: float | None = None,
        down_to: float | None = None,
        effort: float = 1.0,
        probe: bool = True,
    ) -> TailExperiment:
        """The arguments are those of `validate`."""
        if thresholds is not None:
            thresholds = check_floats("thresholds", thresholds, greater_than=0)
            if thresholds.ndim > 1 or not 0 < thresholds.size <= _MAX_THRESHOLD_COUNT:
                raise_invalid_argument(
                    "the shape of thresholds",
                    thresholds.shape,
                    f"that of a list of 1 to {_MAX_THRESHOLD_COUNT:,} numbers",
                )
        return cls(
            ValuesJob(*prepare_model(chain, functional, n)),
            check_seed(seed),
            None if thresholds is None else thresholds.reshape(-1),
            check_bound_requests([DEFAULT] if bounds is None else bounds),
            check_sides(side),
            check_float("confidence", confidence, greater_than=0, less_than=1),
            None if mean is None else check_float("mean", mean),
            None if down_to is None else check_float("down_to", down_to, minimum=MIN_TAIL_PROBABILITY, maximum=0.1),
            check_float("effort", effort, minimum=0.1, maximum=1000),
            probe,
        )

    def check_model(self) -> None:
        if self.probe:
            probe_declared_constants(self.job.chain, self.job.functional, self.job.n, self.seed)

    def run_pilot(self, precision: str, get_layout: LayoutSelector) -> Pilot:
        return vars(run_pilot(self.job, self.seed, precision, get_layout("float32")))

    def make_summary(self, pilot: Pilot) -> HistogramSummary:
        return PilotResult(**pilot).summary

    def build_result(self, pilot: Pilot, totals: Totals) -> Validation:
        job = self.job
        pilot_result = PilotResult(**pilot)
        histogram = Histogram.from_totals(pilot_result.centre, pilot_result.scale, totals)
        mean = job.functional.exact_mean(job.chain, job.n)
        if mean is not None and not math.isfinite(mean):
            raise NotApplicable(
                f"E f overflows at n = {job.n:,}, because the moments of the chain grow geometrically, so there are no "
                "deviations from it: reduce n, or use a stationary model"
            )
        interval = MeanInterval(0.0, "known")
        if self.mean is not None:
            check_declared_mean(job, pilot_result, histogram, self.mean, self.seed)
            mean = self.mean
        elif mean is None:
            mean = histogram.mean
            interval = compute_mean_interval(
                job, pilot_result, histogram, MEAN_ALPHA_FRACTION * (1 - self.confidence), self.seed
            )
        thresholds = pilot_result.thresholds if self.thresholds is None else self.thresholds
        bounds = select_bounds(self.bounds, job.chain, job.functional, job.n)
        band = Band(pilot_result, histogram, mean, float(interval.half_width), thresholds, self.confidence)
        return Validation(
            band, bounds, bounds.not_applicable, self.sides, job.n, self.seed, job, mean_basis=interval.basis
        )

    def extend_tail(
        self,
        result: Validation,
        workers: Workers | None = None,
        *,
        threads: int | None = None,
        method: str = "auto",
        only_thresholds: bool = False,
    ) -> Validation:
        """Return `result` with its tails continued to `down_to`, or unchanged if that is None.

        The islands run on `workers`, or on `threads` local ones. Neither changes the result.
        """
        if self.down_to is None:
            return result
        curve = extend_tail(
            self.job,
            result.band,
            result.sides,
            self.down_to,
            seed=self.seed,
            effort=self.effort,
            workers=workers,
            threads=threads,
            method=method,
            only_thresholds=only_thresholds,
            selects_thresholds=self.thresholds is None,
        )
        return dataclasses.replace(result, band=curve.band, curve=curve)


def validate(
    chain: Chain,
    functional: Functional,
    n: int,
    replications: int = 100_000,
    *,
    seed: Seed = 0,
    thresholds: ArrayLike | None = None,
    bounds: BoundsArgument | None = None,
    side: str | Sequence[str] = ("upper", "lower"),
    confidence: float = 0.95,
    mean: float | None = None,
    down_to: float | None = None,
    effort: float = 1.0,
    probe: bool = True,
    precision: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Validation:
    """Estimate the tails of S = f(X) - E f(X) in one pass, and check each bound against them.

    Args:
        chain: The chain X.
        functional: The function f of its path.
        n: The length of a path.
        replications: How many paths. Memory does not grow with it.
        seed: An integer from 0, or a `jax.random.key`.
        thresholds: Positive deviations x from the mean, in the units of f. A pilot run chooses fifty by default.
        bounds: What to check: a list of names, of `BoundFamily` objects and of {"name": bound} mappings, or one such
            mapping. The name "default" stands for all of `bounds_for`, and "certified" for `compute_certified_bound`.
            A bound is a `Bound`, or a function from x to a bound on log P(S >= x).
        side: "upper", "lower", "both" for |S|, or several. `result.on(side)` shows others without a new run.
        confidence: The probability that the whole band covers the true tails.
        mean: E f, if you know it. That narrows the band.
        down_to: Continue the tails to this probability, such as 1e-30, by the methods of `rare_tails`.
        effort: A factor on the work that `down_to` takes.
        probe: Whether to test the constants that you declared on sampled pairs of states.
        precision: "auto" simulates in float32 where the pilot shows that it is accurate enough; or "float64".
        threads: How many blocks run at once; it changes no result.
        progress: Called with the number of paths that each finished block adds.

    Returns:
        The confidence band of each tail, and each bound's verdict and tightness.

    Raises:
        ConstantError: A declared constant is too small.
        NotApplicable: E f cannot be estimated from the run, so `mean` is required.
        NonFiniteError: A path overflowed or turned NaN.

    Example:
        >>> import markovbounds_jax as mb
        >>> mb.validate(mb.PeriodicAR([0.8, 0.5]), mb.SumAbs(), n=50).violated
        False
    """
    replications = check_integer("replications", replications, minimum=2, maximum=MAX_REPLICATION_COUNT)
    experiment = TailExperiment.from_arguments(
        chain,
        functional,
        n,
        seed=seed,
        thresholds=thresholds,
        bounds=bounds,
        side=side,
        confidence=confidence,
        mean=mean,
        down_to=down_to,
        effort=effort,
        probe=probe,
    )
    job = experiment.job
    experiment = dataclasses.replace(
        experiment, bounds=build_families(experiment.bounds, job.chain, job.functional, job.n)
    )
    result = run_experiment(experiment, replications, precision=precision, threads=threads, progress=progress)
    return experiment.extend_tail(result, threads=threads)
