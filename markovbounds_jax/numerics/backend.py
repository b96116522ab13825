"""The devices that run kernels, and the compilation of kernels for them. No other module tests the platform."""

import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

MAX_PROGRAM_COUNT = 128  # a compiled program takes about 4 MB

# For programs that run side by side, one to a core.
_COMPILER_OPTIONS: dict[str, dict[str, str | int | bool]] = {
    # Splitting each of their small kernels among the cores would only add waiting.
    "cpu": {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"},
    # Autotuning takes seconds, and its choice, hence the rounding, varies by run.
    "gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}
_DEFAULT_DEVICE_BYTES = 2**33
_program_lock = threading.Lock()  # threads that need one program share its wrapper, and so its compilation


def get_platform() -> str:
    """Return the platform of the calling thread's default device. `jax.default_backend` ignores that setting."""
    selected = jax.default_device.value
    if selected is None:
        return jax.default_backend()
    return selected if isinstance(selected, str) else selected.platform


def is_cpu() -> bool:
    """Return whether the calling thread's kernels run on a CPU."""
    return get_platform() == "cpu"


def get_devices() -> list[jax.Device]:
    """Return the default device if one is set, otherwise all local devices of the default platform."""
    selected = jax.default_device.value
    return jax.local_devices(backend=selected) if isinstance(selected, str | None) else [selected]


@functools.cache
def get_memory_limit(device: jax.Device) -> int:
    """Return the bytes that JAX may allocate on an accelerator."""
    return (device.memory_stats() or {}).get("bytes_limit", _DEFAULT_DEVICE_BYTES)


class DeviceThreadPool(ThreadPoolExecutor):
    """A thread pool whose tasks inherit the default device of the thread that submits them."""

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        selected = jax.default_device.value

        def run_task() -> T:
            with jax.default_device(selected):
                return function(*args, **kwargs)

        return super().submit(run_task)


def describe_structure(tree: object) -> Hashable:
    """Return the pytree structure of `tree` and the shapes of its leaves, which identify a compiled program."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)


def compile_kernel[T](
    function: Callable[..., T],
    platform: str,
    *static: int,
    barriers: bool = False,
    reduces_optimisation: bool = False,
    donated: tuple[int, ...] = (),
) -> Callable[..., T]:
    """Return `function` under `jit`. Only the `MAX_PROGRAM_COUNT` most recently used programs are kept.

    Args:
        function: A pure function of positional arguments.
        platform: Selects the compiler's options.
        static: The indices of the static arguments.
        barriers: Whether its speed depends on `lax.optimization_barrier` keeping kernels apart.
        reduces_optimisation: Whether to trade run time for compilation time, in a program that does little work.
        donated: The indices of the arguments whose memory the result reuses.
    """

    def run_program(*arguments: Any) -> T:
        dynamic_arguments = [value for index, value in enumerate(arguments) if index not in static]
        signature = describe_structure(dynamic_arguments), tuple(arguments[index] for index in static)
        with _program_lock:
            program = _get_program(function, platform, static, barriers, reduces_optimisation, donated, signature)
        return program(*arguments)

    return run_program


@functools.lru_cache(MAX_PROGRAM_COUNT)
def _get_program(
    function: Callable[..., Any],
    platform: str,
    static: tuple[int, ...],
    barriers: bool,
    reduces_optimisation: bool,
    donated: tuple[int, ...],
    signature: Hashable,
) -> Callable[..., Any]:
    """JAX keeps a function's programs while the function lives, so each signature gets a wrapper of its own."""
    options = dict(_COMPILER_OPTIONS.get(platform, {}))
    if barriers and platform == "cpu":
        # This pass compiles a loop to one function, which cannot hold a barrier and is slower for wide kernels.
        options["xla_disable_hlo_passes"] = f"{options['xla_disable_hlo_passes']},small-while-loop-hoisting"
    if reduces_optimisation and platform == "cpu":
        options["xla_disable_hlo_passes"] = f"{options['xla_disable_hlo_passes']},while-loop-invariant-code-motion"
        options["xla_backend_optimization_level"] = 1

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        return function(*arguments)

    return jax.jit(wrapper, static_argnums=static, donate_argnums=donated, compiler_options=options)
