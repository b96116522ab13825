"""The result of `validate`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from markovbounds_jax.arguments import Floats, check_choice
from markovbounds_jax.bounds.base import Bound
from markovbounds_jax.certified.bound import CertifiedBound
from markovbounds_jax.certified.sides import select_side
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.validation.bound_selection import CERTIFIED
from markovbounds_jax.validation.sampling.band import Band, check_sides
from markovbounds_jax.validation.sampling.mean import MeanBasis
from markovbounds_jax.validation.tails.checks import BoundEvaluator, Checks, measure_tightness
from markovbounds_jax.validation.tails.formatting import format_validation
from markovbounds_jax.validation.tails.looseness import build_leaderboard, factorise_ratio, select_bound_name
from markovbounds_jax.validation.truth import find_reference_law, refine_quantiles
from markovbounds_jax.validation.verdicts import Columns, select_default_bounds
lazy from markovbounds_jax.reporting.tail_plots import plot_tails
lazy from markovbounds_jax.reporting.tightness_plots import plot_leaderboard, plot_looseness
lazy from markovbounds_jax.validation.rare.curve import Curve
lazy from markovbounds_jax.validation.rare.tabulated_curve import TabulatedCurve

TABLES = ("tails", "checks", "tightness", "verdicts")


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """The simulated tails of S = f - E f beside the bounds. Tables are computed when first read.

    Attributes:
        band: The run's counts and limits, simultaneous over all three sides regardless of `sides`.
        bounds: The bounds checked, by name.
        not_applicable: The reason that each other bound does not apply.
        sides: The sides shown: "upper" is P(S >= x), "lower" is P(-S >= x) and "both" is P(|S| >= x).
        n: The length of a path.
        seed: The seed of the run.
        job: The simulation job, with the chain and the functional.
        curve: The tails below the plain run's range, if `down_to` was given.
        mean_basis: What the interval for E f relies on for events too rare to be sampled: "known" if E f is exact or
            declared, "constants" if the step weights bound them, and "sample" if they are extrapolated from paths.
    """

    band: Band
    bounds: Mapping[str, Bound]
    not_applicable: Mapping[str, str]
    sides: tuple[str, ...]
    n: int
    seed: int
    job: ValuesJob
    curve: Curve | TabulatedCurve | None = None
    mean_basis: MeanBasis = "known"

    @property
    def mean(self) -> float:
        """E f: exact where it is known, and otherwise the sample mean."""
        return self.band.mean

    @property
    def mean_error(self) -> float:
        """The half-width of the interval for E f, which the band includes; 0 if the mean is exact."""
        return self.band.mean_error

    @property
    def sd(self) -> float:
        """The sample standard deviation of f."""
        return self.band.histogram.sd

    @property
    def replications(self) -> int:
        """The number of simulated paths."""
        return self.band.histogram.replications

    @property
    def precision(self) -> str:
        """The dtype of the simulation: "float32" or "float64"."""
        return self.band.pilot.dtype

    @property
    def down_to(self) -> float | None:
        """The target probability of the rare-event extension, or None without one."""
        return None if self.curve is None else self.curve.down_to

    @functools.cached_property
    def tails(self) -> pd.DataFrame:
        """side, x, estimate, lower, upper. With `down_to`, also their logs, resolved, method and approximate.

        With a certified bound, also certified_lower and certified_upper, which enclose the tail without simulation.
        """
        return pd.DataFrame(self.columns("tails"))

    @functools.cached_property
    def checks(self) -> pd.DataFrame:
        """side, x, bound, log_bound, verdict ("holds", "violated" or "unresolved"), vacuous, model_aware.

        With `down_to`, also approximate: whether "holds" would rest on an approximate band. "violated" never does.
        """
        return pd.DataFrame(self.columns("checks"))

    @functools.cached_property
    def tightness(self) -> pd.DataFrame:
        """side, level, bound, quantile, bound_quantile, ratio, its interval lower, upper, truth and model_aware.

        truth names the source of the quantile: "exact", "certified" where that enclosure is narrower than the band, or
        "simulation". With `down_to`, also approximate; the quantile and the ratio are NaN at an unresolved level.
        """
        return pd.DataFrame(self.columns("tightness"))

    @functools.cached_property
    def leaderboard(self) -> pd.DataFrame:
        """The bounds at each side and level, tightest first.

        The columns are side, level, rank, bound, bound_quantile, ratio, lower, upper, floor and model_aware.
        """
        return build_leaderboard(self.tightness)

    def looseness(self, bound: str | None = None) -> pd.DataFrame:
        """Split a bound's quantile ratio into six factors, at each side and level.

        Args:
            bound: The name of a built-in bound. By default the first of the paper's that applies, or else "best".

        Returns:
            The columns side, level and bound; the factors uniform_rho, lost_signs, envelope, noise_constants,
            chernoff_step and remainder; their product ratio, with limits lower and upper; and floor.

        Raises:
            NotApplicable: `bound` does not apply, or is not from `bounds_for`.
        """
        return factorise_ratio(self.tightness, self.job, select_bound_name(bound, self.bounds, self.not_applicable))

    @functools.cached_property
    def verdicts(self) -> pd.DataFrame:
        """One row per bound: bound, its worst verdict, holds_up_to, each verdict's count, checked_down_to, model_aware.

        Every point up to x = holds_up_to holds, and checked_down_to is the value of the bound there: the run does not
        confirm smaller ones. With `down_to`, also approximate: whether that range relies on an approximate band.
        """
        return pd.DataFrame(self.columns("verdicts"))

    @property
    def violated(self) -> bool:
        """Whether some bound lies below the band."""
        return self._checks.has_violation

    def columns(self, table: str) -> Columns:
        """Return a table as NumPy arrays, without the cost of building a frame.

        Args:
            table: "tails", "checks", "tightness" or "verdicts".

        Returns:
            The table's arrays by column name.

        Raises:
            InputError: `table` is not one of those names.
        """
        return {
            "tails": lambda: (
                {name: column for name, column in self._tails.items() if name != "proven"} | self._enclosure
            ),
            "checks": lambda: self._checks.to_columns(),
            "tightness": self._measure_tightness,
            "verdicts": lambda: self._checks.summarise(),
        }[check_choice("table", table, TABLES)]()

    def on(self, side: str | Sequence[str]) -> Validation:
        """Select other sides of the same run, as in ``result.on("both").tails``.

        Args:
            side: "upper", "lower", "both", or a list of these.

        Returns:
            A result whose tables cover `side`.

        Raises:
            InputError: `side` is empty or has an unknown name.
        """
        return dataclasses.replace(self, sides=check_sides(side))

    def plot(self, side: str | None = None, *, bounds: Sequence[str] | None = None, ax: Axes | None = None) -> Figure:
        """Plot one side's tail and confidence band with the bounds.

        Args:
            side: The side to plot; by default the first of `sides`.
            bounds: The names of the bounds; by default the paper's, "best", "certified" and user-defined ones.
            ax: The axes to draw on; by default those of a new figure.

        Returns:
            The figure.
        """
        names = select_default_bounds(self.bounds) if bounds is None else bounds
        side = side or self.sides[0]
        return plot_tails(self, side, {name: select_side(self.bounds[name], side) for name in names}, ax)

    def plot_looseness(self, bound: str | None = None, side: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Plot the factors of `looseness` on one side, as a group of bars per level.

        Args:
            bound: The name of the bound, as in `looseness`.
            side: The side to plot; by default the first of `sides`.
            ax: The axes to draw on; by default those of a new figure.

        Returns:
            The figure.

        Raises:
            InputError: No level has a finite ratio, or `bound` cannot be factorised.
        """
        return plot_looseness(self, bound, side or self.sides[0], ax)

    def plot_leaderboard(self, side: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Plot every bound's ratio against the level, with the floor of Chernoff's method.

        Args:
            side: The side to plot; by default the first of `sides`.
            ax: The axes to draw on; by default those of a new figure.

        Returns:
            The figure.

        Raises:
            InputError: No level has a finite ratio.
        """
        return plot_leaderboard(self, side or self.sides[0], ax)

    def __repr__(self) -> str:
        return format_validation(self)

    @functools.cached_property
    def _tails(self) -> Columns:
        tail = self.curve.estimate_tail if self.curve else lambda side: self.band.estimate_tail(side)._asdict()
        return self._concatenate_sides("x", self.band.thresholds, tail)

    @functools.cached_property
    def _checks(self) -> Checks:
        tails = self._tails
        evaluator = BoundEvaluator(self._checked_bounds, self.sides)
        return Checks.from_limits(
            evaluator.labels,
            {name: tails[name] for name in ("side", "x", "approximate") if name in tails},
            evaluator.compute_log_tails(self.band.thresholds),
            tails["proven" if self.curve else "lower"],
            tails["upper"],
        )

    def _measure_tightness(self) -> Columns:
        evaluator = BoundEvaluator(self.bounds, self.sides)
        bound_quantiles = evaluator.compute_quantiles((self.curve or self.band).levels)
        return measure_tightness(evaluator.labels, self._quantiles, bound_quantiles)

    @functools.cached_property
    def _quantiles(self) -> Columns:
        levels = (self.curve or self.band).levels
        law = find_reference_law(self.job)

        def compute_quantiles(side: str) -> Columns:
            simulated = (
                self.curve.estimate_quantiles(side) if self.curve else self.band.estimate_quantiles(side)._asdict()
            )
            return refine_quantiles(simulated | {"level": levels}, side, law, self._certified_bound)

        return self._concatenate_sides("level", levels, compute_quantiles)

    @functools.cached_property
    def _checked_bounds(self) -> Mapping[str, Bound]:
        """The bounds at the thresholds. The pilot's reach probabilities of 1e-100, where no verdict is possible."""
        if self.curve or not np.array_equal(self.band.thresholds, self.band.pilot.thresholds):
            return self.bounds
        return {
            name: bound.limit_depth(1 / self.replications) if isinstance(bound, CertifiedBound) else bound
            for name, bound in self.bounds.items()
        }

    @property
    def _certified_bound(self) -> CertifiedBound | None:
        """The bound named "certified". One under another name is only checked, as it may belong to another model."""
        bound = self._checked_bounds.get(CERTIFIED)
        return bound if isinstance(bound, CertifiedBound) else None

    @functools.cached_property
    def _enclosure(self) -> Columns:
        if (bound := self._certified_bound) is None:
            return {}
        limits = [bound.select_side(side).enclose_log_tail(self.band.thresholds) for side in self.sides]
        lower, upper = np.exp(np.concatenate(limits, axis=1))
        return {"certified_lower": lower, "certified_upper": upper}

    def _concatenate_sides(self, name: str, points: Floats, compute_columns: Callable[[str], Columns]) -> Columns:
        """Concatenate `compute_columns(side)` over `sides`, adding a side column and `points` as column `name`."""
        tables = [compute_columns(side) for side in self.sides]
        labels = {
            "side": np.array(self.sides, object).repeat(len(points)),
            name: np.concatenate([points] * len(tables)),
        }
        return labels | {column: np.concatenate([table[column] for table in tables]) for column in tables[0]}
