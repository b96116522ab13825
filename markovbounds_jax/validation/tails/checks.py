"""Comparison of bounds with the confidence band: verdicts and tightness ratios.

Tables have a row per bound, side and point, in that order. They are computed as matrices with a row per bound.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from markovbounds_jax.arguments import Floats
from markovbounds_jax.bounds.base import Bound, evaluate_log_tails, evaluate_quantiles
from markovbounds_jax.validation.verdicts import HOLDS, UNRESOLVED, VERDICTS, VIOLATED, Columns
lazy from markovbounds_jax.certified.sides import depends_on_side, is_model_aware, select_side

_VERDICT_NAMES = np.array(VERDICTS, object)
_HOLDS_CODE, _UNRESOLVED_CODE, _VIOLATED_CODE = map(VERDICTS.index, (HOLDS, UNRESOLVED, VIOLATED))


class BoundEvaluator:
    """Evaluates some bounds on some sides.

    Attributes:
        labels: The columns bound and model_aware, with a row per bound.
    """

    def __init__(self, bounds: Mapping[str, Bound], sides: Sequence[str]) -> None:
        self._sides = sides
        self._one_sided_bounds = {index: bound for index, bound in enumerate(bounds.values()) if depends_on_side(bound)}
        self._symmetric_bounds = {
            index: bound for index, bound in enumerate(bounds.values()) if index not in self._one_sided_bounds
        }
        self.labels: Columns = {"bound": np.array(list(bounds), object), "model_aware": np.zeros(len(bounds), bool)}
        for index, bound in self._one_sided_bounds.items():
            self.labels["model_aware"][index] = is_model_aware(bound)

    def compute_log_tails(self, x: Floats) -> Floats:
        """Return each bound's log-probabilities at `x`, for one side after another."""
        log_tails = evaluate_log_tails(list(self._symmetric_bounds.values()), x)
        by_side = [np.minimum(log_tails + math.log(2), 0) if side == "both" else log_tails for side in self._sides]
        return self._add_one_sided_rows(by_side, evaluate_log_tails, x)

    def compute_quantiles(self, levels: Floats) -> Floats:
        """Return each bound's quantiles at `levels`, for one side after another."""
        divisors = [2 if side == "both" else 1 for side in self._sides]
        bounds = list(self._symmetric_bounds.values())
        quantiles = {divisor: evaluate_quantiles(bounds, levels / divisor) for divisor in set(divisors)}
        return self._add_one_sided_rows([quantiles[divisor] for divisor in divisors], evaluate_quantiles, levels)

    def _add_one_sided_rows(
        self, symmetric_by_side: Sequence[Floats], evaluate: Callable[[Sequence[Bound], Floats], Floats], points: Floats
    ) -> Floats:
        values = np.empty((len(self.labels["bound"]), len(self._sides) * len(points)))
        values[list(self._symmetric_bounds)] = np.concatenate(symmetric_by_side, axis=1)
        for index, bound in self._one_sided_bounds.items():
            values[index] = evaluate([select_side(bound, side) for side in self._sides], points).ravel()
        return values


@dataclass(frozen=True)
class Checks:
    """The verdict on each bound at each point.

    Attributes:
        bounds: The columns bound and model_aware.
        points: The columns side, x and, after a rare-event extension, approximate.
        log_bound: The bounds' values, with a row per bound and a column per point.
        codes: Indices into `VERDICTS`, of the same shape.
    """

    bounds: Columns
    points: Columns
    log_bound: Floats
    codes: np.ndarray

    @classmethod
    def from_limits(cls, bounds: Columns, points: Columns, log_bound: Floats, lower: Floats, upper: Floats) -> Self:
        """A bound is violated if it lies below the band from `lower` to `upper`, and holds if it lies above it."""
        with np.errstate(divide="ignore"):
            codes = np.where(np.log(upper) <= log_bound, _HOLDS_CODE, _UNRESOLVED_CODE)
            codes[np.log(lower) > log_bound] = _VIOLATED_CODE
        return cls(bounds, points, log_bound, codes)

    @classmethod
    def from_columns(cls, columns: Columns) -> Self:
        """Invert `to_columns`, for at least one bound. Stores of release 0.1.0 have no column model_aware."""
        matrices = {name: column.reshape(len(set(columns["bound"])), -1) for name, column in columns.items()}
        return cls(
            {name: matrices[name][:, 0] for name in ("bound", "model_aware") if name in matrices},
            {name: matrices[name][0] for name in ("side", "x", "approximate") if name in matrices},
            matrices["log_bound"],
            (matrices["verdict"][..., None] == _VERDICT_NAMES).argmax(axis=-1),
        )

    @property
    def has_violation(self) -> bool:
        return bool((self.codes == _VIOLATED_CODE).any())

    def to_columns(self) -> Columns:
        labels = _cross_labels(self.bounds, self.points)
        log_bound = self.log_bound.ravel()
        return (
            {name: labels[name] for name in ("side", "x", "bound")}
            | {"log_bound": log_bound, "verdict": _VERDICT_NAMES.take(self.codes.ravel()), "vacuous": log_bound >= 0}
            | _select_flags(labels)
        )

    def summarise(self) -> Columns:
        """Return for each bound the worst verdict, the confirmed range and the count of each verdict.

        Every point up to x = holds_up_to holds, and checked_down_to is the value of the bound there, on the side where
        it is largest. Both are NaN if the first point does not hold. If the points mark approximate bands, approximate
        says whether that range relies on one.
        """
        x, codes = self.points["x"], self.codes
        is_confirmed = x < np.where(codes == _HOLDS_CODE, np.inf, x).min(axis=1, keepdims=True)
        holds_up_to = np.fmax.reduce(np.where(is_confirmed, x, np.nan), axis=1)
        summary = {
            "bound": self.bounds["bound"],
            "verdict": _VERDICT_NAMES.take(codes.max(axis=1)),
            "holds_up_to": holds_up_to,
            **dict(zip(VERDICTS, (codes == np.arange(len(VERDICTS))[:, None, None]).sum(axis=2), strict=True)),
            "checked_down_to": np.exp(
                np.fmax.reduce(np.where(x == holds_up_to[:, None], self.log_bound, np.nan), axis=1)
            ),
        } | _select_flags(self.bounds)
        if "approximate" in self.points:
            summary["approximate"] = (self.points["approximate"] & is_confirmed).any(axis=1)
        return summary


def measure_tightness(bounds: Columns, quantiles: Columns, bound_quantiles: Floats) -> Columns:
    """Return the ratio of each bound's quantile to `quantiles` (columns side, level, estimate, lower, upper, truth)."""
    divisors = np.array([quantiles[name] for name in ("estimate", "upper", "lower")])[:, None]
    with np.errstate(invalid="ignore"):
        ratio, lower, upper = bound_quantiles / np.where(divisors > 0, divisors, np.nan)
    upper[:, quantiles["lower"] <= 0] = np.inf
    labels = _cross_labels(bounds, {name: quantiles[name] for name in quantiles.keys() - {"lower", "upper"}})
    matrices = {"bound_quantile": bound_quantiles, "ratio": ratio, "lower": lower, "upper": upper}
    return (
        {name: labels[name] for name in ("side", "level", "bound")}
        | {"quantile": labels["estimate"]}
        | {name: matrix.ravel() for name, matrix in matrices.items()}
        | {"truth": labels["truth"]}
        | _select_flags(labels)
    )


def _cross_labels(bounds: Columns, points: Columns) -> Columns:
    """Return the columns of both tables, with a row for each bound and point."""
    bound_count, point_count = len(bounds["bound"]), len(points["side"])
    return {name: column.repeat(point_count) for name, column in bounds.items()} | {
        name: column[None].repeat(bound_count, axis=0).ravel() for name, column in points.items()
    }


def _select_flags(columns: Columns) -> Columns:
    return {name: columns[name] for name in ("model_aware", "approximate") if name in columns}
