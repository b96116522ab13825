"""`period_study`: how often each rule chooses each period, over simulated paths."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import Seed, check_integer, check_seed, raise_invalid_argument, require_memory
from markovbounds_jax.chains.base import Chain, prepare_chain
from markovbounds_jax.engine.experiment import Experiment, LayoutSelector, Pilot, run_experiment
from markovbounds_jax.engine.runs import MAX_REPLICATION_COUNT, Progress, Run, Stream
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.learning.fitting.plan import FitPlan
from markovbounds_jax.learning.period_study.job import PeriodJob, PeriodSummary, PeriodTotals
from markovbounds_jax.learning.period_study.result import PeriodStudy
from markovbounds_jax.learning.predictors import Predictor
from markovbounds_jax.learning.rules.base import RulesLike, check_rules
from markovbounds_jax.losses import Loss

_MAX_SCORE_ERROR = 0.02  # the rounding error allowed in N log(risk), where a parameter costs log N
_MAX_FLOAT32_LENGTH = 2**14
_BYTES_PER_PERIOD = 2**17  # the histograms of the totals and of the blocks in flight


@dataclass(frozen=True)
class PeriodExperiment(Experiment[PeriodStudy]):
    """A checked request for a period study."""

    job: PeriodJob
    rules: tuple[str, ...]
    seed: int

    @classmethod
    def from_arguments(
        cls,
        chain: Chain,
        n: int,
        max_period: int | None = None,
        *,
        seed: Seed = 0,
        periods: ArrayLike | None = None,
        loss: Loss | None = None,
        predictor: Predictor | None = None,
        rules: RulesLike = ("bic", "slope"),
    ) -> PeriodExperiment:
        """Check the arguments of `period_study`, and prepare the rules."""
        chain, n = prepare_chain(chain, check_integer("n", n, minimum=2))
        checked_rules = check_rules(rules)
        names = tuple(rule.name for rule in checked_rules)
        if not names or len(set(names)) < len(names):
            raise_invalid_argument("rules", rules, "one or more different rules")
        folds = tuple(sorted({rule.folds for rule in checked_rules} - {0}))
        plan = FitPlan.from_arguments(
            n, chain.shape, max_period, periods, loss, predictor, tolerance=_MAX_SCORE_ERROR / n, shortcut=not folds
        )
        require_memory(_BYTES_PER_PERIOD * len(plan.periods), f"a study of {len(plan.periods):,} periods")
        criteria = tuple(rule.bind(plan, np.array([n - plan.predictor.lags]), chain) for rule in checked_rules)
        weighted_indices = tuple(index for index, rule in enumerate(checked_rules) if rule.uses_weights)
        return cls(PeriodJob(chain, plan, criteria, folds, weighted_indices), names, check_seed(seed))

    @property
    def supports_float32(self) -> bool:
        """Whether to try float32. Only the two direct solvers of one slope bound their rounding error in it."""
        plan = self.job.plan
        has_refits = bool(self.job.folds or self.job.weighted_indices)
        return plan.is_streaming and plan.slope_count == 1 and not has_refits and plan.n <= _MAX_FLOAT32_LENGTH

    def run_pilot(self, precision: str, get_layout: LayoutSelector) -> Pilot:
        """Take the risks of one replication as the origin of the totals."""
        dtype = "float32" if precision == "auto" and self.supports_float32 else "float64"
        outcome = Run(self.job, 1, self.seed, dtype, Stream.PILOT, get_layout(dtype)).collect(threads=1)
        if dtype == "float32" and (outcome.unsettled[0] or outcome.not_finite[0]):
            return self.run_pilot("float64", get_layout)
        return {"dtype": dtype, "risk": np.nan_to_num(outcome.risk[0], posinf=0).tolist()}

    def make_summary(self, pilot: Pilot) -> PeriodSummary:
        return PeriodSummary.from_pilot(np.array(pilot["risk"]))

    def needs_float64(self, pilot: Pilot, totals: Totals) -> bool:
        return pilot["dtype"] == "float32" and bool(totals["unsettled"] or totals["not_finite"])

    def build_result(self, pilot: Pilot, totals: Totals) -> PeriodStudy:
        summary = self.make_summary(pilot)
        return PeriodStudy(self.job.plan, self.rules, self.seed, pilot["dtype"], summary, PeriodTotals(**totals))


def period_study(
    chain: Chain,
    n: int,
    max_period: int | None = None,
    replications: int = 10_000,
    *,
    seed: Seed = 0,
    periods: ArrayLike | None = None,
    loss: Loss | None = None,
    predictor: Predictor | None = None,
    rules: RulesLike = ("bic", "slope"),
    precision: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> PeriodStudy:
    """Simulate paths, fit every period to each and count each rule's choices, without storing a path.

    Up to near-ties, it equals `select_period(fit_periods(simulate(chain, n, replications, seed=seed)), rule)`.

    Args:
        chain: The chain.
        n: The length of a path.
        max_period, periods, loss, predictor: As for `fit_periods`.
        replications: The number of paths. Memory does not grow with it.
        seed: A nonnegative integer, or a JAX key.
        rules: One or more rules, as for `select_period`. Its default, "robust_bic", is not a default here: it
            refits every path twice, in float64.
        precision: "auto" works in float32 where it can, checks every path's rounding error, and restarts in
            float64 if one is too large; or "float64".
        threads: The number of concurrent blocks; it changes no result.
        progress: Called with the number of paths that each finished block adds.

    Returns:
        The selection frequencies of each rule, and the mean risk of each period.

    Raises:
        InputError: An argument is invalid, or `rules` is empty or repeats a rule.
        NonFiniteError: A path or its risk overflowed or became NaN. The counts cover the paths simulated so far.

    Example:
        >>> import markovbounds_jax as mb
        >>> study = mb.period_study(mb.PeriodicAR([0.9, -0.9]), n=100, max_period=3, replications=100, rules="bic")
        >>> int(study.frequencies["bic"].idxmax())
        2
    """
    replications = check_integer("replications", replications, minimum=1, maximum=MAX_REPLICATION_COUNT)
    experiment = PeriodExperiment.from_arguments(
        chain, n, max_period, seed=seed, periods=periods, loss=loss, predictor=predictor, rules=rules
    )
    return run_experiment(experiment, replications, precision=precision, threads=threads, progress=progress)
