"""A noise law that is selected at run time, so that one compiled program serves several laws."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import numpy as np
from jax import lax

from markovbounds_jax.chains.noise.base import Noise


class NoiseChoice(eqx.Module):
    """The law `laws[index]`. All of `laws` have one shape."""

    laws: tuple[Noise, ...]
    index: np.int32

    def apply[T](self, function: Callable[[Noise], T]) -> T:
        """Return `function` of the selected law. It is traced for every law."""
        return lax.switch(self.index, [partial(function, law) for law in self.laws])
