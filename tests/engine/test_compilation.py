"""Numbers are data: new values of them compile nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import markovbounds_jax as mb
from markovbounds_jax.numerics import backend

pytestmark = pytest.mark.slow

LENGTHS = np.geomspace(5, 3000, 50).astype(int).tolist()


@pytest.fixture
def compilations():
    """The list grows by one with each compilation, in any thread."""
    durations = []

    def record_event(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield durations
    jax.monitoring.unregister_event_duration_listener(record_event)


def validate_periodic_chain(n, value):
    chain = mb.PeriodicAR(value * np.cos(np.arange(1 + n % 7)), mb.Laplace(value))
    return mb.validate(chain, mb.EmpiricalRisk(value), n, 1000)


def validate_closure(n, value):
    chain = mb.Autoregression(lambda t, x: value * jnp.tanh(x), rho=value)
    return mb.validate(chain, mb.Additive(lambda t, x: jnp.sin(value * x), value), n, 1000)


def simulate_chain(n, value):
    return mb.simulate(mb.TimeVaryingAR(lambda u: value * u), n, 10)


@pytest.mark.parametrize("call", [validate_periodic_chain, validate_closure, simulate_chain])
def test_other_lengths_and_parameters_compile_at_most_twice(call, compilations):
    call(100, 0.3)
    compilations.clear()
    for index, n in enumerate(LENGTHS):
        call(n, 0.31 + index / 100)
    assert len(compilations) <= 2


def test_a_study_of_several_noise_laws_compiles_as_much_as_one_law(compilations, tmp_path):
    def count_compilations(functional, laws):
        compilations.clear()
        sweep = {"chain.coefficients": [0.1, 0.2, 0.3], "chain.noise": laws}
        study = mb.Study("tails", chain={"type": "periodic_ar"}, functional=functional, n=3, sweep=sweep)
        assert mb.run_study(study, tmp_path / functional).complete
        return len(compilations)

    assert count_compilations("sum_abs", [mb.Gaussian()]) >= 2
    assert count_compilations("max", [mb.Gaussian(), mb.Uniform(1), mb.Laplace(1)]) == 2


def test_the_least_recently_used_program_is_dropped(compilations):
    def negate(x):
        return -x

    kernel = backend.compile_kernel(negate, backend.get_platform())
    kernel(np.zeros(1))
    kernel(np.zeros(1))
    assert len(compilations) == 1
    for signature in range(backend.MAX_PROGRAM_COUNT):
        backend._get_program(negate, "cpu", (), False, False, (), signature)
    kernel(np.zeros(1))
    assert len(compilations) == 2
