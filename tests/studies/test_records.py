"""Batched records round-trip through the store, independently of the other records in their file."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import markovbounds_jax as mb
from markovbounds_jax.studies.storage.checkpoints import CheckpointIndex, SimulationState
from markovbounds_jax.studies.storage.exact_totals import ExactTotals
from markovbounds_jax.studies.storage.manifest import FORMAT_VERSION, Manifest, Point
from markovbounds_jax.studies.storage.store import Store


def make_scenario(index):
    return SimpleNamespace(
        has_rare_tails=False,
        rare_tails=None,
        name=f"scenario {index}",
        simulation=f"simulation {index}",
        replications=10,
    )


def test_tables_are_read_in_grid_order_across_files(tmp_path):
    labels = [["a", "b"], ["a", "b"], [], ["ab", None, "é"], ["b", "a"], ["a", "b"]]
    tables = [
        {
            "objects": np.array(names, object),
            "strings": np.array([str(name) for name in names], str),
            "value": np.array([index + 0.5, np.nan, np.inf][: len(names)]),
        }
        for index, names in enumerate(labels)
    ]
    store = Store(tmp_path)
    points = [Point(make_scenario(index).name, 10, {}) for index in (0, 1, 2, 3, 4, 5, 0)]
    store.start_run(Manifest(FORMAT_VERSION, "periods", "", {}, {}, points))
    checkpoints = CheckpointIndex(store)
    for batch in ([4, 2, 0, 3, 1], [5]):
        for index in batch:
            checkpoints.add_record(make_scenario(index), None, {"example": tables[index]})
        checkpoints.save_results()
    assert len(list(tmp_path.glob("results/*"))) == 2
    frames = [pd.DataFrame(table, [index] * len(table["value"])) for index, table in enumerate([*tables, tables[0]])]
    expected = pd.concat(frames).astype({"objects": "str", "strings": "str"})
    pd.testing.assert_frame_equal(mb.load_study(tmp_path).read_rows("example"), expected, check_index_type=False)


def test_a_failed_background_write_is_reported_and_retried(tmp_path, monkeypatch):
    store = Store(tmp_path)
    checkpoints = CheckpointIndex(store)
    checkpoints.add_record(make_scenario(0), None, {"example": {"value": [1.5]}})

    def write_table(section, table):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(store, "write_table", write_table)
        checkpoints.start_saving_results()
        checkpoints.add_record(make_scenario(1), None, {"example": {"value": [2.5]}})
        with pytest.raises(OSError, match="the disk is full"):
            checkpoints.start_saving_results()
    checkpoints.save([])
    assert CheckpointIndex(store).finished.keys() == {"scenario 0", "scenario 1"}


def test_states_in_one_checkpoint_are_restored_exactly(tmp_path):
    states = [
        SimulationState({"dtype": "float32"}, 0, ExactTotals(5, {"a": [99]}, {"b": [2]}, cells, 2**40 + cells, sums))
        for cells, sums in [
            (np.array([3, 4, 98]), [Fraction(1, 2**70), np.inf]),
            (np.array([], int), [Fraction(0), Fraction(-7)]),
            (np.array([0, 50]), [Fraction(5), -np.inf]),
        ]
    ]
    CheckpointIndex(Store(tmp_path)).save((make_scenario(index), state) for index, state in enumerate(states))
    checkpoints = CheckpointIndex(Store(tmp_path))
    for index, state in enumerate(states):
        np.testing.assert_equal(vars(checkpoints.load_state(make_scenario(index)).totals), vars(state.totals))
