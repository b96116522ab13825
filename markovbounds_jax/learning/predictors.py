"""Classes of predictors. A periodic predictor picks one member of the class for each phase.

A predictor reads the *past* of x[t]: x[t - 1] itself if it has one lag, and otherwise x[t - 1], x[t - 2], ... stacked
on a new first axis.
"""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import optax
lazy from jax.flatten_util import ravel_pytree

from markovbounds_jax.arguments import (
    Floats,
    InputError,
    check_float,
    check_floats,
    check_instance,
    check_integer,
    raise_invalid_argument,
)
from markovbounds_jax.chains.callbacks import Callback, make_state_spec
from markovbounds_jax.chains.model import Model
from markovbounds_jax.chains.parameters import check_scalar_parameter, replace_fields
from markovbounds_jax.numerics.types import PyTree

type Shape = tuple[int, ...]

type Optimiser = optax.GradientTransformation  # evaluated on demand, unlike an annotation that Equinox reads


class Predictor(Model):
    """What all classes of predictors share. `shape` is always that of one value of the series: () or (d,)."""

    lags: int = eqx.field(static=True)

    @abc.abstractmethod
    def parameter_count(self, shape: Shape) -> int:
        """The number of parameters of one phase."""

    @property
    @abc.abstractmethod
    def lipschitz(self) -> float:
        """A Lipschitz constant of every member, for Euclidean norms; infinite if there is none."""

    def past_shape(self, shape: Shape) -> Shape:
        """The shape of what the predictor reads."""
        return shape if self.lags == 1 else (self.lags, *shape)

    def bind(self, shape: Shape) -> Self:
        """The class made ready for series of this shape, with its callbacks validated and traced."""
        return self


class Linear(Predictor):
    """``intercept + A_1 x[t - 1] + ... + A_lags x[t - lags]``, where A is a matrix for a vector series.

    Args:
        intercept: Whether each phase has one.
        rho: If given, the maximum operator norm of ``[A_1 ... A_lags]``: |slope| <= rho for one lag of a
            scalar series. The fit is the true minimiser under that constraint, not a clipped unconstrained fit.
        lags: The number of lagged values.

    Raises:
        InputError: If an argument is invalid.
    """

    intercept: bool = eqx.field(static=True)
    rho: np.float64 | None

    def __init__(self, intercept: bool = True, rho: float | None = None, *, lags: int = 1) -> None:
        if not isinstance(intercept, bool | np.bool_):
            raise_invalid_argument("intercept", intercept, "True or False")
        self.intercept = bool(intercept)
        self.lags = check_integer("lags", lags, minimum=1)
        self.rho = None if rho is None else check_scalar_parameter("rho", rho, minimum=0)

    def parameter_count(self, shape: Shape) -> int:
        return math.prod(shape) * (self.lags * math.prod(shape) + self.intercept)

    @property
    def lipschitz(self) -> float:
        return math.inf if self.rho is None else float(self.rho)

    def extract_slope(self, coefficients: Floats, shape: Shape) -> Floats:
        """From (..., d, regressors), the intercept first: (...), then lags if several, then (d, d) for vectors."""
        slopes = coefficients[..., self.intercept :]
        by_lag = np.swapaxes(slopes.reshape(*slopes.shape[:-1], self.lags, -1), -3, -2)
        return by_lag.reshape(*coefficients.shape[:-2], *self.past_shape(shape), *shape)

    def extract_intercept(self, coefficients: Floats, shape: Shape) -> Floats:
        """From (..., d, regressors) to (..., *shape). Without an intercept it is 0, or NaN like `coefficients`."""
        values = coefficients[..., 0]
        return np.where(self.intercept | np.isnan(values), values + 0.0, 0.0).reshape(*values.shape[:-1], *shape)

    def __repr__(self) -> str:
        return f"Linear(intercept={self.intercept}, rho={self.rho}, lags={self.lags})"


class Units(NamedTuple):
    """The standardisation of one phase: the means of its inputs and targets, and their pooled standard deviation."""

    past: Array
    target: Array
    spread: Array


class Trainable(Predictor):
    """A class fitted by gradient steps. A new one calls `set_training`, and gives `initial` and `predict`."""

    standardised: ClassVar[bool] = False  # whether `predict` uses the units, so that its parameters have none
    optimiser: Any = eqx.field(static=True, repr=False)
    steps: int = eqx.field(static=True, repr=False)
    rounds: int = eqx.field(static=True, repr=False)
    tolerance: float = eqx.field(repr=False)

    def set_training(self, lags: int, optimiser: Optimiser | None, steps: int, rounds: int, tolerance: float) -> None:
        """Fill in the fields from a user's arguments, which `Parametric` describes."""
        if optimiser is not None:
            check_instance("optimiser", optimiser, optax.GradientTransformation, "optax.adam(0.01)")
        self.lags = check_integer("lags", lags, minimum=1)
        self.optimiser = optimiser
        self.steps = check_integer("steps", steps, minimum=1)
        self.rounds = check_integer("rounds", rounds, minimum=1)
        self.tolerance = check_float("tolerance", tolerance, minimum=0)

    @abc.abstractmethod
    def initial(self, shape: Shape) -> PyTree:
        """The parameters that every phase starts from, a pytree of arrays."""

    @abc.abstractmethod
    def predict(self, parameters: PyTree, past: Array, units: Units) -> Array:
        """One value, from admissible parameters."""

    def constrain(self, parameters: PyTree) -> PyTree:
        """Return admissible parameters near `parameters`. Admissible ones are returned unchanged."""
        return parameters

    def parameter_count(self, shape: Shape) -> int:
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.initial(shape)))

    def iterate_user_models(self) -> Iterator[Model]:
        """An optimiser is a user's code too: its schedule may read a global variable."""
        return super().iterate_user_models() if self.optimiser is None else iter([self])

    def bind(self, shape: Shape) -> Self:
        def trace_step(model: Trainable, past: Array, units: Units) -> Array:
            parameters = model.constrain(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), model.initial(shape)))
            return model.predict(model._compute_updates(parameters), past, units).sum()

        if self.code_fingerprint is None and self.optimiser is not None:
            try:
                jax.eval_shape(
                    self._compute_updates, jax.tree.map(lambda leaf: np.asarray(leaf, float), self.initial(shape))
                )
            except TypeError as error:
                raise InputError(f"optimiser must need only gradients, as optax.adam(0.01) does: {error}") from error
        past = make_state_spec(self.past_shape(shape))
        return self.attach_fingerprint(trace_step, past, Units(past, make_state_spec(shape), make_state_spec(())))  # type: ignore[arg-type]

    def _compute_updates(self, parameters: PyTree) -> PyTree:
        """One step of the optimiser, if any, to see what it computes."""
        optimiser = self.optimiser
        return (
            parameters if optimiser is None else optimiser.update(parameters, optimiser.init(parameters), parameters)[0]
        )


class Parametric(Trainable):
    """Any JAX function with parameters.

    Args:
        function: ``function(parameters, past)`` predicts one value.
        parameters: The starting point, a pytree of floating-point numbers or arrays.
        constraint: Maps any parameters to admissible ones, such as ``lambda p: jnp.clip(p, -0.9, 0.9)``.
        lipschitz: The function's Lipschitz constant in the past, over all admissible parameters, if you know it.
        lags: The number of lagged values.
        optimiser: An optax optimiser, run on each phase separately. By default, Adam with a decaying rate, and then
            a few Gauss-Newton steps.
        steps: The steps of one round. Each round restarts the optimiser from the best parameters so far.
        rounds: The maximum number of rounds.
        tolerance: A phase has converged once a whole round lowers its risk by less than this fraction.

    Raises:
        InputError: If an argument is invalid.
    """

    function: Callback
    constraint: Callback | None = eqx.field(repr=False)
    parameters: PyTree = eqx.field(repr=False)
    constant: float = eqx.field(repr=False)

    def __init__(
        self,
        function: Callable[[PyTree, Array], Array],
        parameters: PyTree,
        *,
        constraint: Callable[[PyTree], PyTree] | None = None,
        lipschitz: float | None = None,
        lags: int = 1,
        optimiser: Optimiser | None = None,
        steps: int = 200,
        rounds: int = 25,
        tolerance: float = 1e-5,
    ) -> None:
        self.set_training(lags, optimiser, steps, rounds, tolerance)
        self.function = Callback("the predictor's function", function)
        self.parameters = jax.tree.map(lambda leaf: check_floats("parameters", leaf), parameters)
        if not self.parameter_count(()):
            raise_invalid_argument("parameters", parameters, "a pytree with at least one number")
        if constraint is not None and not callable(constraint):
            raise_invalid_argument("constraint", constraint, "a function of the parameters")
        self.constraint = constraint and Callback("constraint", lambda values: _flatten_parameters(constraint(values)))
        self.constant = math.inf if lipschitz is None else check_float("lipschitz", lipschitz, minimum=0)

    def initial(self, shape: Shape) -> PyTree:
        return self.parameters

    def predict(self, parameters: PyTree, past: Array, units: Units) -> Array:
        return self.function(parameters, past).astype(past.dtype)

    def constrain(self, parameters: PyTree) -> PyTree:
        if self.constraint is None:
            return parameters
        flat, unravel = ravel_pytree(parameters)
        return unravel(self.constraint(parameters).astype(flat.dtype))

    def bind(self, shape: Shape) -> Self:
        function = self.function.trace(self.parameters, make_state_spec(self.past_shape(shape)), returns=shape)
        constraint = self.constraint and self.constraint.trace(self.parameters, returns=(self.parameter_count(shape),))
        return Trainable.bind(replace_fields(self, function=function, constraint=constraint), shape)

    @property
    def lipschitz(self) -> float:
        return self.constant


def _flatten_parameters(parameters: PyTree) -> Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(parameters)])


class LipschitzNetwork(Trainable):
    """``c + V tanh(W past + b)`` with ``|V| |W| <= rho`` in operator norm, so every member is rho-Lipschitz.

    It reads and predicts standardised values, so its fit does not depend on the units of the series.

    Args:
        rho: The Lipschitz constant.
        width: Hidden units for each coordinate of the series.
        lags, optimiser, steps, rounds, tolerance: As for `Parametric`.

    Raises:
        InputError: If an argument is invalid.
    """

    standardised: ClassVar[bool] = True
    rho: np.float64
    width: int = eqx.field(static=True)

    def __init__(
        self,
        rho: float = 0.99,
        width: int = 2,
        *,
        lags: int = 1,
        optimiser: Optimiser | None = None,
        steps: int = 200,
        rounds: int = 25,
        tolerance: float = 1e-3,
    ) -> None:
        self.set_training(lags, optimiser, steps, rounds, tolerance)
        self.rho = check_scalar_parameter("rho", rho, greater_than=0)
        self.width = check_integer("width", width, minimum=1)

    def initial(self, shape: Shape) -> dict[str, np.ndarray]:
        size = math.prod(shape)
        hidden, inputs = self.width * size, self.lags * size
        # Each unit starts on one input, at its own offset; the small dense part breaks the remaining symmetry.
        inner = np.eye(inputs)[np.arange(hidden) % inputs] + 0.1 * np.cos(np.arange(hidden * inputs)).reshape(
            hidden, -1
        )
        offsets = np.linspace(-1, 1, hidden + 2)[1:-1]
        return {"W": inner / 2, "b": offsets, "V": np.zeros((size, hidden)), "c": np.zeros(size)}

    def predict(self, parameters: PyTree, past: Array, units: Units) -> Array:
        inputs = jnp.ravel(past - units.past) / units.spread
        hidden = jnp.tanh(jnp.sum(parameters["W"] * inputs[None], axis=1) + parameters["b"])
        output = jnp.sum(parameters["V"] * hidden[None], axis=1) + parameters["c"]
        return units.target + units.spread * output.reshape(units.target.shape)

    def constrain(self, parameters: PyTree) -> PyTree:
        square = _bound_squared_spectral_norm(parameters["V"]) * _bound_squared_spectral_norm(parameters["W"])
        scale = jnp.maximum(square / jnp.asarray(self.rho, square.dtype) ** 2, 1) ** -0.25
        return parameters | {"V": parameters["V"] * scale, "W": parameters["W"] * scale}

    @property
    def lipschitz(self) -> float:
        return float(self.rho)

    def __repr__(self) -> str:
        return f"LipschitzNetwork(rho={self.rho}, width={self.width}, lags={self.lags})"


def _bound_squared_spectral_norm(matrix: Array, squaring_count: int = 6) -> Array:
    """Return a smooth upper bound on the squared spectral norm, within 1.1% for each doubling of the rank."""
    total = jnp.sum(matrix**2)
    if min(matrix.shape) == 1:
        return total
    gram = jnp.sum(matrix[:, :, None] * matrix[:, None, :], axis=0)
    gram = jnp.where(total > 0, gram / jnp.where(total > 0, total, 1), jnp.eye(len(gram), dtype=gram.dtype))
    for iteration in range(1, squaring_count + 1):
        gram = jnp.sum(gram[:, :, None] * gram[None], axis=1)
        trace = jnp.trace(gram)
        gram, total = gram / trace, total * trace ** (0.5**iteration)
    return total
