import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import markovbounds_jax as mb
from markovbounds_jax.engine import sweep_planning
from markovbounds_jax.engine.blocks import Layout, use_device
from markovbounds_jax.engine.runs import Run
from markovbounds_jax.engine.values import ValuesJob
from markovbounds_jax.functionals.base import prepare_model

SEED = 5
PATH_COUNT = 20
ORACLES = {
    mb.Sum: lambda paths: paths.reshape(len(paths), -1).sum(1),
    mb.SumAbs: lambda paths: np.linalg.norm(paths.reshape(*paths.shape[:2], -1), axis=2).sum(1),
    mb.Max: lambda paths: paths.reshape(len(paths), -1).max(1),
    mb.Last: lambda paths: paths[:, -1],
}


def build_jobs(chains, functionals, lengths):
    return [ValuesJob(*prepare_model(*scenario)) for scenario in itertools.product(chains, functionals, lengths)]


def simulate_sweep(sweep, dtype="float64"):
    job, positions = sweep.build_job(sweep.select_layout(dtype))
    (block,) = Run(job, PATH_COUNT, SEED, dtype, layout=Layout(32, 1)).iterate_blocks()
    with use_device(None) as device:
        return np.asarray(block.measure(device)[0])[0, positions, :PATH_COUNT]


def build_tanh_chain(slope):
    return mb.Autoregression(lambda t, x: slope * jnp.tanh(x), abs(slope))


MATRIX = np.array([[[0.5, 0.2], [-0.1, 0.4]]])
GRIDS = {
    "periods and lengths": (
        [mb.PeriodicAR(np.cos(np.arange(period) + index)) for period in (1, 2, 7) for index in range(4)],
        [mb.Sum(), mb.SumAbs(), mb.Max()],
        [1, 2, 8, 9, 10, 129, 137, 300],
    ),
    "scales and starts": (
        [mb.PeriodicAR(0.5, mb.Laplace(scale), start=scale) for scale in (0.5, 1, 3)],
        [mb.Max()],
        [9],
    ),
    "long periods": ([mb.PeriodicAR(np.cos(np.arange(period))) for period in range(140, 149)], [mb.Sum()], [700]),
    "a shared table": (
        [mb.PeriodicAR(np.cos(np.arange(5000)), intercepts=[value, 1, 2]) for value in (3, 4)],
        [mb.Sum()],
        [5000],
    ),
    "closures": ([build_tanh_chain(slope) for slope in (0.3, -0.7, 0.9)], [mb.SumAbs()], [5, 40]),
    "vectors": ([mb.PeriodicAR(k * MATRIX, mb.VectorGaussian(np.eye(2) + 1)) for k in (1, -1)], [mb.SumAbs()], [4, 21]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_is_one_sweep_that_matches_numpy_on_the_paths(name):
    jobs = build_jobs(*GRIDS[name])
    planned = sweep_planning.plan_sweeps(jobs)
    assert len(planned) == -(-len(jobs) // sweep_planning.MAX_SCENARIO_COUNT)
    assert_matches_numpy(jobs, planned)


def assert_matches_numpy(jobs, planned):
    longest = max(job.n for job in jobs)
    assert sorted(index for indices, _ in planned for index in indices) == list(range(len(jobs)))
    for indices, sweep in planned:
        for index, values in zip(indices, simulate_sweep(sweep), strict=True):
            job = jobs[index]
            paths = mb.simulate(job.chain, longest, PATH_COUNT, seed=SEED)[:, : job.n]
            np.testing.assert_allclose(values, ORACLES[type(job.functional)](paths), rtol=1e-11, atol=1e-11)


@pytest.mark.slow
def test_laws_share_a_program_and_keep_their_draws():
    laws = [mb.Uniform(2), mb.StudentT(4), mb.Gaussian(3), mb.StudentT(5)]
    jobs = build_jobs([mb.PeriodicAR(slope, law) for law in laws for slope in (0.5, -0.9)], [mb.Max()], [5, 50])
    planned = sweep_planning.plan_sweeps(jobs)
    assert (len(planned), len({sweep.program_key for _, sweep in planned})) == (4, 1)
    assert_matches_numpy(jobs, planned)


@pytest.mark.slow
def test_every_built_in_scalar_law_can_share_a_program():
    laws = [mb.Gaussian(), mb.Uniform(2), mb.Rademacher(), mb.Laplace(), mb.Gamma(2), mb.Beta(2, 3), mb.StudentT(4)]
    laws += [mb.TruncatedNormal(-1, 2), *(mb.Empirical(np.arange(size) ** 2.0) for size in (3, 5000))]
    jobs = build_jobs([mb.PeriodicAR(0.5, law) for law in laws], [mb.Sum()], [4, 9])
    planned = sweep_planning.plan_sweeps(jobs)
    assert len({sweep.program_key for _, sweep in planned}) == 2
    assert_matches_numpy(jobs, planned)


class CentredChain(mb.AdditiveChain):
    """It reads its noise law in `drift`."""

    slope: float

    def __init__(self, slope, noise):
        self.slope = slope
        self.set_laws(noise, 0.0)

    def drift(self, t, x):
        return self.slope * x - self.noise.from_normal(jnp.ones(1))[0]


@pytest.mark.slow
def test_a_users_chain_keeps_its_noise_law():
    chains = [CentredChain(slope, law) for law in (mb.Uniform(2), mb.Gaussian(3)) for slope in (0.5, -0.9)]
    jobs = build_jobs(chains, [mb.Sum()], [5])
    assert_matches_numpy(jobs, sweep_planning.plan_sweeps(jobs))


@pytest.mark.slow
def test_selecting_members_changes_no_bit():
    chains = [mb.PeriodicAR([slope, 0.37]) for slope in np.linspace(-0.9, 0.9, 19)]
    ((_, sweep),) = sweep_planning.plan_sweeps(build_jobs(chains, [mb.SumAbs()], [13, 150]))
    indices = [36, 2, 21]
    np.testing.assert_array_equal(
        simulate_sweep(sweep.select(indices), "float32"), simulate_sweep(sweep, "float32")[indices]
    )


def test_functionals_and_lengths_share_a_path_and_laws_do_not():
    chains = [mb.PeriodicAR(0.5, noise) for noise in (mb.Gaussian(), mb.StudentT(4), mb.StudentT(5))]
    planned = list(sweep_planning.plan_sweeps(build_jobs(chains, [mb.Sum(), mb.Max()], [5, 50, 500])))
    assert [(len(indices), len(sweep.rows)) for indices, sweep in planned] == [(6, 1)] * 3


def test_models_that_depend_on_n_are_not_read_as_prefixes():
    jobs = build_jobs([mb.TimeVaryingAR(lambda u: u)], [mb.Sum()], [5, 6])
    jobs += build_jobs([mb.PeriodicAR(0.5)], [mb.Last(), mb.EmpiricalRisk(0.5)], [5, 6])
    assert all(len(sweep.lengths) == 1 for _, sweep in sweep_planning.plan_sweeps(jobs))


def test_a_large_family_is_split_evenly_into_sweeps_with_one_program():
    jobs = build_jobs([mb.PeriodicAR(slope) for slope in np.linspace(0, 0.9, 300)], [mb.Sum()], [10])
    planned = [sweep for _, sweep in sweep_planning.plan_sweeps(jobs)]
    assert [len(sweep.members) for sweep in planned] == [100] * 3
    assert len({sweep.program_key for sweep in planned}) == 1
