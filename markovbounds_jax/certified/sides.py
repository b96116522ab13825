"""Applies any bound to one side of S. A bound from constants holds for S and for -S; a model-aware one does not."""

import functools
import math
from typing import cast

import numpy as np

from markovbounds_jax.arguments import Floats
from markovbounds_jax.bounds.base import Bound, Formula, Minimum, TailBound
from markovbounds_jax.certified.bound import CertifiedBound
from markovbounds_jax.functionals.exact_law import ExactLaw


class _UnionBound(Formula):
    """P(|S| >= x) <= twice a bound that holds for S and for -S."""

    def __init__(self, bound: Bound) -> None:
        self.bound = bound

    def _compute_log_tail(self, x: Floats) -> Floats:
        return self.bound.log_tail(x) + math.log(2)

    def _compute_deviation(self, u: Floats) -> Floats:
        return self.bound.deviation(u + math.log(2))


class OneSidedBound(Formula):
    """A user's inequality that is declared for `side` only, "upper" or "lower"."""

    def __init__(self, bound: Bound, side: str) -> None:
        self.bound = select_side(bound, side)
        self.side = side

    def _compute_log_tail(self, x: Floats) -> Floats:
        return self.bound.log_tail(x)

    def _compute_deviation(self, u: Floats) -> Floats:
        return self.bound.deviation(u)


class _TrivialBound(Formula):
    """A probability is at most 1."""

    def _compute_log_tail(self, x: Floats) -> Floats:
        return np.zeros_like(x)

    def _compute_deviation(self, u: Floats) -> Floats:
        return np.full_like(u, math.inf)


def depends_on_side(bound: Bound) -> bool:
    """Return whether `bound` must be applied through `select_side`."""
    if _is_minimum(type(bound)):
        return any(map(depends_on_side, cast(Minimum, bound).members))
    return type(bound) is OneSidedBound or _is_model_aware_class(type(bound))


def is_model_aware(bound: Bound) -> bool:
    """Return whether `bound` uses more of the model than its constants, and so holds for one side only."""
    if _is_minimum(type(bound)):
        return any(map(is_model_aware, cast(Minimum, bound).members))
    return _is_model_aware_class(type(bound.bound if type(bound) is OneSidedBound else bound))


# Tests against abstract classes are slow, and each scenario of a study makes dozens.
@functools.lru_cache(maxsize=256)
def _is_minimum(bound_class: type) -> bool:
    return issubclass(bound_class, Minimum)


@functools.lru_cache(maxsize=256)
def _is_model_aware_class(bound_class: type) -> bool:
    return issubclass(bound_class, CertifiedBound | ExactLaw)


def select_side(bound: Bound, side: str) -> Bound:
    """Return the bound on P(S >= x), P(-S >= x) or P(|S| >= x), for `side` "upper", "lower" or "both"."""
    if isinstance(bound, CertifiedBound):
        return bound.select_side(side)
    if isinstance(bound, ExactLaw):
        if side == "both":
            return TailBound(lambda x: bound.compute_log_tail(x, side))
        return bound if side == bound.side else bound.negate()
    if isinstance(bound, OneSidedBound):
        return bound if side == bound.side else _TrivialBound()
    if isinstance(bound, Minimum) and depends_on_side(bound):
        return Minimum([select_side(member, side) for member in bound.members])
    return _UnionBound(bound) if side == "both" else bound
