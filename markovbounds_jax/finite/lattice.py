"""The exact law of a sum of lattice rewards, by dynamic programming on (state, partial sum) in the log domain."""

import math
from fractions import Fraction
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from markovbounds_jax.arguments import Floats, check_floats
from markovbounds_jax.bounds.base import NotApplicable, unwrap_scalar
from markovbounds_jax.chains.parameters import tile_periodic
from markovbounds_jax.finite.process import RewardProcess
from markovbounds_jax.functionals.exact_law import ExactLaw

MAX_LEVEL_COUNT = 10**5  # lattice spacings in the range of one step's rewards
MAX_UPDATE_COUNT = 10**9  # (state, partial sum) pairs over all steps
_MIN_LOG_PRODUCT = -700  # exp of this is still a normal float64
_TIE_TOLERANCE = 1e-9  # in lattice spacings
_EPSILON = float(np.finfo(float).eps)
_ALTERNATIVES = "rare_tails estimates the tail by simulation"


class LatticeLaw(ExactLaw):
    """The law of f = offset + spacing * J, where log P(J = j) = log_masses[j] and E J = mean_index.

    A threshold within rounding error of a lattice point counts as that point.
    """

    def __init__(self, offset: float, spacing: float, log_masses: Floats, mean_index: float) -> None:
        self.offset, self.spacing, self.log_masses, self.mean_index = offset, spacing, log_masses, mean_index
        self.deviations = spacing * (np.arange(len(log_masses)) - mean_index)
        self.mean = offset + spacing * mean_index
        self.sd = spacing * math.sqrt(np.exp(log_masses) @ np.square(self.deviations / spacing))
        log_tails = np.logaddexp.accumulate(log_masses[::-1])[::-1]
        self._log_tails = np.append(log_tails - log_tails[0], -np.inf)

    def negate(self) -> Self:
        last = len(self.log_masses) - 1
        return type(self)(
            -self.offset - self.spacing * last, self.spacing, self.log_masses[::-1], last - self.mean_index
        )

    def log_tail(self, x: ArrayLike) -> Floats | float:
        """Return log P(S >= x), for negative x too; -inf beyond the largest value of S."""
        return unwrap_scalar(self._compute_log_tail(check_floats("x", x)))

    def _compute_log_tail(self, x: Floats) -> Floats:
        tolerance = _TIE_TOLERANCE * self.spacing + 8 * _EPSILON * (
            abs(self.mean) + self.spacing * len(self.log_masses)
        )
        return self._log_tails[np.searchsorted(self.deviations, x - min(tolerance, self.spacing / 4))]

    def _compute_deviation(self, u: Floats) -> Floats:
        """Return the largest value v of S with P(S >= v) > exp(-u)."""
        return self.deviations[np.searchsorted(-self._log_tails, u) - 1]

    def _compute_log_mgf(self, s: Floats) -> Floats:
        """Return the larger of log E exp(sS) and log E exp(-sS), since `log_mgf` is even in s."""
        signed_deviations = np.array([self.deviations, -self.deviations])
        return np.array([special.logsumexp(self.log_masses + rate * signed_deviations, axis=1).max() for rate in s])

    def __repr__(self) -> str:
        return f"LatticeLaw(mean={self.mean:.6g}, sd={self.sd:.6g}, spacing={self.spacing:.6g})"


def compute_lattice_law(process: RewardProcess) -> LatticeLaw:
    """Return the law of the total reward.

    Raises:
        NotApplicable: The rewards lie on no lattice, or the recursion needs more than `MAX_UPDATE_COUNT` updates.
    """
    spacing, levels = _find_lattice(process.rewards)
    update_count = len(process.start) * (1 + np.cumsum(tile_periodic(levels.max(axis=1), process.n))).sum()
    if update_count > MAX_UPDATE_COUNT:
        raise NotApplicable(
            f"the exact law at n = {process.n:,} with reward spacing {spacing:.6g} needs {update_count:.2g} updates, "
            f"above the limit of {MAX_UPDATE_COUNT:.0e}: use a smaller n or coarser rewards; {_ALTERNATIVES}"
        )
    with np.errstate(divide="ignore"):
        log_joint = _add_rewards(np.log(process.start)[:, None], levels[0])
        for t in range(1, process.n):
            log_joint = _apply_transition(log_joint, process.matrices[t % len(process.matrices)])
            log_joint = _add_rewards(log_joint, levels[t % len(levels)])
    mean_index = float((process.marginals * tile_periodic(levels, process.n)).sum())
    log_masses = np.asarray(np.logaddexp.reduce(log_joint, axis=0))
    return LatticeLaw(math.fsum(process.reward_minima), spacing, log_masses, mean_index)


def _find_lattice(rewards: Floats) -> tuple[float, NDArray[np.int64]]:
    """Return the largest spacing, and integer levels, with rewards = row minimum + spacing * levels up to rounding."""
    relative_rewards = rewards - rewards.min(axis=1, keepdims=True)
    span = float(relative_rewards.max()) or 1.0
    fractions = relative_rewards / span
    tolerance = min(8 * _EPSILON * float(np.abs(rewards).max()) / span, 1e-9)
    level_count = 1
    while (off_lattice := np.abs(fractions - np.rint(fractions * level_count) / level_count) > tolerance).any():
        fraction = float(fractions[off_lattice][0])
        refined_count = math.lcm(level_count, Fraction(fraction).limit_denominator(MAX_LEVEL_COUNT).denominator)
        if not level_count < refined_count <= MAX_LEVEL_COUNT:
            raise NotApplicable(
                f"there is no exact tail, as the rewards lie on no lattice of at most {MAX_LEVEL_COUNT:,} spacings "
                f"(see {float(rewards[off_lattice][0])!r}): round them to a common spacing; {_ALTERNATIVES}"
            )
        level_count = refined_count
    return span / level_count, np.rint(fractions * level_count).astype(np.int64)


def _apply_transition(log_joint: Floats, matrix: Floats) -> Floats:
    """Return log(matrix.T @ exp(log_joint)). Each partial sum has its own scale, so no tail underflows."""
    scales = np.maximum(log_joint.max(axis=0), -1e300)
    scaled = log_joint - scales
    updated = np.log(matrix.T @ np.exp(scaled)) + scales
    # A state far less probable than another with the same partial sum may dominate later, so it must not underflow.
    min_log_mass = _MIN_LOG_PRODUCT - math.log(matrix[matrix > 0].min())
    underflows = ((scaled < min_log_mass) & (scaled > -np.inf)).any(axis=0)
    if underflows.any():
        columns = log_joint[:, underflows]
        updated[:, underflows] = [np.logaddexp.reduce(columns + np.log(column)[:, None]) for column in matrix.T]
    return updated


def _add_rewards(log_joint: Floats, levels: NDArray[np.int64]) -> Floats:
    """Shift the partial sums of each state by its reward level."""
    width = log_joint.shape[1]
    shifted = np.full((len(levels), width + levels.max()), -np.inf)
    for state, level in enumerate(levels.tolist()):
        shifted[state, level : level + width] = log_joint[state]
    return shifted
