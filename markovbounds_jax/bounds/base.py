"""The tail-bound interface, its base class for closed forms, and user-defined and combined bounds."""

import abc
import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from markovbounds_jax.arguments import Floats, InputError, check_floats, check_instance, raise_invalid_argument
from markovbounds_jax.numerics.types import FloatOrArray

_CHUNK_SIZE = 512  # points per evaluation, which limits the memory of a minimum over a parameter grid
_MIN_DEVIATION, _MAX_DEVIATION = 1e-150, 1e150  # the search range when a tail is inverted numerically

type _Kernel = Callable[[Floats], Floats]


class NotApplicable(InputError):
    """An assumption of a bound fails. The message is the reason."""


def unwrap_scalar(values: ArrayLike) -> FloatOrArray:
    """Return a float if `values` is a scalar, and otherwise an array."""
    array = np.asarray(values)
    return array if array.ndim else float(array)


def _check_thresholds(x: ArrayLike) -> Floats:
    return check_floats("x", x)


def _check_exponents(u: ArrayLike) -> Floats:
    return check_floats("u", u, minimum=0)


def _convert_levels(level: ArrayLike) -> Floats:
    """Check tail probabilities, and return their exponents u = -log(`level`)."""
    return -np.log(check_floats("level", level, greater_than=0, maximum=1))


class _Points(NamedTuple):
    """A checked argument: the mask of its positive entries, and those entries in flat chunks."""

    is_positive: NDArray[np.bool_]
    chunks: list[Floats]

    @classmethod
    def from_array(cls, values: Floats) -> _Points:
        is_positive = values > 0
        flat = values[is_positive]
        flat.flags.writeable = False  # bounds share it
        return cls(is_positive, [flat[start : start + _CHUNK_SIZE] for start in range(0, len(flat), _CHUNK_SIZE)])


class Bound(abc.ABC):
    """A one-sided bound on the deviation S = f(X) - E f(X), valid for S and for -S. Double it for |S|.

    A subclass needs only `log_tail`.
    """

    @abc.abstractmethod
    def log_tail(self, x: ArrayLike) -> FloatOrArray:
        """Evaluate the bound on log P(S >= x).

        Args:
            x: Deviations from the mean, of any shape.

        Returns:
            Values of at most 0, with the shape of `x`; a float for a scalar.
        """

    def quantile(self, level: ArrayLike) -> FloatOrArray:
        """Invert the bound at tail probabilities.

        Args:
            level: Probabilities in (0, 1], of any shape.

        Returns:
            The deviations beyond which the bound is at most `level`; inf if there are none.

        Raises:
            InputError: `level` is outside (0, 1].
        """
        return self.deviation(_convert_levels(level))

    def deviation(self, u: ArrayLike) -> FloatOrArray:
        """Compute `quantile(exp(-u))` without underflow.

        Args:
            u: Nonnegative exponents, of any shape.

        Returns:
            q(u) with P(S > q(u)) <= exp(-u).

        Raises:
            InputError: `u` is negative or not finite.
        """
        return TailBound(self.log_tail).deviation(u)

    def log_mgf(self, s: ArrayLike) -> FloatOrArray:
        """Evaluate the bound on the log moment generating function.

        Args:
            s: Real arguments, of any shape.

        Returns:
            Upper bounds on log E exp(sS); inf outside the domain of the bound.

        Raises:
            NotApplicable: The inequality bounds the tail only.
        """
        raise NotApplicable(f"{type(self).__name__} bounds the tail only, not the moment generating function")


class Formula(Bound):
    """Argument checks, shapes and edge cases for bounds whose subclasses evaluate flat, positive arrays only."""

    def log_tail(self, x: ArrayLike) -> FloatOrArray:
        return self._evaluate(self._compute_log_tail, _Points.from_array(_check_thresholds(x)), maximum=0.0)

    def quantile(self, level: ArrayLike) -> FloatOrArray:
        if type(self).deviation is not Formula.deviation:
            return super().quantile(level)
        return self._evaluate(self._compute_deviation, _Points.from_array(_convert_levels(level)))

    def deviation(self, u: ArrayLike) -> FloatOrArray:
        return self._evaluate(self._compute_deviation, _Points.from_array(_check_exponents(u)))

    def log_mgf(self, s: ArrayLike) -> FloatOrArray:
        if type(self)._compute_log_mgf is Formula._compute_log_mgf:
            return super().log_mgf(s)
        return self._evaluate(self._compute_log_mgf, _Points.from_array(np.abs(check_floats("s", s))))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} bound>"

    @abc.abstractmethod
    def _compute_log_tail(self, x: Floats) -> Floats: ...

    def _compute_deviation(self, u: Floats) -> Floats:
        """Bracket the deviation by doubling, then bisect on the float's bit pattern, which is monotone in its value."""
        upper = np.ones_like(u)
        while (is_too_small := self._compute_log_tail(upper) > -u).any() and upper.max() < _MAX_DEVIATION:
            upper = np.where(is_too_small, 2 * upper, upper)
        low, high = np.full_like(u, _MIN_DEVIATION).view(np.int64), upper.view(np.int64)
        while (high - low > 1).any():
            middle = high - (high - low) // 2
            is_reached = self._compute_log_tail(middle.view(np.float64)) <= -u
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        return np.where(is_too_small, np.inf, high.view(np.float64))

    def _compute_log_mgf(self, s: Floats) -> Floats:
        return np.full_like(s, np.inf)

    @np.errstate(over="ignore", divide="ignore")
    def _evaluate(self, kernel: _Kernel, points: _Points, maximum: float = math.inf) -> FloatOrArray:
        """Apply `kernel` to the positive `points`, and cap its values at `maximum`. The result is 0 at the others."""
        chunks = [self._evaluate_cached(kernel, chunk) for chunk in points.chunks]
        values = np.minimum(chunks[0] if len(chunks) == 1 else np.concatenate([[], *chunks]), maximum)
        if values.shape == points.is_positive.shape:
            return values
        result = np.zeros(points.is_positive.shape)
        result[points.is_positive] = values
        return unwrap_scalar(result)

    def _evaluate_cached(self, kernel: _Kernel, points: Floats) -> Floats:
        """Cache the last result of each method `kernel`, so that a `Minimum` reuses its members' evaluations."""
        cache = vars(self).setdefault("_last_calls", {})
        key = points.tobytes()
        entry = cache.get(kernel.__name__)
        if entry is None or entry[0] != key:
            entry = cache[kernel.__name__] = key, kernel(points)
        return entry[1]


def evaluate_log_tails(bounds: Sequence[Bound], x: Floats) -> Floats:
    """Return `log_tail` of each bound at the vector `x`, as the rows of a matrix."""
    return np.minimum(_evaluate_bounds(bounds, "log_tail", "_compute_log_tail", _check_thresholds, x), 0)


def evaluate_quantiles(bounds: Sequence[Bound], levels: Floats) -> Floats:
    """Return `quantile` of each bound at the vector `levels`, as the rows of a matrix."""
    return _evaluate_bounds(bounds, "quantile", "_compute_deviation", _convert_levels, levels)


@np.errstate(over="ignore", divide="ignore")
def _evaluate_bounds(
    bounds: Sequence[Bound], method: str, kernel: str, check: Callable[[ArrayLike], Floats], argument: Floats
) -> Floats:
    """Check `argument` once. Where it needs no splitting or masking, formulas skip `method` for their `kernel`."""
    is_positive, chunks = _Points.from_array(check(argument))
    is_one_chunk = len(chunks) == 1 and is_positive.all()
    rows = [
        cast(Formula, bound)._evaluate_cached(getattr(bound, kernel), chunks[0])
        if is_one_chunk and _inherits_formula_methods(type(bound))
        else getattr(bound, method)(argument)
        for bound in bounds
    ]
    return np.array(rows, np.float64).reshape(len(bounds), len(argument))


@lru_cache(maxsize=256)
def _inherits_formula_methods(bound_class: type) -> bool:
    return all(getattr(bound_class, name) is getattr(Formula, name) for name in ("log_tail", "quantile", "deviation"))


class TailBound(Formula):
    """A user's inequality, from a nonincreasing function x -> bound on log P(S >= x).

    Args:
        log_tail: The function, of an array or of a single number.

    Raises:
        InputError: `log_tail` is not callable or, when evaluated, returns NaN or a probability.

    Example:
        >>> round(TailBound(lambda x: -x**2 / 2).quantile(0.01), 4)
        3.0349
    """

    def __init__(self, log_tail: Callable[[Any], Any]) -> None:
        if not callable(log_tail):
            raise_invalid_argument("log_tail", log_tail, "a function, such as lambda x: -x**2 / 2")
        self.function = log_tail

    def _call_function(self, x: Floats) -> Floats:
        jax = sys.modules.get("jax")  # a function written with jax.numpy would otherwise round to float32
        with jax.enable_x64(True) if jax else contextlib.nullcontext():
            try:
                return np.broadcast_to(np.asarray(self.function(x), dtype=float), x.shape)
            except TypeError, ValueError:  # the function accepts scalars only
                return np.array([float(self.function(point)) for point in x.tolist()])

    def _is_probability(self) -> bool:
        """Whether the function tends to 0 from above, as a probability does and a useful log-probability does not."""
        with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, ValueError):
            return bool(0 <= self._call_function(np.array([1e30]))[0] < 1e-6)
        return False

    def _compute_log_tail(self, x: Floats) -> Floats:
        values = self._call_function(x.copy())  # the function may modify its argument
        if values.min() >= 0 and values.max() > 0 and self._is_probability():
            raise_invalid_argument(
                f"log_tail({x[values.argmax()]:g})", values.max(), "the logarithm of a bound, not a probability"
            )
        if np.isnan(values).any():
            raise_invalid_argument(f"log_tail({x[np.isnan(values)][0]:g})", math.nan, "a number or -inf")
        return values

    def _evaluate_cached(self, kernel: _Kernel, points: Floats) -> Floats:
        return kernel(points)  # not cached: a user's function may change between calls


class Minimum(Formula):
    """The pointwise minimum of several bounds, which is itself a bound.

    Args:
        bounds: One or more `Bound` instances.

    Raises:
        InputError: `bounds` is empty, or has an element that is not a `Bound`.
    """

    def __init__(self, bounds: Iterable[Bound]) -> None:
        check_instance("bounds", bounds, Iterable, "a list of bounds")
        self.members = [
            bound
            if isinstance(bound, Formula)
            else TailBound(check_instance("each of bounds", bound, Bound, "Bernstein(V=1, delta=1)").log_tail)
            for bound in bounds
        ]
        if not self.members:
            raise_invalid_argument("bounds", self.members, "at least one bound")

    def _compute_log_tail(self, x: Floats) -> Floats:
        return np.minimum.reduce([member._evaluate_cached(member._compute_log_tail, x) for member in self.members])

    def _compute_deviation(self, u: Floats) -> Floats:
        return np.minimum.reduce([member._evaluate_cached(member._compute_deviation, u) for member in self.members])

    def _compute_log_mgf(self, s: Floats) -> Floats:
        return np.minimum.reduce([member._evaluate_cached(member._compute_log_mgf, s) for member in self.members])


class Constant(Formula):
    """S = 0: the functional is constant, or nothing that it depends on is random."""

    def _compute_log_tail(self, x: Floats) -> Floats:
        return np.full_like(x, -np.inf)

    def _compute_deviation(self, u: Floats) -> Floats:
        return np.zeros_like(u)

    def _compute_log_mgf(self, s: Floats) -> Floats:
        return np.zeros_like(s)
