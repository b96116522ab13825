"""From a chain, a loss and a class of predictors to every risk bound: the paper's section 4, and the fast rate."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd

from markovbounds_jax.arguments import (
    InputError,
    check_choice,
    check_float,
    check_instance,
    check_integer,
    require_memory,
)
from markovbounds_jax.bounds.base import NotApplicable
from markovbounds_jax.bounds.risk import paper
from markovbounds_jax.bounds.risk.excess import excess_risk, period_selection
from markovbounds_jax.bounds.risk.problem import RiskProblem
from markovbounds_jax.bounds.risk.result import RiskBound, sample_size
from markovbounds_jax.chains import exact
from markovbounds_jax.chains.base import MAX_PATH_LENGTH, Chain, prepare_chain
from markovbounds_jax.chains.linear import PeriodicAR
from markovbounds_jax.chains.parameters import tile_periodic
from markovbounds_jax.functionals.constants import build_bounds
from markovbounds_jax.functionals.empirical_risk import EmpiricalRisk
from markovbounds_jax.learning.predictors import Predictor
from markovbounds_jax.learning.theory import build_risk_problem
from markovbounds_jax.losses import Loss
from markovbounds_jax.validation.excess_risk.checks import check_loss_and_predictor, check_periods, probe_chain
from markovbounds_jax.validation.excess_risk.extrapolation import (
    extrapolate_problem,
    find_max_valid_length,
    has_schedule,
    replace_cycle,
)
from markovbounds_jax.validation.excess_risk.fast_rate import FAST_RATE, build_fast_rate
from markovbounds_jax.validation.tails.experiment import validate
from markovbounds_jax.validation.tails.result import Validation

_MARGINAL_TOLERANCE = 1e-9  # in standard deviations, between the laws of x[0] and x[T]


@dataclass(frozen=True, repr=False)
class RiskBounds:
    """The risk bounds of one problem. Index it by name, or read `table`.

    Attributes:
        bounds: The bounds that apply at this n, by name.
        not_applicable: The reason why each other bound does not apply.
        n, period, max_period, eta, baseline, chain, loss, predictor, probe: The arguments of `risk_bounds`.
    """

    bounds: dict[str, RiskBound]
    not_applicable: dict[str, str]
    n: int
    period: int
    max_period: int
    eta: float
    baseline: float | None
    chain: Chain
    loss: Loss
    predictor: Predictor
    probe: bool = True

    def __getitem__(self, name: str) -> RiskBound:
        if check_choice("the name of a bound", name, _BOUND_NAMES) in self.not_applicable:
            raise NotApplicable(f"{name!r} does not apply: {self.not_applicable[name]}")
        return self.bounds[name]

    @property
    def table(self) -> pd.DataFrame:
        """One row per bound that applies: value, trivial (the bound that holds without data), vacuous."""
        rows = {name: (bound.value, bound.trivial, bound.vacuous) for name, bound in self.bounds.items()}
        return pd.DataFrame.from_dict(rows, "index", columns=["value", "trivial", "vacuous"]).rename_axis("bound")

    def sample_sizes(self, target: float) -> pd.Series:
        """Find, for each bound, the n at which it applies and falls to `target`.

        Constants that repeat are continued in their cycle. Others are replaced by their largest value, and a size is
        missing if the chain exceeds that value within it.

        Args:
            target: The required value of the bound.

        Returns:
            The sizes, indexed by the name of the bound; missing where there is none.

        Raises:
            InputError: `target` is not positive.
        """
        target = check_float("target", target, greater_than=0)
        sizes = dict.fromkeys(_FORMULAS)
        with contextlib.suppress(NotApplicable):
            problem, length = extrapolate_problem(self.chain, self.n, self.loss, self.predictor)
            for name, formula in _FORMULAS.items():
                with contextlib.suppress(InputError):
                    sizes[name] = sample_size(functools.partial(formula, self, problem, any_n=True), target)
            if length is not None:
                length = max(length, *(size or 0 for size in sizes.values()))
                max_length = find_max_valid_length(
                    problem, self.chain, self.loss, self.predictor, n=self.n, length=length, probe=self.probe
                )
                sizes = {name: size if size and size <= max_length else None for name, size in sizes.items()}
        sizes[FAST_RATE] = self._find_fast_rate_size(target)
        return pd.Series(sizes, dtype="Int64", name="n").rename_axis("bound")

    def _find_fast_rate_size(self, target: float) -> int | None:
        """Return None unless the hypotheses hold at every n, which only periodic arrays can show."""
        if not isinstance(self.chain, PeriodicAR) or has_schedule(self.chain):
            return None
        try:
            chain, _ = prepare_chain(self.chain, self.n)
            bound = build_fast_rate(chain, MAX_PATH_LENGTH, self.period, self.loss, self.predictor, self.eta)
            return sample_size(bound, target)
        except InputError:
            return None

    def __repr__(self) -> str:
        lines = [
            f"Risk bounds at n = {self.n:,}, period {self.period} (selection up to {self.max_period}), "
            f"eta = {self.eta:g}: {self.loss}, {self.predictor}"
        ]
        lines += [self.table.to_string(float_format="{:.4g}".format)] if self.bounds else []
        return "\n".join(lines + format_not_applicable(self.not_applicable))


def format_not_applicable(reasons: dict[str, str]) -> list[str]:
    """Return one line for each distinct reason, with the bounds that it rules out."""
    return [
        f"Not applicable ({', '.join(name for name in reasons if reasons[name] == reason)}): {reason}"
        for reason in dict.fromkeys(reasons.values())
    ]


def _compute_period_gap(request: RiskBounds, problem: RiskProblem, n: int, any_n: bool = False) -> RiskBound:
    """Return the bound of Proposition 4.1, where its hypothesis on the laws can be verified."""
    chain = request.chain
    T = request.period
    if chain.shape or not (isinstance(chain, PeriodicAR) and exact.is_gaussian(chain)):
        raise NotApplicable(f"that x[{T}] has the law of x[0] can be verified only for a scalar Gaussian PeriodicAR")
    if has_schedule(chain):
        raise NotApplicable(f"a function of t cannot be verified to have period {T}: pass one value per phase")
    for values in (chain.coefficients, chain.intercepts, chain.noise_scale):
        unrolled = tile_periodic(values, len(values) + T)
        if not np.array_equal(unrolled[T:], unrolled[:-T]):
            raise NotApplicable(f"the chain does not have period {T}")
    means, sds = exact.compute_marginals(chain, T + 1)
    if abs(means[T] - means[0]) + abs(sds[T] - sds[0]) > _MARGINAL_TOLERANCE * sds.max():
        raise NotApplicable(f"x[{T}] does not have the law of x[0]: start the chain in its periodic regime")
    cycle = replace_cycle(problem, build_risk_problem(chain, 2 * T, request.loss, request.predictor).phases[:, T:])
    return paper.period_gap(cycle, n, period=T, any_phase=any_n)


# Each takes the request, the constants and n. `any_n` selects a form that decreases with n.
_FORMULAS: dict[str, Callable[..., RiskBound]] = {
    "proposition_4_1": _compute_period_gap,
    "corollary_4_1": lambda request, problem, n, any_n=False: paper.risk_deviation(problem, n, eta=request.eta),
    "theorem_4_1": lambda request, problem, n, any_n=False: paper.paper_excess_risk(
        problem, n, period=request.period, eta=request.eta
    ),
    "sharper": lambda request, problem, n, any_n=False: excess_risk(problem, n, period=request.period, eta=request.eta),
    "theorem_4_3": lambda request, problem, n, any_n=False: paper.paper_selection(
        problem, n, max_period=request.max_period, eta=request.eta
    ).against(request.period - 1),
    "sharper_selection": lambda request, problem, n, any_n=False: period_selection(
        problem, n, max_period=request.max_period, eta=request.eta
    ).against(request.period - 1),
}
_BOUND_NAMES = (*_FORMULAS, FAST_RATE)


def risk_bounds(
    chain: Chain,
    n: int,
    *,
    period: int,
    max_period: int | None = None,
    loss: Loss | None = None,
    predictor: Predictor | None = None,
    eta: float = 0.05,
    baseline: float | None = None,
    probe: bool = True,
) -> RiskBounds:
    """Compute every risk bound that applies to a chain, and the reason for each that does not.

    "proposition_4_1" bounds |R_n - R_{T+1}| and "corollary_4_1" bounds |r_n - R_n|, for one fixed predictor. The others
    bound R_n minus its infimum over the class with this period: "theorem_4_1" and "sharper" for the fit with this
    period, "theorem_4_3" and "sharper_selection" for the fit whose period their own penalty selects.
    "fast_rate" is of order 1 / n. It covers the fit with this period, by least squares or under absolute loss, of a
    scalar `PeriodicAR` whose slopes are in the class. It uses the true slopes: fitted ones void it.

    Args:
        chain: The chain.
        n: The length of a path.
        period: The period T of the predictors.
        max_period: The longest period that a selection may choose; 20 by default, as far as n allows.
        loss: Absolute by default. Except for "fast_rate", squared loss needs a bounded start and noise.
        predictor: ``Linear(intercept=False, rho=0.99)`` by default. "fast_rate" also covers ``rho=None``.
        eta: The probability with which a bound may fail.
        baseline: The excess risk of a predictor that needs no data, if known. Bounds above it count as vacuous.
        probe: Whether to test a declared rho, and a declared Lipschitz constant of the loss, on sampled pairs.

    Returns:
        The bounds by name, and the reason for each that does not apply.

    Raises:
        InputError: An argument is invalid.
        ConstantError: A declared constant is too small.

    Example:
        >>> import markovbounds_jax as mb
        >>> bounds = mb.risk_bounds(mb.PeriodicAR([-0.7, 0.8, 0.5, 0.9]), n=400, period=4)
        >>> bool(bounds["sharper"].value < bounds["theorem_4_1"].value)
        True
        >>> round(bounds["fast_rate"].value, 3)
        0.078
    """
    prepared_chain, n = prepare_chain(chain, check_integer("n", n, minimum=2))
    baseline = None if baseline is None else check_float("baseline", baseline, minimum=0)
    period, max_period = check_periods(n, period, max_period)
    eta = check_float("eta", eta, greater_than=0, less_than=1)
    loss, predictor = check_loss_and_predictor(loss, predictor)
    result = RiskBounds({}, {}, n, period, max_period, eta, baseline, chain, loss, predictor, probe)
    require_memory(n * (160 + 32 * prepared_chain.size), f"the constants of each step at n = {n:,}")
    try:
        problem = dataclasses.replace(build_risk_problem(prepared_chain, n, loss, predictor), baseline=baseline)
    except NotApplicable as error:
        result.not_applicable.update(dict.fromkeys(_FORMULAS, str(error)))
    else:
        if probe:
            probe_chain(prepared_chain, n, 0, loss)
        for name, formula in _FORMULAS.items():
            try:
                result.bounds[name] = formula(result, problem, n)
            except NotApplicable as error:
                result.not_applicable[name] = str(error)
    try:
        bound = build_fast_rate(prepared_chain, n, period, loss, predictor, eta)(n)
        result.bounds[FAST_RATE] = bound if baseline is None else dataclasses.replace(bound, trivial=baseline)
    except NotApplicable as error:
        result.not_applicable[FAST_RATE] = str(error)
    return result


def validate_risk(chain: Chain, risk: EmpiricalRisk, n: int, replications: int = 100_000, **options: Any) -> Validation:
    """Simulate r_n - R_n for one fixed predictor, and compare its tails with "corollary_4_1" and "best".

    The corollary is Theorem 3.1 with the Lipschitz constant L (1 + rho) / (n - 1), where rho is the predictor's.

    Args:
        chain: The chain.
        risk: The predictor and the loss.
        n: The length of a path.
        replications: The number of paths.
        **options: The keyword arguments of `validate`. Any `bounds` are added to the two above.

    Returns:
        The result of `validate`.

    Raises:
        NotApplicable: The corollary does not cover this chain and loss.

    Example:
        >>> import markovbounds_jax as mb
        >>> mb.validate_risk(mb.PeriodicAR([0.5]), mb.EmpiricalRisk([0.5]), n=20, replications=2000).violated
        False
    """
    bounds = build_bounds(chain, check_instance("risk", risk, EmpiricalRisk, "EmpiricalRisk([0.8, 0.5])"), n)
    if "bernstein" not in bounds:
        raise NotApplicable(f"Corollary 4.1 does not apply: {bounds.not_applicable['bernstein']}")
    named_bounds = {"corollary_4_1": bounds["bernstein"], "best": bounds["best"]} | dict(
        options.pop("bounds", None) or {}
    )
    return validate(chain, risk, n, replications, bounds=named_bounds, **options)
