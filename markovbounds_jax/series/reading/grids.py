"""From times to positions on a regular grid. An absent time keeps its position, so that gaps keep their phase."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

import numpy as np
import pandas as pd

from markovbounds_jax.arguments import Floats
from markovbounds_jax.series.reading.calendars import (
    ALL_WEEKDAYS,
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    Calendar,
    FixedStepCalendar,
    MonthlyCalendar,
    NumericCalendar,
    get_slot_in_week,
)
from markovbounds_jax.series.reading.dates import Timestamps

STEP_TOLERANCE = 0.3  # the largest distance of a time from the grid, in steps
MAX_TYPICAL_STEP_COUNT = 3  # between consecutive rows; a finer grid would be mostly gaps
MAX_TIMES_PER_MONTH = 6
MIN_EXACT_DAY_OCCUPANCY = 0.75
BUSINESS_WEEKDAYS = "1111100"
ROLL_DIRECTIONS: Final = ("forward", "backward")
MIN_DAYS_TO_CLOSE_WEEKDAY = 17.5
MIN_DAYS_TO_CLOSE_HOUR = 4
MIN_LOCAL_TIME_DEVIANCE = 6  # times the square root of the steps in a day
DIVISORS_OF_60 = np.array([1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30])
ROUND_STEPS = np.concatenate(
    [SECOND * DIVISORS_OF_60, MINUTE * DIVISORS_OF_60, HOUR * np.array([1, 2, 3, 4, 6, 8, 12]), DAY * np.arange(1, 367)]
)


@dataclass(frozen=True, eq=False)
class Grid:
    """A calendar, each row's position on it (-1 at a closed time), and the rows' mean distance from it in its unit."""

    calendar: Calendar
    positions: np.ndarray
    mean_error: float = 0.0

    @cached_property
    def occupancy(self) -> float:
        """The fraction of the positions that have a row, times the fraction of the rows that are not repeats."""
        positions = self.positions[self.positions >= 0]
        occupied_count = len(_find_unique(positions)[0])
        return occupied_count * (occupied_count / len(positions)) / (positions.max() + 1)


def fit_numeric_grid(times: Floats, *, is_in_years: bool) -> Grid | None:
    """Return the grid of plain numbers, or None if they are irregular."""
    unique_times, indices = _find_unique(times)
    offsets = unique_times - unique_times[0]
    for spacing in _list_spacings(unique_times):
        if (positions := _count_steps(unique_times, spacing)) is not None:
            is_exact = np.allclose(offsets, positions * spacing, rtol=1e-9, atol=0)
            step = spacing if is_exact else offsets[-1] / positions[-1]
            errors = offsets - step * positions
            if np.ptp(errors) <= 2 * STEP_TOLERANCE * step:
                calendar = NumericCalendar(float(unique_times[0]), float(step), is_in_years)
                return Grid(calendar, positions[indices], 0.0 if is_exact else np.abs(errors).mean())
    return None


def fit_timestamp_grid(timestamps: Timestamps, values: Floats) -> Grid | None:
    """Return the grid that fits best, or None if the times are irregular. `values` has a row for each time."""
    has_value = np.asarray(~np.isnan(values).all(axis=1))
    local_grid = _fit_fixed_step_grid(timestamps, has_value, is_utc=False)
    monthly_grid = _fit_monthly_grid(timestamps.local)
    if local_grid and monthly_grid and _has_weekday_rule(monthly_grid) and not local_grid.mean_error:
        # A few steps of exactly 13 weeks also fit a rule such as the second Monday of each quarter.
        monthly_grid = monthly_grid if monthly_grid.occupancy > local_grid.occupancy else None
    # Calendar months are the likelier origin of times that both grids approximate.
    if monthly_grid and (
        not local_grid
        or monthly_grid.occupancy > local_grid.occupancy
        or (monthly_grid.occupancy == local_grid.occupancy and monthly_grid.mean_error <= 2 * local_grid.mean_error)
    ):
        return monthly_grid
    utc_grid = None if timestamps.utc is None else _fit_fixed_step_grid(timestamps, has_value, is_utc=True)
    if not (utc_grid and isinstance(utc_grid.calendar, FixedStepCalendar) and utc_grid.calendar.step < DAY):
        return local_grid
    if local_grid and _is_on_local_time(timestamps, values, utc_grid.calendar.step):
        return local_grid
    return max(filter(None, [utc_grid, local_grid]), key=lambda grid: (grid.occupancy, -grid.mean_error))


def _is_on_local_time(timestamps: Timestamps, values: Floats, step: int) -> bool:
    """Whether a daily profile in local time fits the values significantly better than one in UTC."""
    assert timestamps.utc is not None
    if not np.ptp(timestamps.local - timestamps.utc):
        return False
    order = np.argsort(timestamps.utc)
    frame = pd.DataFrame(values[order])
    deviations = frame - frame.rolling(max(2, DAY // step), min_periods=1, center=True).mean()
    utc_squares, local_squares = (
        (deviations - deviations.groupby(times[order].view(np.int64) % DAY // step).transform("mean")).pow(2).sum()
        for times in (timestamps.utc, timestamps.local)
    )
    deviance = frame.count() * (np.log(utc_squares + 1e-300) - np.log(local_squares + 1e-300))
    return bool(deviance.sum() > MIN_LOCAL_TIME_DEVIANCE * np.sqrt(DAY / step))


def _find_unique(times: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """`np.unique` with the inverse indices, without sorting times that already increase."""
    return (times, slice(None)) if (times[1:] > times[:-1]).all() else np.unique(times, return_inverse=True)


def _list_spacings(unique_times: np.ndarray) -> list[float]:
    """Return candidate steps: the median spacing, the lowest decile and the minimum, since gaps inflate the median."""
    spacings = np.sort(np.diff(unique_times))
    candidates = [spacings[(len(spacings) - 1) // divisor] for divisor in (2, 10, len(spacings)) if spacings.size]
    return [step for step in candidates if step * (MAX_TYPICAL_STEP_COUNT + STEP_TOLERANCE) >= candidates[0]]


def _count_steps(unique_times: np.ndarray, step: float) -> np.ndarray | None:
    """Return the positions, or None unless every spacing is close to a positive multiple of `step`."""
    spacings = np.diff(unique_times) / step
    step_counts = spacings.round()
    if step_counts.min() < 1 or np.abs(spacings - step_counts).max() > STEP_TOLERANCE:
        return None
    return np.append(0, step_counts.astype(np.int64).cumsum())


def _fit_monthly_grid(times: np.ndarray) -> Grid | None:
    """Fit one time in every few months, or several in each month."""
    unique_times, indices = _find_unique(times)
    if unique_times[-1] - unique_times[0] < (len(unique_times) - 2) * np.timedelta64(28 // MAX_TIMES_PER_MONTH, "D"):
        return None
    days = unique_times.astype("M8[D]")
    if grid := _fit_exact_days(days):
        return replace(grid, positions=grid.positions[indices])
    months = days.astype("M8[M]")
    month_lengths = (months + np.timedelta64(1, "M")).astype("M8[D]") - months
    fractional_months = months.view(np.int64) + ((days - months).view(np.int64) + 0.5) / month_lengths.view(np.int64)
    for spacing in _list_spacings(fractional_months):
        slot_count = round(1 / max(spacing, 0.01)) or 1
        month_step = round(spacing) or 1
        steps = fractional_months * slot_count / month_step
        offset = np.angle(np.exp(2j * np.pi * steps).sum()) / (2 * np.pi)  # the circular mean
        nominal_steps = np.round(steps - offset) + offset
        is_regular = np.abs(steps - nominal_steps).max() <= STEP_TOLERANCE and np.diff(nominal_steps).min() > 0
        if not is_regular or slot_count > MAX_TIMES_PER_MONTH:
            continue
        # A time near a month boundary may be the end of one month or the start of the next, so try both.
        shifts = np.array([-STEP_TOLERANCE, STEP_TOLERANCE]) / month_step
        grids = [
            grid for shift in shifts for grid in _fit_days_of_month(days, nominal_steps + shift, month_step, slot_count)
        ]
        grid = min(grids, key=lambda grid: (grid.mean_error, _has_weekday_rule(grid)), default=None)
        return grid and replace(grid, positions=grid.positions[indices])
    return None


def _fit_exact_days(days: np.ndarray) -> Grid | None:
    """Fit several days that recur in each month, which may be unevenly spaced, such as the 1st and the 20th."""
    dates = pd.DatetimeIndex(days)
    months = days.astype("M8[M]")
    for day_numbers in (dates.day, np.where(dates.is_month_end, 31, dates.day)):
        slot_days, slots, counts = np.unique(day_numbers, return_inverse=True, return_counts=True)
        if 1 < len(slot_days) <= min(MAX_TIMES_PER_MONTH, len(days) // 3):
            calendar = MonthlyCalendar(months[0], 1, tuple(slot_days.tolist()), int(slots[0]))
            grid = Grid(calendar, (months - months[0]).view(np.int64) * len(slot_days) + slots - slots[0])
            if min(grid.occupancy, counts.min() / counts.max()) >= MIN_EXACT_DAY_OCCUPANCY:
                return grid
    return None


def _has_weekday_rule(grid: Grid) -> bool:
    return isinstance(grid.calendar, MonthlyCalendar) and grid.calendar.weekmask != ALL_WEEKDAYS


def _list_weekday_rules(days: np.ndarray, calendar: MonthlyCalendar) -> list[MonthlyCalendar]:
    """Return `calendar`, and its variants on business days or on one weekday if all of `days` are."""
    weekmasks = [BUSINESS_WEEKDAYS, *("0" * index + "1" + "0" * (6 - index) for index in range(7))]
    weekmasks = [weekmask for weekmask in weekmasks if np.is_busday(days, weekmask).all()]
    return [calendar, *(replace(calendar, weekmask=mask, roll=roll) for mask in weekmasks for roll in ROLL_DIRECTIONS)]


def _fit_days_of_month(days: np.ndarray, nominal_steps: Floats, month_step: int, slot_count: int) -> Iterator[Grid]:
    """Give each slot the day of least absolute error; the latest of equals, so that month ends stay month ends."""
    months = np.floor(nominal_steps * month_step / slot_count).astype(np.int64).astype("M8[M]")
    steps = np.floor(nominal_steps).astype(np.int64)
    slots = steps % slot_count
    candidates = np.arange(31, 0, -1)
    for calendar in _list_weekday_rules(days, MonthlyCalendar(months[0], month_step, (), int(slots[0]))):
        errors = np.abs((calendar.get_dates(months[:, None], candidates[None]) - days[:, None]).view(np.int64))
        slot_errors = np.array([errors[slots == slot].sum(axis=0) for slot in range(slot_count)])
        slot_days = tuple(candidates[slot_errors.argmin(axis=1)].tolist())
        if np.all(np.diff(slot_days) > 0):
            mean_error = DAY * slot_errors.min(axis=1).sum() / len(days)
            yield Grid(replace(calendar, days=slot_days), steps - steps[0], mean_error)


def _fit_step(unique_times: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Return the step and the positions. A round step is preferred, unless the times drift away from it."""
    for spacing in _list_spacings(unique_times):
        round_step = ROUND_STEPS[np.abs(np.log(ROUND_STEPS / spacing)).argmin()]
        step = int(round_step if abs(round_step / spacing - 1) < 0.05 else spacing)
        if (positions := _count_steps(unique_times, step)) is None:
            continue
        mean_step = round(np.ptp(unique_times) / positions[-1])
        error_range, detrended_range = (np.ptp(unique_times - size * positions) for size in (step, mean_step))
        if error_range <= min(2 * STEP_TOLERANCE * step, 3 * detrended_range):
            return step, positions
        if detrended_range <= 2 * STEP_TOLERANCE * step:
            return mean_step, positions
    return None


def _fit_fixed_step_grid(timestamps: Timestamps, has_value: np.ndarray, *, is_utc: bool) -> Grid | None:
    times = timestamps.utc if is_utc and timestamps.utc is not None else timestamps.local
    unique_times, indices = _find_unique(times.view(np.int64))
    if (fitted := _fit_step(unique_times)) is None:
        days = times.astype("M8[D]").astype("M8[us]")  # Daily readings may be taken at any time of day.
        if is_utc or len(np.unique(days)) < len(unique_times) or (days == times).all():
            return None
        return _fit_fixed_step_grid(Timestamps(days, None, timestamps.zone), has_value, is_utc=False)
    step, positions = fitted
    origins = unique_times - step * positions
    origin = int(np.quantile(origins[-99:], 0.5, method="lower"))  # Forecasts continue from the last rows.
    positions = positions[indices]
    open_mask = None
    if DAY % step == 0 and step >= MINUTE and not is_utc:
        slots = get_slot_in_week(np.datetime64(origin, "us"), step) + positions
        open_mask = _find_open_slots(slots[has_value], DAY // step)
    if open_mask is not None:
        ranks = np.cumsum(open_mask) - open_mask.ravel()
        weeks, slots = np.divmod(slots, open_mask.size)
        positions = weeks * open_mask.sum() + ranks[slots]
        positions = np.where(open_mask.flat[slots], positions - positions.min(), -1)
    calendar = FixedStepCalendar(np.datetime64(origin, "us"), step, open_mask, timestamps.zone, is_utc)
    return Grid(calendar, positions, float(np.abs(origins - origin).mean()))


def _find_open_slots(slots: np.ndarray, steps_per_day: int) -> np.ndarray | None:
    """Return (7, steps_per_day), or None if all are open. A weekday or an hour that never has a value is closed."""
    has_value = np.bincount(slots % (7 * steps_per_day), minlength=7 * steps_per_day).reshape(7, steps_per_day) > 0
    day_count = np.ptp(slots) / steps_per_day
    open_days = has_value.any(axis=1) | (day_count < MIN_DAYS_TO_CLOSE_WEEKDAY)
    open_hours = has_value.any(axis=0) | (day_count < MIN_DAYS_TO_CLOSE_HOUR)
    return None if open_days.all() and open_hours.all() else np.outer(open_days, open_hours)


def is_dst_fold(repeated_times: pd.DatetimeIndex) -> bool:
    """Whether the end of daylight saving time explains repeated local times: an early hour on one Sunday a year."""
    times = repeated_times
    is_plausible = times.month.isin((3, 4, 9, 10, 11)) & (times.hour <= 3) & (times.day_of_week == 6)
    day_count = times.normalize().nunique()
    return (
        bool(is_plausible.all()) and times.floor("h").nunique() <= 2 * day_count and day_count == times.year.nunique()
    )
