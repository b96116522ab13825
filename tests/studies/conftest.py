"""Most tests share one shape of scenario, and so its compiled programs."""

import tomllib

import pandas as pd
import pytest

import markovbounds_jax as mb
from markovbounds_jax.engine import layouts
from markovbounds_jax.studies.execution import scheduler

STUDY = """\
kind = "tails"
seed = 3
replications = 300_000
n = 12
functional = { type = "max" }
bounds = ["bernstein", "mcdiarmid", "best"]
chain = { type = "periodic_ar", coefficients = [0.8, 0.3], noise = { type = "gaussian", scale = 1.0 } }

[sweep]
"chain.noise.scale" = [0.7, 1.0, 1.3, 1.9, 2.3]
"""


@pytest.fixture(scope="session")
def study_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="session")
def reference_results(study_file, tmp_path_factory):
    return mb.run_study(study_file, tmp_path_factory.mktemp("reference_results"))


@pytest.fixture(scope="session")
def build_study():
    """Return a factory for `STUDY` with overridden settings."""
    return lambda **changes: mb.Study(**tomllib.loads(STUDY) | changes)


@pytest.fixture(scope="session")
def assert_same_tables():
    def compare_tables(results, expected):
        assert results.complete and results.tables == expected.tables
        for name in expected.tables:
            pd.testing.assert_frame_equal(results.table(name), expected.table(name), check_exact=True)

    return compare_tables


@pytest.fixture
def small_work_items(monkeypatch):
    """One small block in each work item, and a checkpoint after each."""
    # Work items that finish together share a checkpoint, so there must be many more blocks than threads.
    monkeypatch.setattr(layouts, "_CPU_SWEEP_BLOCK_BYTES", 2**18)
    monkeypatch.setattr(scheduler, "_MIN_BATCH_WORK_STEPS", 1)
    for name in ("MIN_WORK_SECONDS", "WORK_SECONDS_PER_SLOT", "WORK_SECONDS_PER_SCENARIO", "MAX_SAVE_SECONDS"):
        monkeypatch.setattr(scheduler, name, 0)
