"""Validation of users' arguments. Every error names the argument, the value received and the value expected."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import jax

from markovbounds_jax.resources import measure_available_memory

Floats = NDArray[np.float64]
type Seed = int | jax.Array

MAX_SEED = 2**128 - 1
_COVARIANCE_TOLERANCE = 1e-6  # relative to the largest eigenvalue; it admits a matrix computed in float32
_MAX_UNCHECKED_BYTES = 2**26  # measuring the available memory costs more than an allocation of this size


class InputError(ValueError):
    """An argument or a file that cannot be used."""


class NonFiniteError(InputError):
    """Some paths overflowed or became NaN. Excluding them would bias every result.

    Args:
        count: The number of those paths.
        replications: The number of paths that were checked.
    """

    def __init__(self, count: int, replications: int) -> None:
        super().__init__(count, replications)

    def __str__(self) -> str:
        return (
            "{:,} of {:,} paths overflowed or turned NaN: check that the chain contracts, and that its functions are "
            "defined at every state it reaches (an array index out of range gives NaN)"
        ).format(*self.args)


def raise_invalid_argument(name: str, value: object, expected: str) -> NoReturn:
    """Raise the one-line `InputError` '`name` must be `expected`, got `value`'."""
    python_value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    raise InputError(f"{name} must be {expected}, got {' '.join(reprlib.repr(python_value).split())}")


def check_integer(name: str, value: Any, *, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an integer in [minimum, maximum]. An integral float such as 1e6 is accepted."""
    if type(value) is int and minimum <= value and (maximum is None or value <= maximum):
        return value
    number = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (
        is_number and minimum <= number < math.inf and number == int(number) and (maximum is None or number <= maximum)
    ):
        raise_invalid_argument(
            name, value, f"an integer from {minimum} " + ("up" if maximum is None else f"to {maximum:,}")
        )
    return int(number)


def check_seed(seed: object) -> int:
    """Return a seed as an integer in [0, `MAX_SEED`]. `jax.random.key(k)` and `jax.random.PRNGKey(k)` give k.

    JAX is imported only if `seed` is a typed key.
    """
    dtype = getattr(seed, "dtype", None)
    is_typed_key = str(dtype).startswith("key<")
    if not (is_typed_key or (dtype == np.uint32 and getattr(seed, "shape", None) == (2,))):
        return check_integer("seed", seed, maximum=MAX_SEED)
    try:
        words = np.asarray(jax.random.key_data(seed) if is_typed_key else seed)  # type: ignore[arg-type]
    except TypeError:
        raise InputError("seed is a traced key: pass it from outside jax.jit and jax.vmap") from None
    if words.ndim != 1:
        raise_invalid_argument("the shape of seed", words.shape[:-1], "(), a single key")
    if np.array_equal(words[:2], words[2:]):  # the "rbg" generators store k twice
        words = words[:2]
    return int.from_bytes(words.astype(">u4").tobytes())


def check_floats(
    name: str,
    value: Any,
    *,
    minimum: float | None = None,
    greater_than: float | None = None,
    maximum: float | None = None,
    less_than: float | None = None,
) -> Floats:
    """Return a float64 copy of `value`, of any shape, after checking that each entry is finite and within limits."""
    try:
        if value is None or np.asarray(value).dtype.kind not in "iufbO":
            raise TypeError
        if hasattr(value, "mask") and np.ma.is_masked(value):  # conversion would unmask the masked entries
            raise TypeError
        array = np.array(value, dtype=np.float64)
    except TypeError, ValueError, OverflowError:
        raise_invalid_argument(name, value, "a real number or a rectangular array of them")
    is_valid = np.isfinite(array)
    requirements = ["finite"]
    for limit, description, compare in (
        (minimum, "at least", np.greater_equal),
        (greater_than, "above", np.greater),
        (maximum, "at most", np.less_equal),
        (less_than, "below", np.less),
    ):
        if limit is not None:
            is_valid = is_valid & compare(array, limit)
            requirements.append(f"{description} {limit:g}")
    if not is_valid.all():
        raise_invalid_argument(name, array[~is_valid].flat[0], " and ".join(requirements))
    return array


def _is_within_limits(
    value: float,
    minimum: float | None = None,
    greater_than: float | None = None,
    maximum: float | None = None,
    less_than: float | None = None,
) -> bool:
    return (
        math.isfinite(value)
        and (minimum is None or value >= minimum)
        and (greater_than is None or value > greater_than)
        and (maximum is None or value <= maximum)
        and (less_than is None or value < less_than)
    )


def check_float(name: str, value: object, **limits: float | None) -> float:
    """Return `value` as one finite number within `limits`, which are those of `check_floats`."""
    if isinstance(value, float) and _is_within_limits(value, **limits):  # ten times faster than the general case
        return float(value)
    array = check_floats(name, value, **limits)
    if array.ndim:
        raise_invalid_argument(name, value, "one number")
    return float(array)


def check_covariance(covariance: ArrayLike) -> Floats:
    """Return `covariance` in float64 after checking that it is a symmetric, positive semidefinite matrix."""
    matrix = check_floats("covariance", covariance)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise_invalid_argument("the shape of covariance", matrix.shape, "(d, d)")
    eigenvalues = np.linalg.eigvalsh(matrix)
    tolerance = _COVARIANCE_TOLERANCE * eigenvalues[-1]
    if np.abs(matrix - matrix.T).max() > tolerance or eigenvalues[0] < -tolerance:
        raise_invalid_argument("covariance", matrix, "symmetric and positive semidefinite")
    return matrix


def check_choice(name: str, value: object, options: Collection[str]) -> str:
    """Return `value` if it is in `options`. The error suggests the closest option."""
    if not (isinstance(value, str) and value in options):
        matches = difflib.get_close_matches(str(value), options, n=1)
        hint = f" (did you mean {matches[0]!r}?)" if matches else ""
        raise_invalid_argument(name, value, f"one of {', '.join(map(repr, options))}{hint}")
    return value


def check_instance[T](name: str, value: Any, expected_type: type[T] | Any, example: str) -> T:
    """Return `value` if it is an instance of `expected_type`, which may be abstract. The error quotes `example`."""
    if not isinstance(value, expected_type):
        raise_invalid_argument(name, value, f"a {expected_type.__name__}, such as {example}")
    return value


def require_finite(values: ArrayLike) -> None:
    """Raise `NonFiniteError` if a replication, indexed by the first axis of `values`, has an infinite or NaN entry."""
    is_finite: NDArray[np.bool_] = np.isfinite(np.asarray(values))
    if not is_finite.all():
        valid_count = np.count_nonzero(is_finite.reshape(len(is_finite), -1).all(axis=1))
        raise NonFiniteError(len(is_finite) - int(valid_count), len(is_finite))


def require_memory(byte_count: int, description: str) -> None:
    """Raise `InputError`, before the allocation, if the host has fewer than `byte_count` bytes available."""
    if byte_count > _MAX_UNCHECKED_BYTES and byte_count > (available_bytes := measure_available_memory()):
        raise InputError(
            f"{description} would need {byte_count / 2**30:,.1f} GiB of memory, and "
            f"{available_bytes / 2**30:,.1f} GiB are free: ask for fewer replications or a smaller n"
        )
