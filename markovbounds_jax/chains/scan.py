"""The parts of the scan over time: noise tiles, kernels of several steps, and whole paths.

The batch of replications is the last axis. All functions are pure, follow the precision of `draws`, and work under
`jit`, `vmap` and `grad`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from markovbounds_jax.arguments import Seed
from markovbounds_jax.chains.base import Chain
from markovbounds_jax.chains.draws import Draws, check_draws
from markovbounds_jax.chains.latent import LatentChain, observe_states
from markovbounds_jax.chains.noise.base import Noise
from markovbounds_jax.chains.noise.choice import NoiseChoice
from markovbounds_jax.chains.parameters import cast_floats
from markovbounds_jax.chains.periodic import slice_windows
from markovbounds_jax.numerics.backend import is_cpu
from markovbounds_jax.numerics.reductions import materialise_arrays

type Index = int | Array  # an int gives a loop a static trip count, which `grad` needs
type State = Array | tuple[Array, ...]  # of a batch; a latent state is a tuple of its coordinates
type NoiseTile = Callable[[Index, int], list[Array]]  # (first pair in the tile, pair count) -> the noise of each step

_CPU_TILE_SIZE = 2**15  # draws; a tile stays in a core's cache
_VECTOR_WIDTH = 16
_KERNEL_LENGTH = 8
_GPU_KERNEL_LENGTH = 8
_GPU_KERNEL_COUNT = 64
_NARROW_KERNEL_LENGTH = 4  # XLA compiles a loop to one function only if its body is small


class Step(NamedTuple):
    """One transition: x is x[t], and previous is x[t - 1]."""

    t: Array
    previous: Array
    x: Array


class Tiling(NamedTuple):
    """A kernel takes `kernel_length` steps, and a tile holds the noise of `kernel_count` kernels.

    A fold splits each kernel into `stage_count` stages. Two stages alternate between buffers, which saves a copy.
    """

    kernel_length: int
    kernel_count: int
    stage_count: int = 1

    @classmethod
    def from_width(cls, width: int) -> Tiling:
        """Select the tiling for `width` numbers a step."""
        if not is_cpu():
            return cls(_GPU_KERNEL_LENGTH, _GPU_KERNEL_COUNT)
        kernel_length = _NARROW_KERNEL_LENGTH if width < _VECTOR_WIDTH else _KERNEL_LENGTH
        return cls(kernel_length, max(1, _CPU_TILE_SIZE // (kernel_length * width)))

    @property
    def pair_count(self) -> int:
        """The pairs of steps in a kernel."""
        return self.kernel_length // 2

    @property
    def step_count(self) -> int:
        return self.kernel_length * self.kernel_count


def run_loop[Carry](count: Index, run_iteration: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """`lax.fori_loop` from 0 with an int32 index, and with no loop for a static count of 0 or 1."""
    if not isinstance(count, int):
        return lax.fori_loop(np.int32(0), count.astype(jnp.int32), run_iteration, carry)
    if count <= 1:
        return run_iteration(jnp.zeros((), jnp.int32), carry) if count else carry
    return lax.fori_loop(0, count, lambda index, carry: run_iteration(index.astype(jnp.int32), carry), carry)


def sample_initial_states(chain: Chain, draws: Draws) -> Array:
    """Return x[0] of each replication, of shape (batch,) or (d, batch)."""
    return cast_floats(chain.start, draws.dtype).sample(draws.replace(pairs=-1))[0].astype(draws.dtype)


def sample_noise_tile(
    noise: Noise | NoiseChoice, draws: Draws, offset: Array, step_count: int, *, shared: bool = False
) -> NoiseTile:
    """Provide the noise of the `step_count` steps that follow step `offset`. Both numbers are even.

    A CPU stores the whole tile. A GPU samples on demand: into registers, or into memory if the noise is `shared` among
    scenarios.
    """
    get_row = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    stored_halves = _store_noise(noise, draws, offset // 2, step_count // 2) if is_cpu() else None

    def get_noises(first_pair: Index, pair_count: int) -> list[Array]:
        pairs = range(pair_count)
        if stored_halves is not None:
            return [get_row(half, first_pair + pair) for pair in pairs for half in stored_halves]
        if shared or isinstance(noise, NoiseChoice):
            halves = _store_noise(noise, draws, offset // 2 + first_pair, pair_count)
            return [half[pair] for pair in pairs for half in halves]
        return [row for pair in pairs for row in noise.sample(draws.replace(pairs=offset // 2 + first_pair + pair))]

    return get_noises


def _store_noise(noise: Noise | NoiseChoice, draws: Draws, first_pair: Array, pair_count: int) -> Sequence[Array]:
    """Return the noise of both steps of consecutive pairs, each of shape (pair_count, *noise.shape, batch)."""
    if isinstance(noise, NoiseChoice):
        return noise.apply(lambda law: _store_noise(law, draws, first_pair, pair_count))
    offsets = lax.iota(np.int32, pair_count)
    if not is_cpu():
        return lax.optimization_barrier(noise.sample(draws.replace(pairs=first_pair + offsets)))
    if len(draws.replications) > 1:
        return materialise_arrays(noise.sample(draws.replace(pairs=first_pair + offsets, staged=True)))
    # Only the last axis is vectorised, so the steps of a single path are placed there.
    replications = jnp.repeat(draws.replications, pair_count)
    time_batched_draws = draws.replace(replications=replications, pairs=first_pair, leads=offsets, staged=True)
    return [jnp.moveaxis(half, -1, 0)[..., None] for half in materialise_arrays(noise.sample(time_batched_draws))]


def step_batch(chain: Chain, t: Array, x: Array, noise: Array) -> Array:
    """Return x[t] from x[t - 1], for a batch on the last axis."""
    return jax.vmap(chain.step, (None, -1, -1), -1)(t, x, noise).astype(x.dtype)


def split_state(chain: Chain, x: Array) -> State:
    """Return a batch of states as kernels carry it. Separate coordinates fuse into one kernel, unlike stacked ones."""
    return tuple(x) if isinstance(chain, LatentChain) else x


def take_steps(
    chain: Chain, state: State, offset: Array, noises: Sequence[Array], n: Index
) -> tuple[State, list[Step]]:
    """Take one step for each of `noises` from the state at `offset`. Return the last state and the observed steps.

    Steps past the end of the path repeat t = n - 1.
    """
    x = state[0] if isinstance(state, tuple) else state
    time_dtype = f"int{jnp.finfo(x.dtype).bits}"
    steps = []
    for index, noise in enumerate(noises, 1):
        t = lax.min(offset + index, jnp.asarray(n - 1, jnp.int32)).astype(time_dtype)
        if isinstance(chain, LatentChain):
            coordinates = jax.vmap(chain.advance, (None, -1, -1), -1)(t, tuple(state), noise)
            state = tuple(coordinate.astype(x.dtype) for coordinate in coordinates)
            next_x = state[0]
        else:
            next_x = step_batch(chain, t, x, noise)
            if not chain.propagates_overflow:
                next_x += 0 * x  # NaN once x is not finite, so that the last state shows any overflow
            state = next_x
        steps.append(Step(t, x, next_x))
        x = next_x
    return state, steps


def paths(chain: Chain, n: int, draws: Draws | Seed) -> Array:
    """Simulate whole paths. The pure kernel under `simulate`.

    Args:
        chain: The chain.
        n: The length of a path.
        draws: The replications to simulate, and their precision; or a key, for one replication.

    Returns:
        An array of shape (n, batch) or (n, d, batch). A path that overflows ends infinite or NaN.

    Raises:
        InputError: `draws` is neither a `Draws` nor a seed, or the model does not fit `n`.

    Example:
        >>> import markovbounds_jax as mb
        >>> mb.paths(mb.PeriodicAR(0.5), 10, mb.Draws.from_seed(0, 4)).shape
        (10, 4)
    """
    chain = chain.bind(n)
    draws = check_draws(draws)
    return simulate_segment(chain, n, draws, sample_initial_states(chain, draws), 0, n - 1)


def simulate_segment(chain: Chain, n: Index, draws: Draws, state: Array, start_time: Index, step_count: int) -> Array:
    """Return the observed x[start_time] and the next `step_count` values of a prepared chain, from `state`.

    `start_time` is even. Rows beyond x[n - 1] are padding.
    """
    chain = cast_floats(chain, draws.dtype)
    tiling = _fit_tiling(Tiling.from_width(state.size), step_count)
    tile_count = -(-step_count // tiling.step_count)

    def run_tile(tile_index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        tile_offset = start_time + tile_index * tiling.step_count
        get_noises = sample_noise_tile(chain.noise, draws, tile_offset, tiling.step_count)
        windowed_chain = slice_windows(chain, tile_offset + 1, tiling.step_count)

        def run_kernel(kernel_index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            x, buffer = carry
            offset = tile_offset + kernel_index * tiling.kernel_length
            noises = get_noises(kernel_index * tiling.pair_count, tiling.pair_count)
            x, steps = take_steps(windowed_chain, x, offset, noises, n)
            latent_rows = x[1:] if isinstance(x, tuple) else ()
            rows = [step.x for step in steps]
            if not chain.shape:
                fused = materialise_arrays([*rows, *latent_rows])
                rows, latent_rows = fused[: len(rows)], fused[len(rows) :]
            row_index = offset - start_time + 1
            buffer = lax.dynamic_update_slice_in_dim(
                buffer, jnp.stack(rows), row_index, 0, allow_negative_indices=False
            )
            return (rows[-1], *latent_rows) if isinstance(x, tuple) else rows[-1], buffer

        return run_loop(tiling.kernel_count, run_kernel, carry)

    first_row = observe_states(chain, state)
    carry = (
        split_state(chain, state),
        jnp.broadcast_to(first_row, (1 + tile_count * tiling.step_count, *first_row.shape)),
    )
    if not isinstance(n, int):  # skip the tiles that hold only padding
        used_tile_count = jnp.minimum(tile_count, -((start_time + 1 - n) // tiling.step_count))
        return run_loop(used_tile_count, run_tile, carry)[1][: step_count + 1]
    return run_loop(tile_count, run_tile, carry)[1][: step_count + 1]


def _fit_tiling(tiling: Tiling, step_count: int) -> Tiling:
    """Adjust a tiling so that equal tiles cover `step_count` steps with little padding."""
    kernel_length = tiling.kernel_length
    if step_count <= 10:
        return Tiling(max(2, step_count + step_count % 2), 1)
    if kernel_length == _KERNEL_LENGTH:  # keep it unless its padding exceeds 2% of the path
        kernel_length = min((8, 10, 6), key=lambda length: 50 * (-step_count % length) // step_count)
    kernel_count = -(-step_count // kernel_length)
    tile_count = -(-kernel_count // tiling.kernel_count)
    return Tiling(kernel_length, -(-kernel_count // tile_count))
