"""The state space of a finite chain: its metric, and the data that functionals read."""

import abc
from dataclasses import dataclass

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import Floats
from markovbounds_jax.chains.base import Chain
from markovbounds_jax.chains.norms import Norm
from markovbounds_jax.finite.categorical import Categorical


@dataclass(frozen=True)
class DiscreteMetric(Norm):
    """d(x, y) = 1 if x != y and 0 otherwise, as a function of x - y on the states 0..`state_count`-1."""

    state_count: int

    @property
    def name(self) -> str:
        return "discrete"

    def __call__(self, x: Array) -> Array:
        return (x != 0).astype(x.dtype)

    def measure_states(self, states: ArrayLike) -> Floats:
        return (np.asarray(states) != 0).astype(float)

    def compute_dual_norm(self, coefficients: ArrayLike) -> Floats:
        return np.abs(np.asarray(coefficients, float)) * (self.state_count - 1)


class FiniteStateChain(Chain):
    """A chain on the states 0..K-1 whose transition matrices are known."""

    start: Categorical

    @property
    @abc.abstractmethod
    def matrices(self) -> Floats:
        """The transition matrices of a prepared chain, of shape (T, K, K). Matrix t % T makes x[t]."""

    @property
    def state_count(self) -> int:
        """K."""
        return len(self.start.probabilities)

    @property
    def has_integer_states(self) -> bool:
        return True
