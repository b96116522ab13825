"""The constants of a prediction problem: the chain X_t = f*_t(X_{t-1}) + e_t, the loss and the predictors."""

import math
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import (
    Floats,
    check_float,
    check_floats,
    check_instance,
    check_integer,
    raise_invalid_argument,
    require_memory,
)
from markovbounds_jax.bounds.base import NotApplicable
from markovbounds_jax.bounds.catalogue import BoundSet, build_stepwise_bounds
from markovbounds_jax.bounds.contraction import count_burn_in_cycles, solve_nonnegative_recurrence
from markovbounds_jax.bounds.cycles import check_repeatable
from markovbounds_jax.bounds.envelopes import point_mass
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.bounds.risk.covering import PredictorClass
from markovbounds_jax.bounds.step_constants import StepConstants
from markovbounds_jax.bounds.weights import Decomposition

_MAX_STORED_LENGTH = 10**7  # the longest path whose constants are stored in full


def require_lipschitz_constant(L: float) -> float:
    """Return the loss's Lipschitz constant `L`, or raise `NotApplicable` if it is infinite."""
    if np.shape(L) == () and math.inf == L:
        raise NotApplicable(
            "the loss is not Lipschitz (as squared loss under unbounded noise); use absolute, Huber or quantile loss"
        )
    return check_float("L", L, greater_than=0)


@dataclass(frozen=True, eq=False)
class RiskProblem:
    """The constants that the risk bounds need. They must be fixed before the data are seen.

    `rho`, `offset` and `gain` are each one number or a periodic array, whose entry t % T belongs to the step that
    makes x[t]. An array of length n describes a chain with no period.

    Attributes:
        rho: The Lipschitz constant of f*_t.
        noise: The law of e_t, before `gain`.
        L: The Lipschitz constant of the loss, which is nonnegative and 0 at 0.
        predictors: The class that each phase's predictor is drawn from.
        start: The law of x[0].
        start_mean: |E x[0]|.
        offset: |f*_t(0) + E e_t|.
        gain: The factor on the noise.
        baseline: The excess risk of a predictor that needs no data, if known. Bounds above it count as vacuous.

    Raises:
        NotApplicable: If L is infinite, as it is for squared loss under unbounded noise.
    """

    _: KW_ONLY
    rho: ArrayLike
    noise: Envelope
    L: float
    predictors: PredictorClass
    start: Envelope = field(default_factory=point_mass)
    start_mean: float = 0.0
    offset: ArrayLike = 0.0
    gain: ArrayLike = 1.0
    baseline: float | None = None
    phases: Floats = field(init=False, repr=False)  # rows: rho, offset, gain

    def __post_init__(self) -> None:
        object.__setattr__(self, "L", require_lipschitz_constant(self.L))
        object.__setattr__(self, "start_mean", check_float("start_mean", self.start_mean, minimum=0))
        if self.baseline is not None:
            check_float("baseline", self.baseline, minimum=0)
        for name in ("noise", "start"):
            check_instance(name, getattr(self, name), Envelope, "envelopes.gaussian(1.0)")
        check_instance("predictors", self.predictors, PredictorClass, "PredictorClass(rho=0.9)")
        rows = {
            name: np.atleast_1d(check_floats(name, getattr(self, name), minimum=0))
            for name in ("rho", "offset", "gain")
        }
        period = max(1, *map(len, rows.values()))
        for name, row in rows.items():
            if row.shape not in ((1,), (period,)):
                raise_invalid_argument(
                    f"the shape of {name}", row.shape, f"() or ({period},), like the other periodic constants"
                )
        object.__setattr__(self, "phases", np.stack(np.broadcast_arrays(*rows.values())))

    @property
    def period(self) -> int:
        return self.phases.shape[1]

    def build_step_constants(self, lipschitz: Floats) -> StepConstants:
        """Build the chain's constants for a functional with the Lipschitz weights `lipschitz`."""
        rho, _, gain = self._tile_phases(len(lipschitz))
        rho[0] = 0
        gain[0] = 1
        return StepConstants(rho, lipschitz, self.start, self.noise, gain)

    def mean_norms(self, n: int) -> Floats:
        """Bound E|x[t]| by m[t] = rho_t m[t-1] + |f*_t(0)| + E|e_t| (Lemma 5.1).

        The printed lemma omits f*_t(0), and is false without it.

        Args:
            n: The length of the path.

        Returns:
            m[0..n-1].
        """
        rho, offset, gain = self._tile_phases(check_integer("n", n, minimum=1, maximum=_MAX_STORED_LENGTH))
        terms = offset + gain * self.noise.mean_deviation
        terms[0] = self.start_mean + self.start.mean_deviation
        return solve_nonnegative_recurrence(rho, terms)

    def bound_mean_regressor_norm(self, n: int) -> float:
        """Return an upper bound on the average of E|x[t]| over t = 0..n-2."""
        length, removed_cycle_count = self._fold_length(n - 1)
        m = self.mean_norms(length)
        return float(m.sum() + removed_cycle_count * m[-self.period :].sum()) / (n - 1)

    def bound_expected_loss(self, mean_norm: float) -> float:
        """Return the maximum expected loss of a predictor in the class, given E|x[t]| <= `mean_norm`."""
        return self.L * ((1 + self.predictors.rho) * mean_norm + self.predictors.intercept)

    def compute_trivial_excess(self, n: int) -> float:
        """Return `baseline` if set, and otherwise an upper bound on the excess risk of predicting 0."""
        if self.baseline is not None:
            return self.baseline
        return self.L * (self.predictors.rho * self.bound_mean_regressor_norm(n) + self.predictors.intercept)

    def build_tail_bounds(self, n: int, first: float, middle: float, last: float) -> BoundSet:
        """Build the per-step bounds for a functional with Lipschitz weights (first, middle, ..., middle, last)."""
        length, removed_cycle_count = self._fold_length(n)
        steps = self.build_step_constants(np.concatenate([[first], np.full(length - 2, middle), [last]]))
        repeats = np.ones(length)
        repeats[1 : 1 + self.period] += removed_cycle_count
        return build_stepwise_bounds(Decomposition(steps, steps.K(), repeats))

    def _tile_phases(self, n: int) -> Floats:
        require_memory(200 * n, f"the constants of each step at n = {n:,}")
        return self.phases[:, np.arange(n) % self.period]

    def _fold_length(self, n: int) -> tuple[int, int]:
        """Return a length at which the recurrences have converged, and the number of periods removed from `n`."""
        removed_cycle_count = int(max(0, n // self.period - count_burn_in_cycles(self.phases[0])))
        if n - removed_cycle_count * self.period > _MAX_STORED_LENGTH:
            raise NotApplicable(f"the chain contracts too slowly for a bound at n = {n:,}")
        return n - removed_cycle_count * self.period, removed_cycle_count


def check_problem(problem: RiskProblem, n: int, eta: float = 0.5) -> tuple[int, float]:
    """Check the arguments common to the risk bounds, and return `n` and the failure probability `eta`."""
    check_instance("problem", problem, RiskProblem, "RiskProblem(rho=, noise=, L=, predictors=)")
    n = check_integer("n", n, minimum=2)
    for name, row in zip(("rho", "offset", "gain"), problem.phases, strict=True):
        check_repeatable(name, row, n)
    return n, check_float("eta", eta, greater_than=0, less_than=1)
