"""The distance on a chain's states."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import Floats, raise_invalid_argument
from markovbounds_jax.chains.parameters import MAX_UNROLLED_DIMENSION

_ORDERS = {"euclidean": 2, "l2": 2, 2: 2, "l1": 1, 1: 1, "max": math.inf, "linf": math.inf, math.inf: math.inf}


@dataclass(frozen=True)
class Norm:
    """The l1, Euclidean or maximum norm on states of one shape. Host methods take any leading axes."""

    order: float
    shape: tuple[int, ...]

    @classmethod
    def from_name(cls, name: str | float, shape: tuple[int, ...]) -> Norm:
        if not isinstance(name, str | int | float) or name not in _ORDERS:
            raise_invalid_argument("norm", name, "'euclidean', 'l1' or 'max'")
        return cls(_ORDERS[name], shape)

    @property
    def name(self) -> str:
        return next(str(name) for name, order in _ORDERS.items() if order == self.order)

    def __call__(self, x: Array) -> Array:
        """Return the norm of one traced state."""
        if x.ndim == 0:
            return jnp.abs(x)
        if self.order == math.inf:
            return jnp.abs(x).max()
        return sum_coordinates(jnp.abs(x)) if self.order == 1 else jnp.sqrt(sum_coordinates(x * x))

    def measure_states(self, states: ArrayLike) -> Floats:
        """Return the norm of each state."""
        states = np.asarray(states)
        return np.asarray(np.linalg.norm(states, self.order, axis=-1) if self.shape else np.abs(states))

    def compute_dual_norm(self, coefficients: ArrayLike) -> Floats:
        """Return the Lipschitz constant of x -> coefficients . x, which is the dual norm."""
        return Norm({1: math.inf, 2: 2, math.inf: 1}[self.order], self.shape).measure_states(coefficients)

    def compute_operator_norm(self, slopes: ArrayLike) -> Floats:
        """Return the Lipschitz constant of x -> slope x."""
        return np.linalg.norm(slopes, self.order, axis=(-2, -1)) if self.shape else np.abs(np.asarray(slopes))

    @property
    def max_unit_norm(self) -> float:
        """The largest norm of a vector of Euclidean length 1."""
        return math.prod(self.shape) ** max(0.0, 1 / self.order - 0.5)

    @property
    def max_euclidean_length(self) -> float:
        """The largest Euclidean length of a vector of norm 1."""
        return math.prod(self.shape) ** max(0.0, 0.5 - 1 / self.order)


def sum_coordinates(x: Array) -> Array:
    """Return the sum of one state's coordinates. A short sum is unrolled, so that it fuses with the step."""
    return sum(x[1:], x[0]) if x.ndim and len(x) <= MAX_UNROLLED_DIMENSION else x.sum()
