"""Workers evaluate units of work concurrently: here on local threads, and in `cluster` on Dask."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, Self

import jax
import numpy as np

from markovbounds_jax.arguments import InputError, check_integer
from markovbounds_jax.engine.blocks import Block, Job, Summary
from markovbounds_jax.numerics.backend import DeviceThreadPool, get_devices, is_cpu
from markovbounds_jax.resources import count_cores

type Postprocess = Callable[[Any, Any], Any]  # (work, its result) -> what the future returns
type _Models = tuple[Job, Summary | None]

_MAX_THREAD_COUNT = 4096
_MAX_MMAP_THRESHOLD_BYTES = 31 * 2**20


class CodeMismatchError(InputError):
    """The code that would run is not the code that identifies the work. It stops a whole study."""


class Work(Protocol):
    """A `Block`, or other work that is distributed among devices in the same way."""

    def evaluate(self, device: jax.Device) -> Any: ...


class Workers(Protocol):
    """Evaluates work concurrently."""

    @property
    def capacity(self) -> int:
        """How many units of work to keep pending."""

    def submit(self, work: Work, /) -> Future[Any]: ...


class LocalWorkers:
    """Threads that distribute work among the devices of `get_devices`. Use it as a context manager.

    Args:
        threads: By default, enough to keep every core or GPU busy.
        postprocess: Each thread applies it to its own work and result.
    """

    def __init__(self, threads: int | None = None, postprocess: Postprocess | None = None) -> None:
        devices = get_devices()
        if threads is None:
            # Spare threads keep the devices busy while a result is handled.
            threads = count_cores() + 1 if is_cpu() else 2 * len(devices)
        thread_count = check_integer("threads", threads, minimum=1, maximum=_MAX_THREAD_COUNT)
        self.capacity = 2 * thread_count
        self._postprocess = postprocess or (lambda work, result: result)
        self._devices = itertools.cycle(devices)
        self._transferred_models: dict[jax.Device, tuple[_Models, _Models]] = {}
        self._pool = DeviceThreadPool(thread_count)
        _raise_mmap_threshold()

    def submit(self, work: Work) -> Future[Any]:
        device = next(self._devices)
        if not is_cpu() and isinstance(work, Block):
            job, summary = self._transfer_models((work.job, work.summary), device)
            work = dataclasses.replace(work, job=job, summary=summary)
        return self._pool.submit(self.evaluate, work, device)

    def evaluate(self, work: Work, device: jax.Device | None = None) -> Any:
        """Return the result of `work`, computed in the calling thread."""
        with jax.core.eval_context():  # the caller may be inside a `jit`
            return self._postprocess(work, work.evaluate(device or next(self._devices)))

    def _transfer_models(self, models: _Models, device: jax.Device) -> _Models:
        """Copy the models to the device once. A copy for each block would stall its queue."""
        previous, transferred = self._transferred_models.get(device, ((), models))
        if list(map(id, previous)) != list(map(id, models)):
            with jax.enable_x64(True):
                transferred = jax.device_put(models, device)
            self._transferred_models[device] = models, transferred
        return transferred

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)


@functools.cache
def _raise_mmap_threshold() -> None:
    """Once glibc has freed a buffer this large, it stops returning smaller ones to the system after every block."""
    np.empty(_MAX_MMAP_THRESHOLD_BYTES, np.uint8)


def map_ordered[W: Work](work_items: Iterable[W], workers: Workers) -> Iterator[tuple[W, Any]]:
    """Yield each item with its result, in order. At most `workers.capacity` are pending at a time."""
    remaining = iter(work_items)
    first_items = list(itertools.islice(remaining, 2))
    if len(first_items) == 1 and isinstance(workers, LocalWorkers):  # not worth a thread
        yield first_items[0], workers.evaluate(first_items[0])
        return
    pending: collections.deque[tuple[W, Future[Any]]] = collections.deque()
    for work in itertools.chain(first_items, remaining):
        pending.append((work, workers.submit(work)))
        if len(pending) >= workers.capacity:
            oldest, future = pending.popleft()
            yield oldest, future.result()
    for work, future in pending:
        yield work, future.result()
