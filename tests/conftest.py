import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # several test processes share a GPU

import jax
import matplotlib
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
matplotlib.use("Agg")


def pytest_runtest_setup(item):
    if item.get_closest_marker("many_blocks") and jax.default_backend() != "cpu":
        pytest.skip("a GPU does this run in one block")
