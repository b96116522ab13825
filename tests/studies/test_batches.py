"""Studies whose scenarios are simulated together."""

import pandas as pd
import pytest

import markovbounds_jax as mb
from markovbounds_jax.engine import layouts
from markovbounds_jax.numerics import backend

pytestmark = pytest.mark.slow

REPLICATIONS = 3000
SWEEP = {"chain.coefficients": [[0.5], [0.9, -0.4], [0.6, -0.85, 0.3]], "n": [7, 30], "functional": ["sum_abs", "max"]}


def build_study(**changes):
    settings = {"chain": {"type": "periodic_ar"}, "replications": REPLICATIONS, "sweep": SWEEP}
    return mb.Study("tails", **settings | changes)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return mb.run_study(build_study(), tmp_path_factory.mktemp("batched"))


def test_each_scenario_has_the_statistics_of_its_own_paths(results):
    for index, scenario in enumerate(build_study().scenarios):
        paths = mb.simulate(scenario.outline.chain, 30, REPLICATIONS)[:, : scenario.n]
        values = paths.max(1) if isinstance(scenario.outline.functional, mb.Max) else abs(paths).sum(1)
        summary = results.scenarios.loc[index]
        assert summary["sd"] == pytest.approx(values.std(ddof=1), rel=1e-6)
        tails = results.read_rows("tails").loc[index].query("side == 'upper'")
        expected = [(values - summary["mean"] >= x).mean() for x in tails["x"]]
        assert list(tails["estimate"]) == pytest.approx(expected, abs=4 / REPLICATIONS)


def test_shards_and_extensions_give_identical_tables(results, tmp_path):
    mb.run_study(build_study(replications=1234), tmp_path, shard=(1, 2))
    for index in range(5):
        combined = mb.run_study(build_study(), tmp_path, shard=(index, 5))
    for name in results.tables:
        pd.testing.assert_frame_equal(combined.table(name), results.table(name), check_exact=True)


def test_members_may_differ_in_precision_or_fail_alone(tmp_path):
    sweep = {"chain.start": [0.5, 1e9], "chain.coefficients": [1.0, 1e300]}
    scenarios = mb.run_study(build_study(n=7, functional="sum", sweep=sweep), tmp_path).scenarios
    assert list(scenarios["status"]) == ["finished", "failed"] * 2
    assert list(scenarios["precision"][::2]) == ["float32", "float64"]
    assert list(scenarios["sd"][::2]) == pytest.approx([91**0.5] * 2, rel=0.05)  # 91 = 1 + 4 + ... + 36


def test_the_arrangement_for_a_gpu_gives_the_same_tables(tmp_path, monkeypatch):
    sweep = {"chain.noise": [mb.Gaussian(), mb.StudentT(2.5)], "chain.coefficients": [0.5, [0.9, -0.4]], "n": [7, 70]}
    study = build_study(functional="max", sweep=sweep, precision="float64")
    expected = mb.run_study(study, tmp_path / "default")
    monkeypatch.setattr(backend, "get_platform", lambda: "gpu")
    monkeypatch.setattr(layouts, "_GPU_SWEEP_BATCH_SIZE", 2**11)
    results = mb.run_study(study, tmp_path / "gpu")
    for name in ("scenarios", "tails", "tightness"):
        pd.testing.assert_frame_equal(results.table(name), expected.table(name), rtol=1e-7)
