"""The kinds of study. Each wraps the experiment of its direct call, so that both give the same result."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from markovbounds_jax.bounds.base import NotApplicable
from markovbounds_jax.bounds.risk.result import RiskBound
from markovbounds_jax.chains.linear import PeriodicAR
from markovbounds_jax.engine.experiment import Pilot
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.engine.workers import Workers
from markovbounds_jax.learning.period_study.experiment import PeriodExperiment, period_study
from markovbounds_jax.learning.period_study.job import PeriodJob
from markovbounds_jax.learning.rules.base import TheoremPenalty, check_rules
from markovbounds_jax.learning.theory import build_risk_problem
from markovbounds_jax.studies.definition.bound_identity import describe_code, sample_bounds
from markovbounds_jax.studies.definition.estimator_kind import EstimatorScenario
from markovbounds_jax.studies.definition.hashing import Digest
from markovbounds_jax.studies.definition.scenario import Scenario, Tables
from markovbounds_jax.validation.bound_selection import CERTIFIED, select_bounds
from markovbounds_jax.validation.excess_risk.experiment import (
    ExcessExperiment,
    check_settings,
    compute_guarantees,
    excess_risk_study,
)
from markovbounds_jax.validation.tails.experiment import TailExperiment, validate
from markovbounds_jax.validation.tails.result import TABLES, Validation
lazy from markovbounds_jax.validation.rare.curve import Curve
lazy from markovbounds_jax.validation.rare.tabulated_curve import TabulatedCurve


class TailScenario(Scenario):
    """The tails of a functional beside the bounds, as from `validate`."""

    direct_call = validate

    def build_outline(self) -> ValuesJob:
        self._experiment = TailExperiment.from_arguments(**self.select_arguments(TailExperiment.from_arguments))
        return self._experiment.job

    @property
    def experiment(self) -> TailExperiment:
        return self._experiment

    def describe_simulation(self) -> object:
        return self.outline

    def describe_request(self) -> object:
        return self._describe_band(), [
            entry if isinstance(entry, str) else (entry.name, entry.side, describe_code(entry))
            for entry in self.experiment.bounds
        ]

    def _describe_band(self) -> object:
        return {name: value for name, value in vars(self.experiment).items() if name not in ("job", "bounds")}

    def sample_request(self) -> object:
        """Sample users' bounds and, if the model has a user's class, the built-in bounds of its declared constants."""
        job = self.outline
        # The certified bound is slow to evaluate, and the traced model already identifies it.
        requests = [
            entry
            for entry in self.experiment.bounds
            if not isinstance(entry, str) or (self.snapshot is not None and entry != CERTIFIED)
        ]
        mean = None if self.snapshot is None else job.functional.exact_mean(job.chain, job.n)
        return sample_bounds(select_bounds(requests, job.chain, job.functional, job.n)), mean

    @property
    def has_user_bounds(self) -> bool:
        return not all(isinstance(entry, str) for entry in self.experiment.bounds)

    @property
    def has_slow_tables(self) -> bool:
        return CERTIFIED in self.experiment.bounds

    def build_tables(self, pilot: Pilot, totals: Totals, workers: Workers | None) -> Tables:
        result = self.experiment.build_result(pilot, totals)
        if workers is not None and self.has_rare_tails:
            result = self._extend_tail(result, workers)
        reasons = result.not_applicable
        return {
            "summary": _build_summary(result, pilot, "mean", "mean_error", "sd", "violated", "mean_basis"),
            **{name: result.columns(name) for name in TABLES},
            "not_applicable": {"bound": np.array([*reasons], str), "reason": np.array([*reasons.values()], str)},
        }

    def _extend_tail(self, result: Validation, workers: Workers) -> Validation:
        """Add the rare tails. They do not depend on the bounds, so those of an earlier run are used if they match."""
        prefix = f"{Digest(self.simulation, self.replications, self._describe_band(), result.mean, result.mean_error)} "
        self.rare_tails = next((text for text in self.stored_rare_tails if text.startswith(prefix)), None)
        if self.rare_tails is None:
            sampled_curve = self.experiment.extend_tail(result, workers).curve
            assert isinstance(sampled_curve, Curve)
            self.rare_tails = prefix + TabulatedCurve.from_curve(sampled_curve, result.sides).to_json()
        curve = TabulatedCurve.from_json(self.rare_tails.removeprefix(prefix))
        return dataclasses.replace(
            result, band=dataclasses.replace(result.band, thresholds=curve.thresholds), curve=curve
        )


class PeriodScenario(Scenario):
    """How often each rule selects each period, as from `period_study`."""

    direct_call = period_study
    min_replications = 1

    def build_outline(self) -> PeriodJob:
        self._experiment = PeriodExperiment.from_arguments(**self.select_arguments(PeriodExperiment.from_arguments))
        return self._experiment.job

    @property
    def experiment(self) -> PeriodExperiment:
        return self._experiment

    def describe_simulation(self) -> object:
        return _describe_fits(self.outline), _describe_rules(self.settings["rules"])

    def build_tables(self, pilot: Pilot, totals: Totals, workers: Workers | None) -> Tables:
        result = self.experiment.build_result(pilot, totals)
        frames = {name: getattr(result, name) for name in ("frequencies", "standard_errors", "risk")}
        by_rule = {"count": result.counts, "share": result.frequencies, "standard_error": result.standard_errors}
        return {
            "summary": _build_summary(result, pilot, "unconverged") | {"chain_period": [self._find_chain_period()]},
            "shares": {
                "rule": np.repeat(result.rules, len(result.periods)),
                "period": np.tile(result.periods, len(result.rules)),
                **{name: frame.to_numpy().T.ravel() for name, frame in by_rule.items()},
            },
            **{name: frame.reset_index() for name, frame in frames.items()},
        }

    def _find_chain_period(self) -> float:
        """Return the least period of a linear chain's coefficients and intercepts; NaN if it is not known."""
        chain = self.settings["chain"]
        arrays = (chain.coefficients, chain.intercepts) if type(chain) is PeriodicAR else ()
        if not (arrays and all(isinstance(array, np.ndarray) for array in arrays)):
            return math.nan
        return float(math.lcm(*(_find_least_period(np.asarray(array)) for array in arrays)))


class ExcessRiskScenario(Scenario):
    """The excess risk of fitted predictors beside its bounds, as from `excess_risk_study` for one n."""

    direct_call = excess_risk_study

    def build_outline(self) -> PeriodJob:
        arguments: dict[str, Any] = self.select_arguments(check_settings) | {"n": self.n}
        period, max_period, loss, predictor, eta, fresh = check_settings(**arguments)
        self._risk_settings = period, eta, fresh, self.settings["exact"], self.settings["probe"]
        # A user's rule is identified by the trace of its criterion, so the outline must hold it.
        rules = [rule for rule in check_rules(self.settings["rules"]) if not isinstance(rule, TheoremPenalty)] or "bic"
        chain = self.settings["chain"]
        return PeriodExperiment.from_arguments(
            chain, self.n, max_period, loss=loss, predictor=predictor, rules=rules
        ).job

    @functools.cached_property
    def experiment(self) -> ExcessExperiment:
        """It is built on first use, since that solves for the risk infima."""
        traced_models = {"chain": self.outline.chain, "loss": self.outline.plan.objective.loss}
        return ExcessExperiment.from_arguments(**self.select_arguments(ExcessExperiment.from_arguments) | traced_models)

    def describe_simulation(self) -> object:
        return _describe_fits(self.outline), _describe_rules(self.settings["rules"]), self._risk_settings

    def list_host_constants(self) -> list[object]:
        """Add the values of the risk bounds, which read the declared constants of a user's loss and noise."""
        plan = self.outline.plan
        period, eta, *_ = self._risk_settings
        try:
            problem = build_risk_problem(self.outline.chain, self.n, plan.objective.loss, plan.predictor)
        except NotApplicable as error:
            return [*super().list_host_constants(), str(error)]
        guarantees, reasons = compute_guarantees(problem, self.n, period, int(plan.periods[-1]), eta)
        values = [bound.value if isinstance(bound, RiskBound) else bound.excess for bound in guarantees.values()]
        with np.errstate(over="ignore"):  # in float32, so that machines agree
            return [*super().list_host_constants(), np.hstack([problem.L, *values]).astype(np.float32), reasons]

    def build_tables(self, pilot: Pilot, totals: Totals, workers: Workers | None) -> Tables:
        result = self.experiment.build_result(pilot, totals)
        names = ("excess", "quantiles", "checks", "infima", "not_applicable")
        frames = {name: getattr(result, name).drop(columns="n") for name in names}
        return {"summary": _build_summary(result, pilot, "exact", "unconverged", "violated"), **frames}


KINDS: dict[str, type[Scenario]] = {
    "tails": TailScenario,
    "periods": PeriodScenario,
    "excess_risk": ExcessRiskScenario,
    "estimator": EstimatorScenario,
}


def _build_summary(result: object, pilot: Pilot, *names: str) -> dict[str, list[object]]:
    return {"precision": [pilot["dtype"]]} | {name: [getattr(result, name)] for name in names}


def _find_least_period(values: np.ndarray) -> int:
    divisors = (period for period in range(1, len(values) + 1) if len(values) % period == 0)
    return next(period for period in divisors if np.array_equal(values[period:], values[:-period]))


def _describe_rules(rules: object) -> object:
    """Return the rules with their names, which for a user's rule need not be a field."""
    return [(rule.name, rule) for rule in check_rules(rules)]


def _describe_fits(job: PeriodJob) -> object:
    """Return what a job fits, and to what. The job itself holds a layout that depends on the device."""
    return job.chain, job.plan.n, job.plan.periods, job.plan.objective, job.plan.predictor
