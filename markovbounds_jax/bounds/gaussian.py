"""Bounds for noise that is Gaussian, or a Lipschitz image of a Gaussian vector."""

import math
from functools import cache

import numpy as np
from scipy.special import erfcx, log_ndtr, ndtri_exp

from markovbounds_jax.arguments import Floats, check_float
from markovbounds_jax.bounds.base import Bound, Constant, Formula, NotApplicable
from markovbounds_jax.bounds.laws.unit import UnitLaw
from markovbounds_jax.bounds.noise_constants import Envelope
from markovbounds_jax.bounds.step_constants import StepConstants


def require_sigma(name: str, law: Envelope | UnitLaw) -> float:
    """Return `law.sigma`, or raise `NotApplicable` if it is infinite. `name` is "start" or "noise"."""
    if law.sigma == math.inf:
        raise NotApplicable(f"the {name} is not known to be Gaussian or a Lipschitz image of a Gaussian")
    return law.sigma


def _compute_normal_hazard(z: Floats) -> Floats:
    """Return phi(z) / (1 - Phi(z)), which equals E[Z | Z > z]."""
    return math.sqrt(2 / math.pi) / erfcx(z / math.sqrt(2))


@cache
def _tabulate_hazard_inverse() -> tuple[Floats, Floats]:
    """Return the log-hazard and asinh(z) on a grid of z. Beyond z = 1e5 one is linear in the other."""
    arcsinh_z = np.append(np.linspace(-4, 12, 8001), 350)
    return np.log(_compute_normal_hazard(np.sinh(arcsinh_z))), arcsinh_z


class ConvexOrder(Formula):
    """The best tail bound for an S that N(0, v) dominates in convex order.

    Markov's inequality for (S - sqrt(v) z)+ gives P(S >= sqrt(v) E[Z | Z > z]) <= P(Z > z) for every real z. The
    plain normal tail P(Z > x / sqrt(v)) would be false around the mean.
    """

    def __init__(self, v: float) -> None:
        self.v = check_float("v", v, greater_than=0)

    def _compute_log_tail(self, x: Floats) -> Floats:
        y = np.minimum(np.maximum(x / math.sqrt(self.v), 1e-100), 1e150)
        z = np.sinh(np.interp(np.log(y), *_tabulate_hazard_inverse()))
        # The log-hazard is concave, so a Newton step ends below the root, where the bound is valid.
        hazard = _compute_normal_hazard(z)
        z += np.log(y / hazard) * np.where(z < 1e3, 1 / (hazard - z), z)
        return log_ndtr(-z)

    def _compute_deviation(self, u: Floats) -> Floats:
        return math.sqrt(self.v) * _compute_normal_hazard(-ndtri_exp(-u))

    def _compute_log_mgf(self, s: Floats) -> Floats:
        return s * s * self.v / 2


def build_whole_path(steps: StepConstants, lipschitz: float, path_variance: float) -> Bound:
    """Build the bound for f as one Lipschitz function of all the standard normals of a path.

    Args:
        steps: The constants, of which only the scales of the start and the noise are read.
        lipschitz: The Lipschitz constant of f in the largest change of any coordinate of any x[t].
        path_variance: The largest squared Lipschitz constant of such a coordinate in the normals.
    """
    max_gain = 1.0 if steps.gain is None else float(steps.gain[1:].max(initial=0))
    scale = max(steps.start.scale, steps.noise.scale * max_gain)
    if scale and not 1e-100 < scale < 1e100:  # `path_variance` may have underflowed or overflowed
        raise NotApplicable(f"the scale of the start or the noise, {scale:.3g}, is outside 1e-100..1e100; change units")
    if not (lipschitz and path_variance):
        return Constant()
    v = lipschitz * lipschitz * path_variance
    if v == math.inf:
        raise NotApplicable("the variance of x[t] overflows: the steps expand distances over the whole path")
    return ConvexOrder(v)
