"""Autoregressive counts."""

import itertools
import math
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from markovbounds_jax.arguments import Floats, InputError, check_integer
from markovbounds_jax.bounds.base import Bound, Constant, NotApplicable
from markovbounds_jax.bounds.catalogue import BoundSet
from markovbounds_jax.bounds.chernoff import Chernoff
from markovbounds_jax.bounds.contraction import solve_linear_recurrence
from markovbounds_jax.chains.base import Chain, has_built_in_class, replace_start_entry
from markovbounds_jax.chains.model import Model
from markovbounds_jax.chains.noise.laws import Gaussian
from markovbounds_jax.chains.parameters import Parameter, check_scalar_parameter
from markovbounds_jax.models.bound_sets import add_model_bounds, require_coefficients
from markovbounds_jax.numerics.reductions import materialise_arrays

MAX_MEAN_COUNT = 10**6  # float32 holds the integers up to 1.6e7
_UNROLLED_COUNT = 20  # counts below it need no loop; from it on, Stirling's series is accurate to 1e-12
_MAX_UNROLLED_RATE = 80
_CHUNK_LENGTH = 16
_SEARCH_RADIUS = 9  # standard deviations; the probability below that is under 1e-17
_MAX_RECURSION_LENGTH = 2**16
_RATES = np.geomspace(0.02, 100, 384)  # of the mgf, in units of one over the standard deviation of f


def _subtract_terms(remainder: Array, terms: Iterable[Array]) -> tuple[Array, Array]:
    """Return how many of the `terms` leave the remainder positive, and the remainder after all of them."""
    passed_count = jnp.zeros_like(remainder)
    for index, term in enumerate(terms, 1):
        remainder -= term
        passed_count = jnp.where(remainder > 0, index, passed_count)
    passed_count, remainder = materialise_arrays([passed_count, remainder])
    return passed_count, remainder


def compute_poisson_quantile(rate: Array, z: Array) -> Array:
    """Return the Poisson quantile at the level of the standard normal z, by a search in the widest float.

    Probabilities are multiplied by exp(rate), with the rate capped where the unrolled counts have no mass.
    """
    rate, z = lax.stop_gradient((rate.astype(float), z))
    tail = 0.5 * special.erfc(jnp.abs(z) * math.sqrt(0.5)).astype(float)
    level = jnp.where(z < 0, tail, 1 - jnp.maximum(tail, 16 * jnp.finfo(float).eps))
    capped_rate = jnp.minimum(rate, _MAX_UNROLLED_RATE)
    powers = itertools.accumulate([capped_rate] * (_UNROLLED_COUNT - 1), jnp.multiply, initial=jnp.ones_like(rate))
    terms = (power * (1 / math.factorial(count)) for count, power in enumerate(powers))
    initial_state = _subtract_terms(level * jnp.exp(capped_rate), terms)

    def is_unresolved(state: tuple[Array, Array]) -> Array:
        count, remainder = state  # the second test ends a search that rounding error has left without a result
        return (remainder > 0) & (count < rate + _SEARCH_RADIUS * (jnp.sqrt(rate) + 3))

    def search_next_chunk(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count = jnp.maximum(state[0], jnp.floor(rate - _SEARCH_RADIUS * jnp.sqrt(rate)))
        correction = (1 / 12 - (1 / 360 - 1 / (1260 * count**2)) / count**2) / count
        exponent = count * jnp.log1p((rate - count) / count) + (count - rate) - correction
        first_term = jnp.exp(exponent + capped_rate) / jnp.sqrt(2 * math.pi * count)
        ratios = (rate / (count + offset) for offset in range(1, _CHUNK_LENGTH))
        passed_count, remainder = _subtract_terms(
            state[1], itertools.accumulate(ratios, jnp.multiply, initial=first_term)
        )
        return count + passed_count, remainder

    return lax.while_loop(is_unresolved, search_next_chunk, initial_state)[0]


class PoissonAR(Chain):
    """Counts x[t] ~ Poisson(intercept + slope x[t-1]), also called INARCH(1).

    `Sum`, `Mean` and `Last` have Chernoff's bound with the exact moment generating function.

    Args:
        intercept: Above 0.
        slope: At least 0 and below 1. The stationary mean, intercept / (1 - slope), is at most 1e6.
        start: x[0], an integer from 0 to 1e6.

    Raises:
        InputError: A parameter is out of range.

    Example:
        >>> PoissonAR(1.0, 0.5).compute_means(3)
        array([0. , 1. , 1.5])
    """

    intercept: Parameter
    slope: Parameter

    def __init__(self, intercept: float, slope: float, start: int = 0) -> None:
        self.intercept = check_scalar_parameter("intercept", intercept, greater_than=0)
        self.slope = check_scalar_parameter("slope", slope, minimum=0, less_than=1)
        if isinstance(mean := self.intercept / (1 - self.slope), float) and mean > MAX_MEAN_COUNT:
            raise InputError(
                f"the stationary mean intercept / (1 - slope) must be at most {MAX_MEAN_COUNT:,}, got {mean:g}: "
                "reduce intercept or slope"
            )
        self.set_laws(Gaussian(), check_integer("start", start, maximum=MAX_MEAN_COUNT))

    def step(self, t: Array, x: Array, noise: Array) -> Array:
        return compute_poisson_quantile(self.intercept + self.slope * x, noise).astype(x.dtype)

    def get_displayed_fields(self) -> dict[str, object]:
        return {"intercept": self.intercept, "slope": self.slope, "start": int(self.start.mean)}

    def contraction(self, n: int) -> Floats:
        return np.full(n, self.slope)  # a count increases with its rate, so the mean distance is that of the means

    def compute_means(self, n: int) -> Floats:
        terms = replace_start_entry(np.full(n, self.intercept), float(self.start.mean))
        return solve_linear_recurrence(self.contraction(n), terms)

    def extend_bounds(self, bounds: BoundSet, functional: Model, n: int) -> BoundSet:
        builders = {"exact_chernoff": lambda: self._build_chernoff(require_coefficients(functional, self, n))}
        return add_model_bounds(bounds, builders, n)

    def _build_chernoff(self, coefficients: Floats) -> Bound:
        """Tabulate the centred log-mgf at s and -s, so that the bound holds for both tails.

        With u_t = s c_t + slope (exp(u_{t+1}) - 1), it is sum_{t >= 1} E x[t] (exp(u_t) - 1 - u_t).
        """
        n = len(coefficients)
        scale = np.abs(coefficients[1:]).max(initial=0)
        if not scale:
            return Constant()
        coefficients = coefficients / scale
        means = self.compute_means(n)
        influence = solve_linear_recurrence(self.contraction(n), coefficients[::-1])[::-1]
        sd = math.sqrt(np.square(influence[1:]) @ means[1:])
        rates = _RATES * min(1 / sd, 1 / np.abs(influence[1:]).max())
        signed_rates = np.stack([rates, -rates])
        run_starts = np.maximum.accumulate(np.arange(n) * (np.diff(coefficients, prepend=np.nan) != 0))
        growth, log_mgf = np.zeros((2, *signed_rates.shape))
        t = n - 1
        for iteration in range(_MAX_RECURSION_LENGTH):
            u = signed_rates * coefficients[t] + (self.slope * growth if self.slope else 0)
            previous_growth = growth
            growth = np.expm1(u)
            first_step = t
            if not iteration % 16:
                # A fixed point serves every earlier step with this coefficient. Rates that converge slowly are dropped.
                is_fixed = np.isinf(growth) | (np.abs(growth - previous_growth) <= 1e-14 * np.abs(growth))
                if run_starts[t] < t and (is_fixed.all() or (iteration > 1024 and is_fixed.mean() > 0.95)):
                    first_step = max(run_starts[t], 1)
                    growth = np.where(is_fixed, growth, np.inf)
            log_mgf += means[first_step : t + 1].sum() * (growth - u)
            if not (t := first_step - 1):
                max_log_mgf = log_mgf.max(axis=0)
                if not (is_finite := max_log_mgf < 1e100).any():
                    raise NotApplicable(f"the mgf overflows, since slope = {self.slope:g} is too close to 1")
                return Chernoff(rates[is_finite] / scale, max_log_mgf[is_finite] * (1 + 1e-9))
        raise NotApplicable(f"the recursion for the mgf needs more than {_MAX_RECURSION_LENGTH:,} steps")

    @property
    def derives_constants(self) -> bool:
        return has_built_in_class(self)

    @property
    def has_integer_states(self) -> bool:
        return True

    @property
    def propagates_overflow(self) -> bool:
        return True  # every state is finite
