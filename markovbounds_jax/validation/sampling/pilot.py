"""The pilot run, on a stream of its own, which fixes the histogram's bins, the default thresholds and the precision.

Nothing here depends on the number of replications, so a run can be extended later.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from markovbounds_jax.arguments import Floats, require_finite
from markovbounds_jax.chains.draws import TRUNCATION_PROBABILITY
from markovbounds_jax.engine.blocks import Layout
from markovbounds_jax.engine.layouts import MAX_SHORT_PATH_STEPS, select_power_of_two_layout
from markovbounds_jax.engine.runs import Run, Stream, collect_concurrently
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.functionals.base import find_weights
from markovbounds_jax.validation.sampling.histogram import HistogramSummary

_SHORT_PATH_COUNT = 128
_LONG_PATH_COUNT = 16
_MAX_FLOAT32_ROUNDING = 5e-4  # of the scale: about the sampling error of a quantile from 1e8 paths
_MAX_TRUNCATION_PROBABILITY = 1e-5
# Float32 has little range beyond these scales, and a rare path could overflow where the pilot's did not.
_MIN_FLOAT32_SCALE = 1e-12
_MAX_FLOAT32_SCALE = 1e12
_FLOAT64_ROUNDING_RATIO = 2.0**-24  # 29 more bits than float32, of which 5 are kept as a margin
_RELATIVE_RESOLUTION = 64 * float(np.finfo(np.float64).eps)
_SPREAD_LEVEL = 0.05

# In scales: equal steps up to 6, then geometric ones.
_NEAR_THRESHOLDS = 0.15 * np.arange(1, 41)
_LIGHT_TAIL_THRESHOLDS = np.concatenate([_NEAR_THRESHOLDS, np.geomspace(6, 40, 11)[1:]])
_HEAVY_TAIL_THRESHOLDS = np.concatenate([_NEAR_THRESHOLDS, np.geomspace(6, 1e4, 11)[1:]])


@dataclass(frozen=True)
class PilotResult:
    """What the pilot fixed.

    Attributes:
        centre: A typical value of f.
        scale: Its typical spread, to two digits.
        dtype: The precision of the main run.
        rounding: The allowance for rounding in one value of f within a few scales of the centre.
        truncation_probability: The probability that a path holds a draw too extreme for the sampler to resolve.
        heavy_tailed: Whether the start or the noise lacks some moment.
    """

    centre: float
    scale: float
    dtype: str
    rounding: float
    truncation_probability: float
    heavy_tailed: bool

    @classmethod
    def from_values(cls, job: ValuesJob, values_float64: Floats, values_float32: Floats, precision: str) -> PilotResult:
        """Compare the same paths in both precisions. With `precision="auto"`, keep float32 if they agree.

        Raises:
            NonFiniteError: A path overflowed in float64.
        """
        require_finite(values_float64)
        ordered = np.sort(values_float64)
        scale = _estimate_spread(ordered) or _estimate_step_spread(job) or abs(float(values_float64[0])) or 1.0
        scale = float(f"{scale:.2g}")
        centre = scale * round(float(ordered[len(ordered) // 2]) / scale, 1)
        with np.errstate(all="ignore"):
            errors = np.abs(values_float32 - values_float64) / scale
            rounding = scale * max(2 * float(errors.max()), 8 * math.sqrt(errors @ errors / len(errors)))
        step_count = job.cost.step_count
        uses_float32 = (
            precision == "auto"
            and _MIN_FLOAT32_SCALE < scale < _MAX_FLOAT32_SCALE
            and step_count * TRUNCATION_PROBABILITY["float32"] <= _MAX_TRUNCATION_PROBABILITY
            and rounding <= _MAX_FLOAT32_ROUNDING * scale
        )
        if not uses_float32:
            rounding = rounding * _FLOAT64_ROUNDING_RATIO if math.isfinite(rounding) else 1e-9 * scale
        rounding += _RELATIVE_RESOLUTION * (abs(centre) + scale)
        dtype = "float32" if uses_float32 else "float64"
        heavy_tailed = job.chain.moment_order < math.inf
        return cls(centre, scale, dtype, rounding, step_count * TRUNCATION_PROBABILITY[dtype], heavy_tailed)

    @property
    def summary(self) -> HistogramSummary:
        return HistogramSummary(np.float64(self.centre), np.float64(self.scale))

    @property
    def thresholds(self) -> Floats:
        """Fifty deviations, to four digits."""
        return _compute_thresholds(self.scale, self.heavy_tailed).copy()


@functools.lru_cache(maxsize=256)  # a scale has two digits, so most scenarios of a study repeat one
def _compute_thresholds(scale: float, is_heavy_tailed: bool) -> Floats:
    thresholds = scale * (_HEAVY_TAIL_THRESHOLDS if is_heavy_tailed else _LIGHT_TAIL_THRESHOLDS)
    return np.array([float(f"{x:.4g}") for x in thresholds.tolist()])


def count_pilot_paths(job: ValuesJob) -> int:
    """Return the size of the pilot. It is constant in each size class of n, so that a new n compiles nothing."""
    return _SHORT_PATH_COUNT if job.cost.step_count <= MAX_SHORT_PATH_STEPS else _LONG_PATH_COUNT


def run_pilot(job: ValuesJob, seed: int, precision: str, float32_layout: Layout) -> PilotResult:
    """Run the pilot of one scenario. `float32_layout` is the main run's, whose rounding the pilot then measures."""
    path_count = count_pilot_paths(job)
    float64_layout = Layout(min(path_count, select_power_of_two_layout(job, 2**20, "float64").width), 1)
    device_job = job.to_device_form()
    values_float64, values_float32 = collect_concurrently(
        [
            Run(device_job, path_count, seed, "float64", Stream.PILOT, float64_layout),
            Run(device_job, path_count, seed, "float32", Stream.PILOT, float32_layout),
        ]
    )
    return PilotResult.from_values(job, values_float64, values_float32, precision)


def _estimate_spread(ordered: Floats) -> float:
    """Return the standard deviation of sorted values, or an interquantile range if a few outliers inflate it."""
    trimmed_count = int(_SPREAD_LEVEL * len(ordered) + 0.5)
    low, high = float(ordered[trimmed_count]), float(ordered[-1 - trimmed_count])
    size = max(float(ordered[-1]) - low, low - float(ordered[0]))
    if size <= _RELATIVE_RESOLUTION * abs(low):
        return 0.0
    sd = size * float(np.std((ordered - low) / size))
    return min(sd, (high - low) / 2) or sd


def _estimate_step_spread(job: ValuesJob) -> float:
    """Return the effect of one draw: the scale where f is nearly constant, as when it reacts to rare events only."""
    if (weights := find_weights(job.chain, job.functional, job.n)) is None:
        return 0.0
    spread = float(weights.max()) * job.chain.noise.envelope.moment(1)
    return spread if math.isfinite(spread) else 0.0
