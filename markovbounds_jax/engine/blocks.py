"""Jobs, and the evaluation of one block of replications on one device."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from markovbounds_jax.chains.draws import Draws, derive_stream_key
from markovbounds_jax.numerics.backend import compile_kernel, get_devices, is_cpu
from markovbounds_jax.numerics.types import PyTree


class JobCost(NamedTuple):
    """The cost of one replication, from which the engine selects a layout.

    Attributes:
        step_count: The work, in steps of a scalar chain.
        working_size: How many numbers it holds while it is measured.
        output_size: How many numbers its measurement and its summary hold.
        uses_barriers: Whether its speed depends on optimization barriers; see `compile_kernel`.
        has_dynamic_length: Whether `step_count` is data, so that one layout should serve many values of it.
    """

    step_count: int
    working_size: int
    output_size: int
    uses_barriers: bool = False
    has_dynamic_length: bool = False


class Job(eqx.Module):
    """What to compute for each replication. Numbers are leaves, so jobs that differ only in them compile once.

    Methods are traced with 64-bit types enabled. Simulate in ``draws.dtype``.
    """

    @property
    @abc.abstractmethod
    def cost(self) -> JobCost:
        """The work and the memory of one replication."""

    @abc.abstractmethod
    def measure(self, draws: Draws) -> PyTree:
        """Return a pytree of arrays, each with one entry per replication on its first axis."""

    def to_device_form(self) -> Job:
        """Return the equivalent job that a `Run` compiles. It may have as data what is static here, such as n."""
        return self


class Summary(eqx.Module):
    """Reduces a block's measurements, on the device, to arrays that add up over blocks."""

    @abc.abstractmethod
    def __call__(self, measured: PyTree, valid_mask: Array, /) -> PyTree:
        """Return a named tuple of totals over the rows in `valid_mask`. The other rows are arbitrary padding."""


@dataclass(frozen=True)
class Layout:
    """A block's program handles up to `batch_count` batches of `width` replications, simulated side by side.

    Attributes:
        tapers: Whether a run's last blocks are smaller, so that its threads finish together.
        max_batch_count: A smaller limit for long paths. Like `tapers`, it does not change the program.
        reduces_optimisation: Whether the program is optimised less, to compile sooner.
    """

    width: int
    batch_count: int
    tapers: bool = field(default=False, compare=False)
    max_batch_count: int | None = field(default=None, compare=False)
    reduces_optimisation: bool = False

    @property
    def capacity(self) -> int:
        """The rows of the program's output."""
        return self.width * self.batch_count

    @property
    def size(self) -> int:
        """The replications in a full block."""
        return self.width * min(self.batch_count, self.max_batch_count or self.batch_count)


@contextlib.contextmanager
def use_device(device: jax.Device | None) -> Iterator[jax.Device]:
    """Run kernels on `device`, or on the default one, with 64-bit types enabled."""
    device = device or get_devices()[0]
    with jax.enable_x64(True), jax.default_device(device):
        yield device


@dataclass(frozen=True)
class Block:
    """Consecutive replications of a job: the unit of work for threads, devices and cluster workers."""

    job: Job
    summary: Summary | None
    seed: int
    stream: int
    dtype: str
    layout: Layout
    first: int
    count: int
    uses_barriers: bool = False

    def measure(self, device: jax.Device) -> tuple[PyTree, Array]:
        """Return the padded measurements on the device, and the mask of valid rows. Call it under `use_device`."""
        key = derive_stream_key(self.seed, self.stream, self.first)
        address = np.array([*key, self.first % 2**32, self.count], np.uint32)
        program = compile_kernel(
            _measure_block,
            device.platform,
            2,
            3,
            barriers=self.uses_barriers,
            reduces_optimisation=self.layout.reduces_optimisation,
        )
        return program(self.job, address, self.layout, self.dtype)

    def evaluate(self, device: jax.Device | None = None) -> PyTree:
        """Return the summary as NumPy arrays or, without one, the measurements."""
        with use_device(device) as device:
            measured, valid_mask = self.measure(device)
            if self.summary is not None:
                return jax.device_get(compile_kernel(_summarise, device.platform)(self.summary, measured, valid_mask))
            # On a CPU, NumPy reads the rows without a copy; elsewhere the padding must not be transferred.
            rows = jax.device_get(measured) if is_cpu() else measured
            return jax.device_get(jax.tree.map(lambda leaf: leaf[: self.count], rows))


def _measure_block(job: Job, address: Array, layout: Layout, dtype: str) -> tuple[PyTree, Array]:
    key = address[:2]
    first = address[2]
    count = address[3].astype(jnp.int32)

    @jax.jit  # traced once, though used twice
    def measure_batch(index: Array) -> PyTree:
        replications = first + (index * layout.width).astype(jnp.uint32) + lax.iota(jnp.uint32, layout.width)
        return job.measure(Draws(key, replications, dtype))

    def store_batch(index: Array, buffers: PyTree) -> PyTree:
        def store_rows(buffer: Array, rows: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(buffer, rows, index * len(rows), 0, allow_negative_indices=False)

        return jax.tree.map(store_rows, buffers, measure_batch(index))

    valid_mask = lax.iota(jnp.int32, layout.capacity) < count
    if layout.batch_count == 1:
        return measure_batch(jnp.int32(0)), valid_mask
    buffers = jax.tree.map(
        lambda spec: jnp.zeros((layout.batch_count * spec.shape[0], *spec.shape[1:]), spec.dtype),
        jax.eval_shape(measure_batch, jnp.int32(0)),
    )
    return lax.fori_loop(jnp.int32(0), -(-count // layout.width), store_batch, buffers), valid_mask


def _summarise(summary: Summary, measured: PyTree, valid_mask: Array) -> PyTree:
    return summary(measured, valid_mask)
