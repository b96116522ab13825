"""The result of `excess_risk_study`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from markovbounds_jax.arguments import check_floats
from markovbounds_jax.validation.excess_risk.estimates import NOT_COVERED, BoundCheck, Columns, ExcessPoint
from markovbounds_jax.validation.excess_risk.risk_bounds import format_not_applicable
from markovbounds_jax.validation.verdicts import VIOLATED
lazy from markovbounds_jax.reporting.risk_plots import plot_excess

_MIN_ETA = 1e-15  # so that the level 1 - eta is below 1


@dataclass(frozen=True, repr=False)
class ExcessStudy:
    """Excess risks by n and by fit. The fit "given" has the given period; the others are named after their rule.

    A column `x_error` is the standard error of x, and `error` that of the frame's estimate. They include the errors of
    R_n and of its infimum, which are 0 where the closed form was used.
    """

    points: tuple[ExcessPoint, ...]

    @classmethod
    def from_studies(cls, studies: Sequence[ExcessStudy]) -> ExcessStudy:
        """Join `studies`, which differ only in n, into one study sorted by n."""
        return cls(tuple(sorted((point for study in studies for point in study.points), key=lambda point: point.n)))

    @property
    def eta(self) -> float:
        """The probability with which a bound may fail."""
        return self.points[0].settings.eta

    @property
    def _bound_level(self) -> float:
        return 1 - max(self.eta, _MIN_ETA)

    @property
    def period(self) -> int:
        """The period of the fit "given"."""
        return self.points[0].settings.period

    @property
    def exact(self) -> bool:
        """Whether R_n and its infimum are in closed form."""
        return all(len(point.settings.infima) == 1 for point in self.points)

    @property
    def unconverged(self) -> int:
        """The number of paths with a fit that did not converge. They are included, with the best fits found."""
        return sum(int(point.totals.unsettled) for point in self.points)

    @functools.cached_property
    def excess(self) -> pd.DataFrame:
        """n, fit, mean, error, and the mean period with period_error."""
        return _concatenate_tables([point.estimate_means() for point in self.points])

    @functools.cached_property
    def infima(self) -> pd.DataFrame:
        """n, period, infimum, error."""
        return _concatenate_tables([point.estimate_infima() for point in self.points])

    @functools.cached_property
    def quantiles(self) -> pd.DataFrame:
        """`quantiles_at` the levels 0.5, 0.9, 0.99 and 1 - eta."""
        return self.quantiles_at(np.unique([0.5, 0.9, 0.99, self._bound_level]))

    def quantiles_at(self, levels: ArrayLike) -> pd.DataFrame:
        """Estimate quantiles of the excess risk.

        Args:
            levels: One or more levels between 0 and 1.

        Returns:
            A frame with columns n, fit, level, quantile and error. The last two are NaN for a level with fewer than
            five replications beyond it.

        Raises:
            InputError: A level is not strictly between 0 and 1.
        """
        levels = check_floats("levels", levels, greater_than=0, less_than=1).ravel()
        return _concatenate_tables([columns for point in self.points for columns in point.estimate_quantiles(levels)])

    @functools.cached_property
    def checks(self) -> pd.DataFrame:
        """n, fit, bound, value, vacuous, share (the fraction of paths above the bound), error, lower, upper, verdict.

        A bound "holds" if [lower, upper] lies below eta, and is "violated" if it lies above. A rule other than the
        bound's own penalty is "not covered" by it.
        """
        return pd.DataFrame([row for point in self.points for row in point.check_bounds()], columns=BoundCheck._fields)

    @property
    def violated(self) -> bool:
        """Whether some row of `checks` has the verdict "violated"."""
        return bool((self.checks["verdict"] == VIOLATED).any())

    @property
    def not_applicable(self) -> pd.DataFrame:
        """n, bound, reason."""
        rows = [(point.n, *item) for point in self.points for item in point.settings.not_applicable.items()]
        return pd.DataFrame(rows, columns=["n", "bound", "reason"])

    @functools.cached_property
    def rates(self) -> pd.DataFrame:
        """of ("mean" or "bound"), name, rate, error: the least-squares slope of the logarithm against log n."""
        bounds = self.checks.drop_duplicates(["n", "bound"]).assign(error=0.0)
        rows = []
        for kind, table, key, column in (("mean", self.excess, "fit", "mean"), ("bound", bounds, "bound", "value")):
            for name, group in table.groupby(key, sort=False):
                if group["n"].nunique() > 1 and (group[column] > 0).all():
                    offsets = np.log(group["n"]) - np.log(group["n"]).mean()
                    weights = offsets / (offsets @ offsets)
                    error = np.linalg.norm(weights * group["error"] / group[column])
                    rows.append((kind, name, weights @ np.log(group[column]), error))
        return pd.DataFrame(rows, columns=["of", "name", "rate", "error"])

    def plot(self, ax: Axes | None = None) -> Figure:
        """Plot each bound, and each fit's quantile at level 1 - eta, against n.

        Args:
            ax: The axes to draw on; by default those of a new figure.

        Returns:
            The figure.
        """
        return plot_excess(self, ax)

    def __repr__(self) -> str:
        first_point = self.points[0]
        plan = first_point.settings.plan
        level = self._bound_level
        quantiles = self.quantiles_at(level).rename(columns={"quantile": f"q{level:g}", "error": "q_error"})
        table = self.excess.drop(columns="period_error").merge(quantiles.drop(columns="level"))
        checks = self.checks[self.checks["verdict"] != NOT_COVERED].drop(columns=["error", "lower"])
        method = "exact" if self.exact else "from holdout paths"
        lines = [
            f"Excess risk over {first_point.replication_count:,} paths, with R_n {method}: "
            f"{plan.objective.loss}, {plan.predictor}"
        ]
        for frame in (table, checks, self.rates):
            lines += [frame.to_string(index=False, float_format="{:.4g}".format), ""] if len(frame) else []
        reasons = (line for point in self.points for line in format_not_applicable(point.settings.not_applicable))
        lines += list(dict.fromkeys(reasons))
        lines += [f"{self.unconverged:,} paths had a fit that did not converge"] if self.unconverged else []
        return "\n".join(lines).rstrip()


def _concatenate_tables(tables: list[Columns]) -> pd.DataFrame:
    return pd.concat([pd.DataFrame(columns) for columns in tables], ignore_index=True)
