"""A validated request for fits, with its layout. It is built on the host and passed to the kernels."""

import dataclasses
import functools
import math
from collections.abc import Collection

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import (
    Floats,
    InputError,
    check_floats,
    check_instance,
    check_integer,
    raise_invalid_argument,
)
from markovbounds_jax.learning.layout.eligibility import find_max_eligible_period
from markovbounds_jax.learning.layout.phases import Groups
from markovbounds_jax.learning.predictors import Linear, Predictor, Trainable
from markovbounds_jax.learning.solvers.base import Objective
from markovbounds_jax.learning.solvers.dispatch import Solver, SolverChoice, select_solver
from markovbounds_jax.learning.solvers.duality import has_dual_form
from markovbounds_jax.learning.solvers.ellipsoid import MAX_ELLIPSOID_COEFFICIENTS
from markovbounds_jax.learning.solvers.long_periods import LongPeriods
from markovbounds_jax.learning.solvers.normal_equations import MAX_NORMAL_EQUATION_SLOPES, Divisors, list_gram_entries
from markovbounds_jax.losses import Loss, SquaredLoss
from markovbounds_jax.numerics.backend import is_cpu

DEFAULT_MAX_PERIOD = 20
_MAX_SERIES_LENGTH = 10**8
_MAX_OBSERVATION_COUNT = 10**12  # of one series, summed over the periods

# Group sizes, in observations of one series. Streaming solvers store little of a group; the others gather all of it.
_CPU_STREAMING_GROUP_SIZE = 2**13
_GPU_STREAMING_GROUP_SIZE = 2**15
_MAX_STREAMING_GROUP_SIZE = 2**22
_MIN_STREAMING_PERIODS = 10  # that share each pass over memory, if the maximum size allows
_CPU_CACHED_SLOTS = 512
_CPU_GATHERED_GROUP_SIZE = 2**11
_GPU_GATHERED_GROUP_SIZE = 2**13
_CPU_MATRIX_ENTRIES = 2**13  # observations times d^2
_CPU_UNFOLDED_MATRIX_ENTRIES = 2**15
_PASS_COUNTS = {Solver.WEIGHTED_QUANTILE: 1, Solver.LEAST_SQUARES: 20}  # in steps of a scalar chain per observation
_ITERATIVE_PASS_COUNT = 100


class FitPlan(eqx.Module):
    """What to fit, and in which layout.

    Attributes:
        objective: The loss, and the shape of one value of the series.
        predictor: The class of each phase's predictor.
        periods: The candidates, in increasing order.
        long_periods: The last candidates, if the long-period shortcut fits them.
        groups: The layout of the other candidates.
        divisors: Their layout for the normal equations, if that shortcut applies.
        tolerance: The maximum relative rounding error of the normal equations.
        n: The length of the series.
        gaps: Whether a series may contain NaN.
    """

    objective: Objective
    predictor: Predictor
    periods: np.ndarray
    long_periods: LongPeriods
    groups: Groups
    divisors: Divisors | None
    tolerance: float
    n: int = eqx.field(static=True)
    gaps: bool = eqx.field(static=True)

    @classmethod
    def from_arguments(
        cls,
        n: int,
        shape: tuple[int, ...] = (),
        max_period: int | None = None,
        periods: ArrayLike | Collection[int] | None = None,
        loss: Loss | None = None,
        predictor: Predictor | None = None,
        *,
        gaps: bool = False,
        tolerance: float = 1e-11,
        shortcut: bool = True,
    ) -> FitPlan:
        """Validate the arguments, which are those of `fit_periods`, and lay out the periods.

        The shortcuts compute only risks: no coefficients, held-out risks or derivatives.
        """
        loss = SquaredLoss() if loss is None else check_instance("loss", loss, Loss, "AbsoluteLoss()").bind(shape)
        predictor = Linear() if predictor is None else check_instance("predictor", predictor, Predictor, "Linear()")
        if not isinstance(predictor, Linear | Trainable):
            raise_invalid_argument(
                "predictor", predictor, "Linear, Parametric, LipschitzNetwork or a subclass of Trainable"
            )
        predictor = predictor.bind(shape)
        check_integer("the length of a series", n, minimum=predictor.lags + 1, maximum=_MAX_SERIES_LENGTH)
        if not has_dual_form(loss):
            _check_custom_loss(loss, predictor, shape)
        candidates = _check_periods(n, predictor.lags, max_period, periods)
        objective = Objective(loss, shape)
        layout = _select_layout(candidates, n, objective, predictor, shortcut)
        return cls(objective, predictor, candidates.astype(np.int32), *layout, tolerance, n, gaps)

    def remove_shortcuts(self) -> FitPlan:
        long_periods, groups, divisors = _select_layout(self.periods, self.n, self.objective, self.predictor, False)
        return dataclasses.replace(self, long_periods=long_periods, groups=groups, divisors=divisors)

    def restrict_to_period(self, period: int) -> FitPlan:
        """Return the plan for `period` alone, without shortcuts."""
        periods = np.array([period], np.int32)
        groups = Groups.from_period(period, self.n)
        return dataclasses.replace(self, periods=periods, long_periods=LongPeriods({}), groups=groups, divisors=None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.objective.shape

    @property
    def solver_choice(self) -> SolverChoice:
        return select_solver(self.objective.loss, self.predictor, self.shape)

    @property
    def uses_weighted_quantiles(self) -> bool:
        """Whether the fit is a weighted quantile."""
        return self.solver_choice.solver is Solver.WEIGHTED_QUANTILE

    @property
    def is_streaming(self) -> bool:
        """Whether the solver streams over the series, without gathering the observations."""
        return self.divisors is not None or self.uses_weighted_quantiles

    @property
    def slope_count(self) -> int:
        """The number of lagged values that a prediction reads."""
        return self.predictor.lags * math.prod(self.shape)

    @property
    def coefficient_count(self) -> int:
        """The number of parameters of one phase, per coordinate of the series."""
        return -(-self.predictor.parameter_count(self.shape) // math.prod(self.shape))

    @property
    def penalty_shape(self) -> Floats:
        """sqrt(T) for each period T."""
        return self.periods.astype(float) ** 0.5

    @property
    def is_overparameterised(self) -> np.ndarray:
        """By period, whether a complete series has too few cycles to separate signal from noise."""
        return self.periods > find_max_eligible_period(self.n - self.predictor.lags, self.coefficient_count)

    @property
    def step_count(self) -> int:
        """The approximate cost of fitting one series, in steps of a scalar chain."""
        pass_count: float = _PASS_COUNTS.get(self.solver_choice.solver, _ITERATIVE_PASS_COUNT)
        if self.divisors is not None:
            pass_count = self.slope_count / 8
        return math.ceil(pass_count * len(self.periods) * self.n * math.prod(self.shape))

    @property
    def working_size(self) -> int:
        """The approximate number of floats in use while one series is fitted."""
        dimension = math.prod(self.shape)
        data_size = (self.slope_count + dimension) * self.n + 4 * len(self.periods)
        if self.divisors is not None:
            product_count = 0 if self.slope_count == 1 else len(list_gram_entries(self.coefficient_count, dimension))
            slot_count = self.divisors.candidates.slot_count
            return (
                data_size
                + self.divisors.multiples.row_count
                + 2 * slot_count
                + product_count * (self.n + 2 * slot_count)
            )
        if self.uses_weighted_quantiles:
            return data_size + self.groups.row_count
        column_count = self.coefficient_count + dimension
        matrix_count = 2 * self.groups.row_count + 4 * self.groups.slot_count
        return data_size + self.groups.observation_count * (8 + 2 * column_count) + matrix_count * column_count**2


type _Layout = tuple[LongPeriods, Groups, Divisors | None]


def _select_layout(
    periods: np.ndarray, n: int, objective: Objective, predictor: Predictor, allows_shortcuts: bool
) -> _Layout:
    choice = select_solver(objective.loss, predictor, objective.shape)
    dimension = math.prod(objective.shape)
    slope_count = predictor.lags * dimension
    uses_quantiles = choice.solver is Solver.WEIGHTED_QUANTILE
    # Unless each phase is overdetermined, the normal equations are so often ill-conditioned that most are refitted.
    min_pair_count = (n - predictor.lags) // int(periods[-1])
    is_overdetermined = min_pair_count > predictor.parameter_count(objective.shape) // dimension
    uses_normal_equations = (
        allows_shortcuts
        and choice.solver is Solver.LEAST_SQUARES
        and (slope_count == 1 or (slope_count <= MAX_NORMAL_EQUATION_SLOPES and is_overdetermined))
    )
    uses_long_periods = allows_shortcuts and (uses_normal_equations or uses_quantiles) and slope_count == 1
    # A group waits for its slowest slot, which on a CPU costs more than a small group does once the matrices are large.
    matrix_entries = _CPU_MATRIX_ENTRIES if choice.prefers_folding else _CPU_UNFOLDED_MATRIX_ENTRIES
    gathered_size = (
        min(_CPU_GATHERED_GROUP_SIZE, matrix_entries // dimension**2) if is_cpu() else _GPU_GATHERED_GROUP_SIZE
    )
    return _build_layout(
        tuple(periods.tolist()), n, uses_normal_equations, uses_quantiles, uses_long_periods, gathered_size, is_cpu()
    )


@functools.lru_cache(maxsize=8)  # it takes longer than fitting one short series
def _build_layout(
    candidates: tuple[int, ...],
    n: int,
    uses_normal_equations: bool,
    uses_quantiles: bool,
    uses_long_periods: bool,
    gathered_size: int,
    is_on_cpu: bool,
) -> _Layout:
    periods = np.array(candidates)
    # The first period is never a long one, so that there is always a group.
    long_periods = LongPeriods.from_periods(periods[1:], n) if uses_long_periods else LongPeriods({})
    periods = periods[: len(periods) - len(long_periods)]
    streaming_size = max(
        _CPU_STREAMING_GROUP_SIZE if is_on_cpu else _GPU_STREAMING_GROUP_SIZE,
        min(_MIN_STREAMING_PERIODS * n, _MAX_STREAMING_GROUP_SIZE),
    )
    if is_on_cpu:
        streaming_size = min(streaming_size, n * max(2, _CPU_CACHED_SLOTS // int(periods.mean())))
    divisors = Divisors.from_periods(periods, n, streaming_size) if uses_normal_equations else None
    group_size = streaming_size if uses_quantiles else gathered_size
    return long_periods, Groups.partition_periods(periods, n, group_size, is_gathered=not uses_quantiles), divisors


def _check_periods(
    n: int, lags: int, max_period: int | None, periods: ArrayLike | Collection[int] | None
) -> np.ndarray:
    """Return the candidate periods, distinct and in increasing order."""
    pair_count = n - lags
    expected = f"at most {pair_count:,}, the pairs in a series of length {n:,} "
    expected += "(for series of shape (n, d), pass vector=True)"
    if periods is None:
        if max_period is None:
            max_period = min(DEFAULT_MAX_PERIOD, max(1, pair_count // 2))
        if (period_count := check_integer("max_period", max_period, minimum=1)) > pair_count:
            raise_invalid_argument("max_period", max_period, expected)
        candidates = np.arange(1, period_count + 1)
    elif max_period is not None:
        raise_invalid_argument("max_period", max_period, "None when periods is given")
    else:
        values = check_floats(
            "periods", sorted(periods) if isinstance(periods, set | frozenset) else periods, minimum=1
        )
        if values.ndim != 1 or not values.size or (values % 1).any():
            raise_invalid_argument("periods", periods, "a list of integers, such as [1, 7, 12]")
        if values.max() > pair_count:
            raise_invalid_argument("each of periods", int(values.max()), expected)
        candidates = np.unique(values).astype(np.int64)
    if n * len(candidates) > _MAX_OBSERVATION_COUNT:
        expected = f"at most {_MAX_OBSERVATION_COUNT // n:,} for n={n:,}"
        raise_invalid_argument("the number of candidate periods", len(candidates), expected)
    return candidates


def _check_custom_loss(loss: Loss, predictor: Predictor, shape: tuple[int, ...]) -> None:
    with jax.ensure_compile_time_eval():
        probes = np.multiply.outer([0.0, 1.0, -1.0], np.ones(shape))
        values = jax.vmap(loss)(jnp.asarray(probes))
    if not isinstance(values, jax.core.Tracer):
        at_zero, *at_nonzero = np.array(values)
        if at_zero != 0 or not min(at_nonzero) >= 0:
            raise_invalid_argument("the loss at 0, 1 and -1", np.array(values), "0 at 0, and nowhere negative")
    if isinstance(predictor, Linear) and (count := predictor.parameter_count(shape)) > MAX_ELLIPSOID_COEFFICIENTS:
        raise InputError(
            f"predictor={predictor} has {count} coefficients per phase, and a custom loss allows at most "
            f"{MAX_ELLIPSOID_COEFFICIENTS}: use fewer lags, a built-in loss, or Parametric"
        )
