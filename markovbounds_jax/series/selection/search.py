"""The default period selection, from the Bayes factor of each candidate and the cycles of the calendar."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from markovbounds_jax.arguments import Floats
from markovbounds_jax.series.autoregression import find_complete_windows
from markovbounds_jax.series.selection.evidence import (
    FORMS,
    LEVELS,
    LEVELS_AND_SLOPES,
    MAX_LAG_COUNT,
    ONE_HARMONIC,
    SLOPES,
    Design,
    Regressions,
    build_design,
    fit_all_weightings,
    fit_regressions,
)
from markovbounds_jax.series.selection.linear_algebra import compute_residuals

MAX_PERIOD = 20_160
DEFAULT_MAX_PERIOD = 400  # the calendar's cycles may be longer
COMMON_CYCLES = (4, 5, 7, 12, 24, 48, 52, 96, 144, 168, 288, 336, 365, 672, 1440)  # expected of an undated series

# The log Bayes factor that a period must reach. It grows with the length from REFERENCE_LENGTH on, so that the false
# positive rate tends to zero.
CALENDAR_CYCLE_THRESHOLD = 3.5
COMMON_CYCLE_THRESHOLD = 5.0
UNEXPECTED_PERIOD_THRESHOLD = 6.0  # plus log(period)
LEADING_CYCLE_THRESHOLD = 1.0  # of a calendar cycle against a divisor with lower odds
REFERENCE_LENGTH = 200
VARIANCE_THRESHOLD_INCREMENT = 1.5  # the variance is a second test of each period
MIN_VARIANCE_PAIR_COUNT = 20

MIN_G = 10.0  # weak effects in many phases indicate misspecification more often than a period
BASELINE_LAG_BREAKPOINTS = (7, 20, 40)  # the expected periods from which the baseline gains a lag
FULL_THRESHOLD_CYCLE_COUNT = 8  # with fewer cycles, an expected period needs less evidence against its divisors
DECISIVE_LOG_ODDS = 10.0
MIN_POSITIVE_LOG_ODDS = 1e-3
SHORT_PERIODS = (2, 3, 4)  # the baseline's lags can reproduce any pattern of these
PATTERN_PENALTY = 2.5  # in log likelihood, for each regressor
SLOW_CYCLE_RATIO = 30
YEAR_LENGTHS_IN_DAYS = range(358, 373)

IS_HARMONIC_FORM = np.array(FORMS) >= ONE_HARMONIC
IS_SLOPE_FORM = np.isin(FORMS, (SLOPES, LEVELS_AND_SLOPES))


class PeriodSearch(NamedTuple):
    """The increasing candidates, the log odds of each against no period, and the selected period."""

    periods: np.ndarray
    log_odds: Floats
    period: int


def list_candidates(n: int, cycles: tuple[int, ...] | None, max_period: int | None = None) -> np.ndarray:
    """Return every period that fits three times in `n` steps, and the calendar's cycles that fit twice."""
    expected = np.array(COMMON_CYCLES if cycles is None else cycles, int)
    longest = min(DEFAULT_MAX_PERIOD, n // 3) if max_period is None else min(max_period, n // 2)
    return np.union1d(np.arange(1, longest + 1), expected[expected <= min(n // 2, max_period or MAX_PERIOD)])


def search_period(values: Floats, periods: np.ndarray, cycles: tuple[int, ...] | None) -> PeriodSearch:
    """Select a period.

    Args:
        values: (n, dimension).
        periods: The increasing candidates, from 1.
        cycles: The periods that the calendar suggests, or None if the time unit is unknown.
    """
    candidates = _Candidates(build_design(values, periods[-1]), periods, cycles, len(values))
    log_odds = candidates.log_odds.copy()
    index = candidates.resolve_multiples(int(log_odds.argmax()))
    if (pattern := candidates.find_short_pattern()) and not candidates.overrides_pattern(index, pattern):
        index = pattern
        log_odds[index] = max(log_odds[index], MIN_POSITIVE_LOG_ODDS)
    if index == 0 and (variance_margins := candidates.compute_variance_margins()).max() > 0:
        index = int(variance_margins.argmax())
        log_odds = np.maximum(log_odds, variance_margins)
    return PeriodSearch(periods, log_odds, int(periods[index]))


@dataclass(frozen=True)
class _Candidates:
    """The evidence for each candidate. Every array has an entry for each of `periods`."""

    design: Design
    periods: np.ndarray
    cycles: tuple[int, ...] | None
    n: int

    @cached_property
    def is_expected(self) -> np.ndarray:
        return np.isin(self.periods, COMMON_CYCLES if self.cycles is None else self.cycles)

    @cached_property
    def thresholds(self) -> Floats:
        expected = COMMON_CYCLE_THRESHOLD if self.cycles is None else CALENDAR_CYCLE_THRESHOLD
        thresholds = np.where(self.is_expected, expected, UNEXPECTED_PERIOD_THRESHOLD + np.log(self.periods))
        return thresholds + np.log(max(1, self.n / REFERENCE_LENGTH)) / 2

    @cached_property
    def min_g(self) -> Floats:
        return np.where(IS_HARMONIC_FORM | (self.is_expected[:, None] & ~IS_SLOPE_FORM), 0.0, MIN_G)

    @cached_property
    def regressions(self) -> list[Regressions]:
        return fit_all_weightings(self.design, self.periods)

    def compute_log_bayes_factors(self, null_index: int = 0) -> Floats:
        """Return (lags, periods, forms), the maximum over the weightings."""
        unweighted, *robust = (fits.compute_log_bayes_factors(self.min_g, null_index) for fits in self.regressions)
        # Score the slope forms with robust weights only: a high-leverage outlier inflates their Bayes factor.
        # The level forms also need the unweighted fit, since robust weights suppress a seasonal spike.
        return np.max([np.where(IS_SLOPE_FORM, -np.inf, unweighted), *robust], axis=0)

    @cached_property
    def log_bayes_factors(self) -> Floats:
        return self.compute_log_bayes_factors()

    @cached_property
    def scores(self) -> Floats:
        """The best form's log Bayes factor against the one-lag baseline, on which candidates are compared."""
        return self.log_bayes_factors[0].max(axis=-1)

    @cached_property
    def baseline_indices(self) -> np.ndarray:
        """Lags can reproduce a short season, so one that is expected is tested against fewer of them."""
        indices = np.where(self.is_expected, np.digitize(self.periods, BASELINE_LAG_BREAKPOINTS), MAX_LAG_COUNT)
        return indices.clip(max=len(self.log_bayes_factors) - 1)

    @cached_property
    def margins(self) -> Floats:
        """The log Bayes factor against each candidate's own baseline, less its threshold."""
        # Harmonics also fit a stochastic cycle, so they pay a penalty that falls with the number of cycles.
        if self.cycles is None:
            harmonic_penalty = np.clip(self.periods / 3, 8, 40)
        else:
            harmonic_penalty = np.where(self.is_expected, np.clip(self.periods / 6, 4, 9), np.inf)
        penalties = np.where(IS_HARMONIC_FORM, (harmonic_penalty * self.periods / self.n)[:, None], 0)
        factors = self.log_bayes_factors[self.baseline_indices, np.arange(len(self.periods))]
        return (factors - penalties).max(axis=-1) - self.thresholds

    @cached_property
    def log_odds(self) -> Floats:
        """The log odds against no period, which are positive only where the margin is."""
        periods = self.periods
        log_odds = np.where(
            self.margins > 0, np.maximum(self.scores - self.thresholds, MIN_POSITIVE_LOG_ODDS), self.margins
        )
        log_odds[0] = 0
        # The lag tracks a slow cycle from step to step, so a decisive week ranks above the year.
        for index in np.flatnonzero(self.is_expected & (log_odds > DECISIVE_LOG_ODDS))[:1]:
            is_separate_cycle = (periods % periods[index] > 0) | np.isin(periods, YEAR_LENGTHS_IN_DAYS)
            is_slow = is_separate_cycle & (periods > SLOW_CYCLE_RATIO * periods[index])
            log_odds[is_slow] = np.minimum(log_odds[is_slow], log_odds[index] - 1)
        return log_odds

    def compute_variance_margins(self) -> Floats:
        """Test for a season in the noise scale: a level in each phase of the root absolute baseline residuals."""
        table, times, _, dimension = self.design
        magnitudes = np.full((times[-1] + 1, dimension), np.nan)
        magnitudes[times] = np.sqrt(np.abs(compute_residuals(table, len(table) - dimension))).T
        if find_complete_windows(magnitudes, 2).sum() < MIN_VARIANCE_PAIR_COUNT * dimension:
            return -self.thresholds
        regressions = fit_regressions(build_design(magnitudes, self.periods[-1]), self.periods)
        log_bayes_factors = regressions.compute_log_bayes_factors(self.min_g)[-1, :, LEVELS]
        return log_bayes_factors - self.thresholds - VARIANCE_THRESHOLD_INCREMENT

    def resolve_multiples(self, best: int) -> int:
        """Decide between the candidate at index `best` and its divisors or expected multiples, by nested tests."""
        periods, scores = self.periods, self.scores
        if best and self.is_expected[best]:
            divisors = np.flatnonzero((periods[best] % periods == 0) & (self.margins > 0) & (scores > scores[best]))
            ranked = divisors[np.argsort(-scores[divisors])].tolist()
            best = next((index for index in ranked if not self._improves_on(best, index)), best)
        if best and not self.is_expected[best]:
            multiples = np.flatnonzero(self.is_expected & (periods % periods[best] == 0))
            best = next((index for index in multiples[:1].tolist() if self._improves_on(index, best)), best)
        return best

    def find_short_pattern(self) -> int:
        """Return the index of a short period whose phase means alone fit better than the baseline's lags, or 0."""
        table, times, trend_count, dimension = self.design

        def score_regressors(regressors: np.ndarray) -> float:
            variables = np.vstack([table[:trend_count], regressors, table[-dimension:]])
            squares = np.square(compute_residuals(variables, len(variables) - dimension)).sum(axis=1)
            return -(len(times) / 2 * np.log(squares) + PATTERN_PENALTY * len(regressors)).sum()

        lag_score = score_regressors(table[trend_count:-dimension])
        scores = {0: max(lag_score, score_regressors(table[:0]) + DECISIVE_LOG_ODDS)}
        for index in np.flatnonzero(np.isin(self.periods, SHORT_PERIODS)).tolist():
            period = self.periods[index]
            scores[index] = score_regressors(times[None] % period == np.arange(1, period)[:, None])
        return max(scores, key=scores.__getitem__)

    def overrides_pattern(self, best: int, pattern: int) -> bool:
        """Whether the candidate at index `best` is preferred to the short period at index `pattern`."""
        if self.periods[best] % self.periods[pattern] == 0:
            return self._improves_on(best, pattern, is_pattern=True)
        return bool(self.log_odds[best] > DECISIVE_LOG_ODDS and self.periods[pattern] % self.periods[best])

    def _improves_on(self, multiple: int, divisor: int, *, is_pattern: bool = False) -> bool:
        # A form that misspecifies the divisor would favour the multiple, so use its best form and the full one.
        forms = [int(self.log_bayes_factors[0, divisor, ~IS_HARMONIC_FORM].argmax()), LEVELS_AND_SLOPES]
        forms += [LEVELS] * is_pattern  # A pattern is selected for its phase means.
        factors = self.compute_log_bayes_factors(divisor)[self.baseline_indices[multiple], multiple, forms]
        discount = min(1, self.n / self.periods[multiple] / FULL_THRESHOLD_CYCLE_COUNT) ** 2
        threshold = (1 if is_pattern else discount) * self.thresholds[multiple]
        if not is_pattern and self.cycles and self.log_odds[multiple] > self.log_odds[divisor]:
            threshold = min(threshold, LEADING_CYCLE_THRESHOLD)
        return bool(factors.max() > threshold)
