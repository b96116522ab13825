"""The per-step constants of a chain and a functional, from which every inequality is built."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from markovbounds_jax.arguments import Floats, check_floats, check_instance, raise_invalid_argument
from markovbounds_jax.bounds.contraction import MIN_FOLDED_LENGTH, compute_stepwise_weights, count_burn_in_cycles
from markovbounds_jax.bounds.noise_constants import Envelope

_ARRAY_FIELDS = ("rho", "lipschitz", "gain", "diameters", "structural")
_MAX_CYCLE_LENGTH = 2**14


@dataclass(frozen=True)
class StepConstants:
    """Constants of a path x[0..n-1]. Every array has length n, and entry t belongs to the step that makes x[t].

    Attributes:
        rho: E d(F_t(x, e), F_t(x', e)) <= rho[t] d(x, x'). Entry 0 is 0. Entries may exceed 1.
        lipschitz: |f(x) - f(x')| <= sum_t lipschitz[t] d(x[t], x'[t]). Entries are inf if f is not Lipschitz.
        start: The law of x[0].
        noise: The law of e.
        gain: C_t times the noise scale of step t: d(F_t(x, e), F_t(x, e')) <= gain[t] |e - e'|. Entry 0 is 1.
            None if the chain declares no C.
        diameters: The M_t that the chain declares, if any. Entry 0 is ignored: `start` knows its own.
        structural: Numbers that may replace K_t = lipschitz[t] + rho[t+1] K_{t+1}, from signs, from the form of
            a loss or from products of matrices. The paper's own bounds never use them.

    Raises:
        InputError: An array has a negative entry or a shape other than (n,), or a law is not an `Envelope`.
    """

    rho: Floats
    lipschitz: Floats
    start: Envelope
    noise: Envelope
    gain: Floats | None
    diameters: Floats | None = None
    structural: Floats | None = None

    def __post_init__(self) -> None:
        for name in ("start", "noise"):
            check_instance(name, getattr(self, name), Envelope, "envelopes.gaussian(1.0)")
        shape = np.shape(self.rho)
        if len(shape) != 1 or not shape[0]:
            raise_invalid_argument("the shape of rho", shape, "(n,) with n at least 1")
        for name in _ARRAY_FIELDS:
            value = getattr(self, name)
            if value is None and name not in ("rho", "lipschitz"):
                continue
            if np.shape(value) != shape:
                raise_invalid_argument(f"the shape of {name}", np.shape(value), f"{shape}, that of rho")
            object.__setattr__(self, name, _check_nonnegative(name, value, require_finite=name in ("rho", "gain")))

    def __repr__(self) -> str:
        with np.printoptions(threshold=12, precision=6):
            return "\n".join(f"{name:10}  {value}" for name, value in vars(self).items())

    @property
    def n(self) -> int:
        return len(self.rho)

    def _replace_unchecked(self, **arrays: Floats | None) -> StepConstants:
        """Return a copy with `arrays` replaced, which must be valid by construction."""
        steps = object.__new__(type(self))
        vars(steps).update(vars(self), **arrays)
        return steps

    def uniform(self) -> StepConstants:
        """Apply the paper's assumptions: the maximum rho, Lipschitz constant and gain at every step.

        Returns:
            The uniform constants. The diameters are unchanged, since Proposition 3.2 lets them vary.
        """

        def fill_with_maximum(values: Floats, first: float) -> Floats:
            filled = values[1:].max(initial=0, keepdims=True).repeat(len(values))
            filled[0] = first
            return filled

        return self._replace_unchecked(
            rho=fill_with_maximum(self.rho, 0),
            lipschitz=self.lipschitz.max(keepdims=True).repeat(self.n),
            gain=None if self.gain is None else fill_with_maximum(self.gain, 1),
            diameters=self.compute_step_diameters(),
            structural=None,
        )

    def fold_cycles(self) -> tuple[StepConstants, Floats]:
        """Remove the repeated cycles in which K_t has converged to a periodic sequence.

        Returns:
            The constants of a shorter path with the same weights, and the multiplicity of each of its steps.
        """
        if self.n < MIN_FOLDED_LENGTH:
            return self, np.ones(self.n)
        arrays = {name: values for name in _ARRAY_FIELDS if (values := getattr(self, name)) is not None}
        period, cycle_count = _find_periodic_prefix([values[1:] for values in arrays.values()])
        rho = self.rho[1 : 1 + period]
        max_rho = self.rho[1:].max()  # the convergence rate of the paper's weights
        burn_in_count = count_burn_in_cycles(np.full(period, max_rho) if max_rho < 1 else rho)
        # Where the recursion for K_t diverges, it is `structural` that is periodic, once the recursion exceeds it.
        needs_structural = burn_in_count == math.inf and self.structural is not None
        if needs_structural:
            burn_in_count = count_burn_in_cycles(1 / rho)
        removed_cycle_count = int(max(0, cycle_count - burn_in_count))
        if not removed_cycle_count:
            return self, np.ones(self.n)
        shortened = {
            name: np.append(values[0], values[1 + removed_cycle_count * period :]) for name, values in arrays.items()
        }
        folded = self._replace_unchecked(**shortened)
        if needs_structural and (folded.K()[: 1 + period] < shortened["structural"][: 1 + period]).any():
            return self, np.ones(self.n)
        repeats = np.ones(folded.n)
        repeats[1 : 1 + period] += removed_cycle_count
        return folded, repeats

    def K(self) -> Floats:
        """Compute the Lipschitz constant in x[t] of E[f | x[0..t]].

        Returns:
            For each t, the value from Lemma 3.1, or `structural[t]` if that is smaller.
        """
        K = compute_stepwise_weights(self.rho, self.lipschitz)
        return K if self.structural is None else np.minimum(K, self.structural)

    def compute_step_diameters(self) -> Floats:
        """Compute the M_t of Proposition 3.2.

        Returns:
            For each t, the smaller of the declared diameter and the gain times the noise's diameter.
        """
        M = np.full(self.n, math.inf) if self.gain is None else multiply_nonnegative(self.gain, self.noise.diameter)
        if self.diameters is not None:
            M = np.minimum(M, self.diameters)
        M[0] = self.start.diameter
        return M


def _check_nonnegative(name: str, value: ArrayLike, *, require_finite: bool) -> Floats:
    """Return `value` as a nonnegative float array. A valid array is not copied, as it may be long."""
    if (
        type(value) is np.ndarray
        and value.dtype == float
        and value.min() >= 0
        and (not require_finite or value.max() < np.inf)
    ):
        return value
    is_infinite = (np.asarray(value) == math.inf) & (not require_finite)
    return np.where(
        is_infinite,
        math.inf,
        check_floats(name, np.where(is_infinite, 0, value) if is_infinite.any() else value, minimum=0),
    )


def _find_periodic_prefix(arrays: list[Floats]) -> tuple[int, int]:
    """Return a common period of the prefixes of `arrays`, and the number of complete cycles in that prefix."""
    length = len(arrays[0])
    period = 1
    window = min(length // 4, _MAX_CYCLE_LENGTH)
    for values in arrays:
        shift = values[1 : 2 * window].tobytes().find(values[:window].tobytes())
        period = math.lcm(period, 1 + shift // values.itemsize)
        if not 0 < period <= window:
            return 1, 0
    for values in arrays:
        changed = values[period:length] != values[: length - period]
        length = period + int(changed.argmax()) if changed.any() else length
    return period, length // period


@np.errstate(invalid="ignore", over="ignore")
def multiply_nonnegative(a: Floats | float, b: Floats | float) -> Floats:
    """Return `a` * `b` with 0 * inf = 0, so that a deterministic or zero-weight step contributes nothing."""
    return np.fmax(np.multiply(a, b), 0.0)
