"""Certified tails of the maximum of a scalar chain.

Y_t is the lattice point nearest to f_t(Y_{t-1}) + e_t, with the chain's own noise, so |x[t] - Y_t| <= d on every path.
If Y reaches node j before it leaves the lattice at the lower end, the maximum is at least node j less d. If it stays on
the nodes below j, the maximum is at most node j - 1 plus d.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from markovbounds_jax.arguments import Floats
from markovbounds_jax.certified.curves import TailCurve
from markovbounds_jax.certified.grid import GridChain, Transition, compute_max_node_count, select_limits
from markovbounds_jax.certified.method import HEAVY_TAIL_LEVELS, EnclosureMethod
from markovbounds_jax.certified.model import ScalarChain

type Indices = NDArray[np.intp]

MIN_NODE_COUNT = 601
MAX_NODE_COUNT = 1601
EXIT_FRACTION = 0.05  # The probability of an exit on each side of the lattice, as a fraction of the level.
MEAN_EXIT_PROBABILITY = 1e-3
COARSE_THRESHOLD_COUNT = 16
FINE_THRESHOLD_COUNT = 64
STOP_TOLERANCE = 3e-3  # Of a probability, relative.
MAX_REACH_STEP_COUNT = 10_000


@dataclass(frozen=True)
class Lattice:
    """A chain rounded to equally spaced nodes.

    Attributes:
        max_distance: d, the largest distance between the chain and Y before Y leaves the lattice.
        base_index: The last node that is at most every possible start, or 0. Thresholds lie above it.
    """

    chain: ScalarChain
    grid: GridChain
    spacing: float
    max_distance: float
    base_index: int

    @classmethod
    def from_limits(cls, chain: ScalarChain, limits: tuple[float, float], node_count: int) -> Self:
        """Cover `limits` with about `node_count` nodes, one of which is the mean of the start."""
        spacing = (limits[1] - limits[0]) / node_count
        origin = chain.start.mean
        first, last = math.floor((limits[0] - origin) / spacing), math.ceil((limits[1] - origin) / spacing)
        nodes = origin + spacing * np.arange(min(first, 0), max(last, 1) + 1)
        grid = GridChain.from_chain(chain, nodes, np.append(nodes - spacing / 2, nodes[-1] + spacing / 2))
        # The margin makes the inequalities strict, and covers the rounding of the nodes.
        max_distance = spacing * (chain.propagate_error(0.0 if chain.has_fixed_start else 0.5, [0.5]) + 1e-6)
        base_index = max(int(np.searchsorted(nodes, chain.start.support[0], side="right")) - 1, 0)
        return cls(chain, grid, spacing, max_distance, base_index)

    def bound_probability(self, indices: Indices, side: int, direction: int) -> Floats:
        """Bound, from above (`direction` = 1) or below (-1), a probability for each node j of `indices`.

        For `side` = 1 it is that Y reaches j or higher, where an exit at the lower end counts as reaching j in the
        upper bound only. For `side` = -1 it is that Y stays on the nodes below j. Neither is computed from the other,
        which would lose a small probability to rounding.
        """
        grid = self.grid
        is_below = np.arange(len(grid.nodes))[:, None] < indices
        state_count = indices.max()

        def apply_step(step: Transition, columns: Floats, mask: NDArray[np.bool_], has_passage: bool) -> Floats:
            if not has_passage:
                return step.matrix[:, :state_count] @ (columns * mask)[:state_count]
            exits = step.upper_exit + (direction > 0) * step.lower_exit
            return step.matrix @ np.where(mask, columns, 1.0) + exits[:, None]

        # The first steps form the partial cycle, so that the enclosure of the later cycles needs no correction.
        cycle_count, remainder = divmod(grid.step_count, len(grid.transitions))
        cycle = [*grid.transitions[remainder:], *grid.transitions[:remainder]]

        def apply_cycle(columns: Floats, mask: NDArray[np.bool_], has_passage: bool = False) -> Floats:
            for step in reversed(cycle):
                columns = apply_step(step, columns, mask, has_passage)
            return columns * mask

        # With Q the masked cycle and V the first term, the result is the sum (side 1) or the last (side -1) of the
        # terms Q^j V, j < cycle_count. If lo V <= Q V <= hi V, each later term lies between lo^j V and hi^j V.
        terms = apply_cycle(np.full(is_below.shape, float(side < 0)), is_below, side > 0)
        result = np.zeros(is_below.shape)
        active = np.arange(len(indices))
        for term_count in range(cycle_count, 1, -1):
            mask = is_below[:, active]
            next_terms = apply_cycle(terms, mask)
            with np.errstate(all="ignore"):
                ratios = next_terms / terms  # 0/0 imposes no constraint, and positive/0 prevents the stop.
                low, high = np.fmin.reduce(ratios, initial=1), np.fmax.reduce(ratios, initial=0)
                low, high = (_sum_powers(r, term_count) if side > 0 else r ** (term_count - 1) for r in (low, high))
            is_converged = high <= low * (1 + STOP_TOLERANCE)
            # Q is substochastic, so no later term exceeds the largest entry of the current one.
            max_remainders = terms.max(axis=0) * (term_count if side > 0 else 1)
            min_totals = result[:, active].min(axis=0, where=mask, initial=np.inf)
            is_negligible = ~is_converged & (max_remainders <= 1e-6 * min_totals + 1e-150)
            result[:, active[is_converged]] += terms[:, is_converged] * (high if direction > 0 else low)[is_converged]
            result[:, active[is_negligible]] += (direction > 0) * max_remainders[is_negligible]
            is_active = ~(is_converged | is_negligible)
            if side > 0:
                result[:, active[is_active]] += terms[:, is_active]
            terms = next_terms[:, is_active]
            active = active[is_active]
            if not len(active):
                break
        result[:, active] += terms
        for step in reversed([grid.start, *grid.transitions[:remainder]]):
            result = apply_step(step, result, is_below, side > 0)
        return result[0] * (1 + direction * (1e-9 + 1e-14 * grid.step_count))

    def bound_mean(self, indices: Indices, passage_bounds: Floats, direction: int) -> float:
        """Bound E max by a Riemann sum of `passage_bounds`, the results of `bound_probability` for side 1.

        `indices` are increasing, and start at `base_index` + 1.
        """
        grid = self.grid
        base = self.grid.nodes[self.base_index]
        if direction < 0:
            # E max = c + E max(max - c, 0) - E max(c - max, 0) for c = base - d, and max >= x[0].
            shortfall = self.chain.start.compute_tails(np.array([base - self.max_distance])).lower_stop_loss[0]
            widths = self.spacing * np.diff(indices, prepend=self.base_index)
            return float(base - self.max_distance - shortfall + widths @ passage_bounds)
        # Clamping to the lattice moves later states by at most the amplification times the distance clamped.
        amplification = self.chain.amplification
        clamping = amplification * grid.bound_exits(math.inf, 1e-2 * self.spacing / amplification)[2]
        widths = self.spacing * np.diff(indices, append=len(grid.nodes))
        return float(base + self.max_distance + clamping + widths @ np.minimum(passage_bounds, 1))

    def bound_tail(self, indices: Indices, side: int, direction: int, level: float) -> tuple[Floats, Floats]:
        """Return thresholds v, and bounds on P(`side` * max >= v) in `direction`."""
        probabilities = self.bound_probability(indices, side, direction)
        if side < 0 < direction:
            probabilities += self.grid.bound_exits(level)[0]
        nodes = self.grid.nodes[indices - (side == direction)]
        return side * nodes + direction * self.max_distance, probabilities


def _sum_powers(ratios: Floats, term_count: int) -> Floats:
    """Return 1 + ratio + ... + ratio^(`term_count` - 1)."""
    sums = np.expm1(term_count * np.log(ratios)) / (ratios - 1)
    return np.where(ratios == 1, term_count, np.where(np.isinf(ratios), np.inf, sums))


def bound_reachable_maximum(chain: ScalarChain) -> float:
    """Return a sure upper limit of the maximum; infinite if a law is unbounded."""
    supports = [law.support for law in (*chain.noises, chain.start)]
    if not np.isfinite(supports).all():
        return math.inf
    low, high = supports[-1]
    previous_cycle = None
    limit = high
    for step in range(chain.step_count):
        phase = step % chain.period
        if phase == 0:
            if previous_cycle == (low, high):
                break
            if step > MAX_REACH_STEP_COUNT:
                return math.inf
            previous_cycle = low, high
        centre = float(chain.maps[phase].evaluate(np.array((low + high) / 2)))
        radius = chain.maps[phase].lipschitz_constant * (high - low) / 2
        low, high = centre - radius + supports[phase][0], centre + radius + supports[phase][1]
        limit = max(limit, high)
    return limit + 1e-9 * (abs(limit) + chain.spread)


def _space_indices(first: int, last: int, count: int) -> Indices:
    return np.unique(np.linspace(first, last, count).round().astype(np.intp))


class MaximumMethod(EnclosureMethod):
    """Bounds the mean of the maximum on one lattice, and its tail on another one for each level."""

    def __init__(self, chain: ScalarChain) -> None:
        self.chain = chain
        self.means: dict[int, float] = {}
        node_count = MIN_NODE_COUNT * math.sqrt(max(chain.amplification / 3, 1))
        self.node_count = min(int(node_count), MAX_NODE_COUNT, compute_max_node_count(chain.period))
        if chain.has_heavy_tails:
            self.design_levels = HEAVY_TAIL_LEVELS

    @cached_property
    def mean_limits(self) -> tuple[float, float]:
        return select_limits(self.chain, MEAN_EXIT_PROBABILITY)[0]

    def bound_mean(self, direction: int) -> float:
        """Bound E max from above (`direction` = 1) or below (-1)."""
        if direction not in self.means:
            lattice = Lattice.from_limits(self.chain, self.mean_limits, self.node_count)
            coarse = _space_indices(lattice.base_index + 1, len(lattice.grid.nodes) - 1, COARSE_THRESHOLD_COUNT)
            # The error of a Riemann sum is least if thresholds have a density proportional to the root of the slope.
            changes = np.abs(np.diff(lattice.bound_probability(coarse, 1, direction)))
            positions = np.append(0, np.cumsum(np.sqrt(changes * np.diff(coarse)) + 1e-9))
            fine = np.interp(np.linspace(0, positions[-1], FINE_THRESHOLD_COUNT), positions, coarse)
            indices = np.union1d(coarse, fine.round().astype(np.intp))
            passage_bounds = lattice.bound_probability(indices, 1, direction)
            self.means[direction] = lattice.bound_mean(indices, passage_bounds, direction)
        return self.means[direction]

    def compute_curve(self, level: float, side: int, direction: int) -> TailCurve:
        limits = select_limits(self.chain, EXIT_FRACTION * level)[0]
        if side < 0:  # The lower tail needs no threshold above the bulk of the maximum.
            limits = limits[0], min(limits[1], self.mean_limits[1])
        # A quantile far in the tail is large against the spacing.
        lattice = Lattice.from_limits(self.chain, limits, int(self.node_count * (1 if level > 1e-8 else 0.7)))
        coarse = _space_indices(lattice.base_index + 1, len(lattice.grid.nodes) - 1, COARSE_THRESHOLD_COUNT)
        thresholds, probabilities = lattice.bound_tail(coarse, side, direction, level)

        previous_level = min((larger for larger in self.design_levels if larger > 2 * level), default=0.7)
        pairs = np.lib.stride_tricks.sliding_window_view(np.append(probabilities, probabilities[-1]), 2)
        relevant = np.flatnonzero((pairs.max(axis=1) >= level / 2) & (pairs.min(axis=1) <= previous_level))
        if len(relevant):
            last = coarse[min(int(relevant[-1]) + 1, len(coarse) - 1)]
            fine = _space_indices(coarse[relevant[0]], last, FINE_THRESHOLD_COUNT)
            fine_thresholds, fine_probabilities = lattice.bound_tail(fine, side, direction, level)
            thresholds = np.append(thresholds, fine_thresholds)
            probabilities = np.append(probabilities, fine_probabilities)
        if direction > 0:  # Beyond a sure limit of the maximum, the probability is 0.
            start_limit = self.chain.start.support[0] - 1e-6 * lattice.spacing
            limit = bound_reachable_maximum(self.chain) if side > 0 else -start_limit
            if limit < math.inf:
                thresholds = np.append(thresholds, limit)
                probabilities = np.append(probabilities, 0.0)
        return TailCurve.from_points(thresholds - side * self.bound_mean(-side * direction), probabilities, direction)
