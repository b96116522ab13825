"""`excess_risk_study`: the excess risk of fitted and of selected predictors, against its bounds, over a range of n."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from markovbounds_jax.arguments import (
    Floats,
    NonFiniteError,
    Seed,
    check_float,
    check_floats,
    check_integer,
    check_seed,
    raise_invalid_argument,
)
from markovbounds_jax.bounds.base import NotApplicable
from markovbounds_jax.bounds.risk.excess import excess_risk, period_selection
from markovbounds_jax.bounds.risk.paper import paper_excess_risk, paper_selection, theorem_constants
from markovbounds_jax.bounds.risk.problem import RiskProblem
from markovbounds_jax.bounds.risk.result import RiskBound, Selection
from markovbounds_jax.chains.base import Chain, prepare_chain
from markovbounds_jax.chains.draws import derive_stream_key
from markovbounds_jax.engine.experiment import Experiment, LayoutSelector, Pilot, run_experiment
from markovbounds_jax.engine.runs import MAX_REPLICATION_COUNT, Progress, Run, Stream
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.learning.fitting.plan import FitPlan
from markovbounds_jax.learning.period_study.experiment import PeriodExperiment
from markovbounds_jax.learning.predictors import Linear, Predictor
from markovbounds_jax.learning.rules.base import Rule, RulesLike, TheoremPenalty, check_rules
from markovbounds_jax.learning.rules.criteria import Criterion, PenalisedCriterion
from markovbounds_jax.learning.theory import build_risk_problem
from markovbounds_jax.losses import Loss
from markovbounds_jax.validation.excess_risk.checks import check_loss_and_predictor, check_periods, probe_chain
from markovbounds_jax.validation.excess_risk.closed_form import GaussianRisk
from markovbounds_jax.validation.excess_risk.estimates import GIVEN, NET_BOUND_FITS, ExcessPoint, ExcessSettings
from markovbounds_jax.validation.excess_risk.fast_rate import FAST_RATE, build_fast_rate
from markovbounds_jax.validation.excess_risk.holdout import GROUP_COUNT, HoldoutRisk
from markovbounds_jax.validation.excess_risk.job import ExcessJob, ExcessSummary, ExcessTotals
from markovbounds_jax.validation.excess_risk.result import ExcessStudy

_PILOT_REPLICATION_COUNT = 128
_MAX_HOLDOUT_PATH_COUNT = 2**20


@dataclass(frozen=True)
class _SharperPenalty(Rule):
    """The penalty for which the bound of `period_selection` holds."""

    selection: Selection
    name: ClassVar[str] = "sharper"

    def criterion(self, plan: FitPlan, pairs: np.ndarray, chain: Chain | None) -> Criterion:
        return PenalisedCriterion(self.selection.penalty[:, None])


@dataclass(frozen=True)
class ExcessExperiment(Experiment[ExcessStudy]):
    """A checked request for one n."""

    job: ExcessJob
    settings: ExcessSettings
    seed: int

    @classmethod
    def from_arguments(
        cls,
        chain: Chain,
        n: int,
        *,
        period: int,
        max_period: int | None = None,
        seed: Seed = 0,
        loss: Loss | None = None,
        predictor: Predictor | None = None,
        rules: RulesLike = ("robust_bic", "bic"),
        eta: float = 0.05,
        fresh: int = 256,
        exact: bool = True,
        probe: bool = True,
        first: int = 0,
    ) -> ExcessExperiment:
        """Check the arguments of `excess_risk_study`, and compute the bounds and the infima, which is slow.

        `first` is the first replication number of the run. It selects the holdout paths.
        """
        chain, n = prepare_chain(chain, check_integer("n", n, minimum=2))
        period, max_period, loss, predictor, eta, fresh = check_settings(
            n, period, max_period, loss, predictor, eta, fresh
        )
        seed = check_seed(seed)
        rules = check_rules(rules)
        guarantees: dict[str, RiskBound | Selection] = {}
        try:
            problem = build_risk_problem(chain, n, loss, predictor)
        except NotApplicable as error:
            not_applicable = dict.fromkeys(NET_BOUND_FITS, str(error))
        else:
            if probe:
                probe_chain(chain, n, seed, loss)
            guarantees, not_applicable = compute_guarantees(problem, n, period, max_period, eta)
            rules = _add_bound_penalties(rules, problem, n, guarantees)
        try:
            guarantees[FAST_RATE] = build_fast_rate(chain, n, period, loss, predictor, eta)(n)
        except NotApplicable as error:
            not_applicable[FAST_RATE] = str(error)
        selection = PeriodExperiment.from_arguments(chain, n, max_period, loss=loss, predictor=predictor, rules=rules)
        plan = selection.job.plan
        key = derive_stream_key(seed, Stream.HOLDOUT, first)
        closed_form = GaussianRisk.from_chain(chain, plan, predictor.intercept) if exact else None
        holdout_count = fresh + -fresh % GROUP_COUNT
        risk = closed_form or HoldoutRisk(chain, plan.objective, key, n, holdout_count, predictor.intercept)
        infima, gaps = risk.compute_infima(plan)
        infimum = np.array([infima[:, period - 1], *[infima.min(axis=1)] * len(rules)])
        bounds = {name: _convert_to_excess_bound(guarantee, infima[0]) for name, guarantee in guarantees.items()}
        job = ExcessJob(selection.job, risk, infimum, np.array(period, np.int32))
        settings = ExcessSettings(plan, period, eta, (GIVEN, *selection.rules), infima, gaps, bounds, not_applicable)
        return cls(job, settings, seed)

    def run_pilot(self, precision: str, get_layout: LayoutSelector) -> Pilot:
        """Fix the bins of the excess risk. The precision is always float64."""
        outcomes = Run(
            self.job, _PILOT_REPLICATION_COUNT, self.seed, "float64", Stream.PILOT, get_layout("float64")
        ).collect()
        if outcomes.not_finite.any():
            raise NonFiniteError(int(outcomes.not_finite.sum()), _PILOT_REPLICATION_COUNT)
        limits = [bound.value for bound in self.settings.bounds.values()]
        summary = ExcessSummary.from_pilot(outcomes.excess[..., 0], np.tile(limits, (len(self.settings.fits), 1)))
        return {"dtype": "float64", "bins": {name: values.tolist() for name, values in vars(summary).items()}}

    def make_summary(self, pilot: Pilot) -> ExcessSummary:
        return ExcessSummary(**{name: np.array(values, float) for name, values in pilot["bins"].items()})

    def build_result(self, pilot: Pilot, totals: Totals) -> ExcessStudy:
        """Return the study of this one n. `ExcessStudy.from_studies` joins several."""
        return ExcessStudy((ExcessPoint(self.settings, self.make_summary(pilot), ExcessTotals(**totals)),))


def check_settings(
    n: int, period: int, max_period: int | None, loss: Loss | None, predictor: Predictor | None, eta: float, fresh: int
) -> tuple[int, int, Loss, Linear, float, int]:
    """Return the arguments after `n`, checked and with their defaults. It computes no infima, so it is fast."""
    loss, predictor = check_loss_and_predictor(loss, predictor)
    if not isinstance(predictor, Linear) or predictor.lags > 1:
        raise_invalid_argument("predictor", predictor, "Linear with one lag")
    eta = check_float("eta", eta, greater_than=0, less_than=1)
    fresh = check_integer("fresh", fresh, minimum=GROUP_COUNT, maximum=_MAX_HOLDOUT_PATH_COUNT)
    return *check_periods(n, period, max_period), loss, predictor, eta, fresh


def compute_guarantees(
    problem: RiskProblem, n: int, period: int, max_period: int, eta: float
) -> tuple[dict[str, RiskBound | Selection], dict[str, str]]:
    """Return the bounds of `NET_BOUND_FITS` that apply, and the reason for each that does not."""
    formulas: tuple[Callable[..., RiskBound | Selection], ...] = (
        *(functools.partial(formula, period=period) for formula in (paper_excess_risk, excess_risk)),
        *(functools.partial(formula, max_period=max_period) for formula in (paper_selection, period_selection)),
    )
    guarantees = {}
    not_applicable = {}
    for name, formula in zip(NET_BOUND_FITS, formulas, strict=True):
        try:
            guarantees[name] = formula(problem, n, eta=eta)
        except NotApplicable as error:
            not_applicable[name] = str(error)
    return guarantees, not_applicable


def _add_bound_penalties(
    rules: list[Rule], problem: RiskProblem, n: int, guarantees: dict[str, RiskBound | Selection]
) -> list[Rule]:
    """Return `rules` with the penalty of each selection bound, since such a bound holds only for its own penalty."""
    if any(isinstance(rule, TheoremPenalty) and rule.problem is not None for rule in rules):
        raise_invalid_argument(
            "rules", rules, "without a TheoremPenalty of other constants than the chain's: use Penalty(c)"
        )
    with contextlib.suppress(NotApplicable):
        theorem_constants(problem, n)
        rules = [rule for rule in rules if rule.name != TheoremPenalty.name] + [TheoremPenalty(problem)]
    selection = guarantees.get("sharper_selection")
    return [*rules, _SharperPenalty(selection)] if isinstance(selection, Selection) else rules


def _convert_to_excess_bound(guarantee: RiskBound | Selection, infima: Floats) -> RiskBound:
    """Convert an oracle inequality to a bound on the excess over the minimum risk of any period."""
    if isinstance(guarantee, RiskBound):
        return guarantee
    approximation = infima - infima.min()
    best = np.argmin(approximation + guarantee.excess)
    return RiskBound.from_terms(guarantee.trivial, approximation=approximation[best], oracle=guarantee.excess[best])


def excess_risk_study(
    chain: Chain,
    n: int | Sequence[int],
    replications: int = 2_000,
    *,
    period: int,
    max_period: int | None = None,
    seed: Seed = 0,
    loss: Loss | None = None,
    predictor: Predictor | None = None,
    rules: RulesLike = ("robust_bic", "bic"),
    eta: float = 0.05,
    fresh: int = 256,
    exact: bool = True,
    probe: bool = True,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ExcessStudy:
    """Simulate R_n(fitted) - inf R_n, and compare it with Theorems 4.1 and 4.3, their sharper forms and "fast_rate".

    The fit with the given period is measured from the minimum R_n with that period, and each selected fit from the
    minimum R_n with any period up to `max_period`. The chain need not be periodic or linear.

    Args:
        chain: The chain.
        n: The length of a path, or several. The shortest uses the paths of `simulate`, and each other its own.
        replications: The number of paths for each n. Memory does not grow with it.
        period, max_period, loss, eta: As for `risk_bounds`.
        seed: A nonnegative integer, or a JAX key.
        predictor: `Linear` with one lag; by default without an intercept and with rho = 0.99. Where no bound covers
            the class or the loss, the excess risk is still measured.
        rules: One or more rules, as for `select_period`. The bounds' penalties are added as "theory" and "sharper".
        fresh: The number of holdout paths that estimate R_n if it has no closed form; rounded up to a multiple of 16.
        exact: Whether to use the closed form for a scalar linear Gaussian chain.
        probe: Whether to test a declared rho on sampled pairs of states.
        threads: The number of concurrent blocks; it changes no result.
        progress: Called with the number of paths that each finished block adds.

    Returns:
        The means and quantiles of each fit's excess risk at each n, and a verdict on each bound.

    Raises:
        InputError: An argument is invalid.
        ConstantError: A declared constant is too small.
        NonFiniteError: A path or a risk overflowed or became NaN.

    Example:
        >>> import markovbounds_jax as mb
        >>> study = mb.excess_risk_study(mb.PeriodicAR([0.5]), 60, 100, period=1, max_period=2, rules="bic")
        >>> study.excess["fit"].tolist(), study.violated
        (['given', 'bic', 'theory', 'sharper'], False)
    """
    replications = check_integer("replications", replications, minimum=2, maximum=MAX_REPLICATION_COUNT)
    if (n_values := check_floats("n", n)).ndim > 1 or not n_values.size:
        raise_invalid_argument("n", n, "an integer, or a list of integers")
    lengths = [check_integer("n", length, minimum=2) for length in np.unique(n_values)]
    # One set of candidates for all n, or the selected fits would be measured from different infima.
    period, max_period = check_periods(lengths[0], period, max_period)
    build_experiment = functools.partial(
        ExcessExperiment.from_arguments, chain, period=period, max_period=max_period, seed=seed, eta=eta
    )
    studies = []
    for index, length in enumerate(lengths):
        # Disjoint replication numbers make the errors at different n independent, as the error of a rate assumes.
        first = index * (replications + -replications % 2**32)
        experiment = build_experiment(
            length, loss=loss, predictor=predictor, rules=rules, fresh=fresh, exact=exact, probe=probe, first=first
        )
        studies.append(run_experiment(experiment, replications, first=first, threads=threads, progress=progress))
    return ExcessStudy.from_studies(studies)
