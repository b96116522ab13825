"""The constants of a noise law that the inequalities need."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import (
    check_float,
    check_floats,
    raise_invalid_argument,
)
from markovbounds_jax.bounds.base import NotApplicable, unwrap_scalar
from markovbounds_jax.bounds.laws.unit import UnitLaw
from markovbounds_jax.numerics.types import FloatOrArray

_MAX_EXPONENT = 709  # math.exp overflows above it


@dataclass(frozen=True)
class Envelope:
    """The law of `scale` times a unit law. Build one with the functions of this module.

    Attributes:
        law: The unit law, which caches the tables that all scales share.
        scale: 0 for a point mass.
        dim: The length of a vector; None for a scalar law.
    """

    law: UnitLaw
    scale: float
    dim: int | None = None

    def __repr__(self) -> str:
        moments = "" if self.moment_order == math.inf else f", moments below order {self.moment_order:g}"
        return f"<Envelope: variance {self.variance:.6g}, diameter {self.diameter:.6g}{moments}>"

    def scaled(self, factor: float) -> Envelope:
        """Rescale the law.

        Args:
            factor: A nonnegative multiplier.

        Returns:
            The envelope of `factor` times e.

        Raises:
            InputError: `factor` is negative or not finite.
        """
        return Envelope(self.law, self.scale * check_float("factor", factor, minimum=0), self.dim)

    @property
    def variance(self) -> float:
        """E|e - E e|^2; inf if there is none."""
        return self.scale and self.scale * self.scale * self.law.variance

    @property
    def mean_deviation(self) -> float:
        """An upper bound on E|e - E e|."""
        log_mean = (self.law.deviation or self.law.majorant).bound_log_moments(np.ones(1))[0]
        return self.scale * min(math.exp(log_mean), math.sqrt(self.law.variance))

    @property
    def diameter(self) -> float:
        """The diameter of the support; inf if it is unbounded."""
        return self.scale and self.scale * self.law.diameter

    @property
    def sigma(self) -> float:
        """A constant for which e is a Lipschitz image of a standard Gaussian vector; inf if none is known."""
        return self.scale and self.scale * self.law.sigma

    @property
    def moment_order(self) -> float:
        """The supremum of the p for which E G(e)^p is known to be finite."""
        return self.law.moment_order if self.scale else math.inf

    def G(self, y: ArrayLike) -> FloatOrArray:
        """Evaluate G(y) = E|y - e|.

        Args:
            y: Points, with the coordinates of a vector on the last axis.

        Returns:
            G at each point; an upper bound for a law without a closed form.

        Raises:
            InputError: `y` is not finite, or its last axis does not have length `dim`.
        """
        points = check_floats("y", y)
        if self.dim and points.shape[-1:] != (self.dim,):
            raise_invalid_argument("the shape of y", points.shape, f"(..., {self.dim})")
        if not self.scale:
            return unwrap_scalar(np.linalg.norm(points, axis=-1) if self.dim else np.abs(points))
        if self.dim == 1:
            points = points[..., 0]
        return unwrap_scalar(self.scale * self.law.G(points / self.scale))

    def moment(self, p: float) -> float:
        """Bound a moment of G(e).

        Args:
            p: The order, above 0.

        Returns:
            An upper bound on E G(e)^p; inf if there is none.

        Raises:
            InputError: `p` is not positive.
        """
        order = np.array([check_float("p", p, greater_than=0)])
        return self.scale and _compute_saturating_exp(
            order[0] * math.log(self.scale) + self.law.bound_log_moments(order)[0]
        )

    def tail(self, y: ArrayLike) -> FloatOrArray:
        """Bound the survival function of G(e).

        Args:
            y: Positive thresholds, of any shape.

        Returns:
            Upper bounds on P(G(e) > y).

        Raises:
            InputError: `y` is not positive.
        """
        levels = check_floats("y", y, greater_than=0)
        if not self.scale:
            return unwrap_scalar(np.zeros_like(levels))
        return unwrap_scalar(self.law.majorant.bound_survival(levels.ravel() / self.scale).reshape(levels.shape))

    def bernstein(self, M: float | None = None) -> tuple[float, float]:
        """Compute constants for Bernstein's moment condition, (5) in the paper.

        Args:
            M: The scale. By default the corner of the frontier: the least M with V = E G(e)^2.

        Returns:
            (V, M) with E G(e)^k <= k!/2 V M^(k-2) for all k >= 2. V is not the variance, and is inf if none can be
            certified for `M`. A point mass has (0, 0).

        Raises:
            NotApplicable: The law has no exponential moment.
        """
        moment_scale = None if M is None else check_float("M", M, greater_than=0)
        if not self.scale:
            return 0.0, moment_scale or 0.0
        if not self.law.has_light_tails:
            raise NotApplicable("the law has no known exponential moment")
        moment_scale = moment_scale or self.scale * float(self.law.frontier[1][-1])
        return self.scale * self.scale * float(
            self.law.interpolate_V(np.array(moment_scale / self.scale))
        ), moment_scale

    def cramer(self, a: float) -> float:
        """Compute the constant for Cramér's condition (Proposition 3.1).

        Args:
            a: The rate, above 0.

        Returns:
            An upper bound K on E exp(a G(e)); inf if there is none.

        Raises:
            InputError: `a` is not positive.
        """
        rate = check_float("a", a, greater_than=0) * self.scale
        return _compute_saturating_exp(self.law.bound_log_mgf(np.array([rate]))[0]) if rate else 1.0


def _compute_saturating_exp(exponent: float) -> float:
    return math.exp(exponent) if exponent < _MAX_EXPONENT else math.inf
