"""The tail of a functional whose law is known: a linear Gaussian functional, or one that supplies its law."""

import math
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from markovbounds_jax.arguments import Floats, check_choice, check_float, check_floats
from markovbounds_jax.bounds.base import NotApplicable, unwrap_scalar
from markovbounds_jax.chains.base import Chain
from markovbounds_jax.chains.linear import PeriodicAR
from markovbounds_jax.finite.base import FiniteStateChain
from markovbounds_jax.functionals.base import Functional, prepare_model
from markovbounds_jax.functionals.exact_law import ExactLaw
from markovbounds_jax.models.arma import ARMA
from markovbounds_jax.numerics.types import FloatOrArray


class GaussianTail(ExactLaw):
    """The exact tail P(S >= x) for f ~ N(mean, sd^2), as a `Bound` on either side.

    Example:
        >>> round(GaussianTail(0.0, 2.0).quantile(0.025), 4)
        3.9199
    """

    def __init__(self, mean: float, sd: float) -> None:
        self.mean = check_float("mean", mean)
        self.sd = check_float("sd", sd, minimum=0)

    def negate(self) -> Self:
        return type(self)(-self.mean, self.sd)

    def log_tail(self, x: ArrayLike) -> FloatOrArray:
        """Return log P(S >= x) to full relative precision, for any real `x`."""
        return unwrap_scalar(self._compute_log_tail(check_floats("x", x)))

    def _compute_log_tail(self, x: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return special.log_ndtr(-x / self.sd) if self.sd else np.where(x > 0, -np.inf, 0.0)

    def _compute_deviation(self, u: Floats) -> Floats:
        return -self.sd * special.ndtri_exp(-u)

    def _compute_log_mgf(self, s: Floats) -> Floats:
        return (s * self.sd) ** 2 / 2

    def __repr__(self) -> str:
        return f"GaussianTail(mean={self.mean:.6g}, sd={self.sd:.6g})"


def exact_tail(chain: Chain, functional: Functional, n: int, *, side: str = "upper") -> ExactLaw:
    """Compute the exact law of S = f - E f.

    It is known for a linear functional of a linear Gaussian chain in any dimension, for a `StateReward` whose rewards
    lie on a lattice, and for any functional that implements `compute_exact_law`.

    Args:
        chain: The chain X.
        functional: The function f of its path.
        n: The length of a path.
        side: "upper" for the law of f, or "lower" for that of -f, whose `log_tail` is log P(-S >= x).

    Returns:
        The law, with `log_tail`, `quantile`, `mean` and `sd`.

    Raises:
        NotApplicable: The law is not known; the message says why.

    Example:
        >>> import markovbounds_jax as mb
        >>> round(exact_tail(mb.PeriodicAR(0.0), mb.Sum(), 101).quantile(0.025), 2)
        19.6
    """
    check_choice("side", side, ("upper", "lower"))
    chain, functional, n = prepare_model(chain, functional, n)
    law = functional.compute_exact_law(chain, n) or compute_gaussian_law(chain, functional, n)
    if side == "lower":
        law = law.negate()
        law.side = side
    return law


def compute_gaussian_law(chain: Chain, functional: Functional, n: int) -> GaussianTail:
    """Return the law of a prepared linear Gaussian model, or raise `NotApplicable`."""
    with np.errstate(over="ignore", invalid="ignore"):
        sd = functional.exact_sd(chain, n)
        mean = None if sd is None else functional.exact_mean(chain, n)
    if mean is None or sd is None:
        raise NotApplicable(
            f"there is no exact tail, as {_explain_not_applicable(chain, functional)}: rare_tails estimates it"
        )
    if not math.isfinite(mean + sd):
        raise NotApplicable("the mean or the variance of f overflows: check that the chain contracts")
    return GaussianTail(mean, sd)


def _explain_not_applicable(chain: Chain, functional: Functional) -> str:
    if isinstance(chain, FiniteStateChain):
        return "f is not a sum of rewards of the states (StateReward)"
    if not isinstance(chain, PeriodicAR | ARMA):
        return f"{type(chain).__name__} is not a linear chain (PeriodicAR, TimeVaryingAR or ARMA)"
    for name, law in (("noise", chain.noise), ("start", chain.start)):
        if law.gaussian_covariance is None:
            return f"the {name} is not Gaussian"
    return f"{type(functional).__name__} is not a linear functional (Sum, Mean or Last)"
