"""Every summary gives the worst verdict, the number of unresolved points, and how far the bound was checked."""

import json

import numpy as np
import pandas as pd
import pytest

import markovbounds_jax as mb
from markovbounds_jax.cli.main import main
from markovbounds_jax.validation.tails.checks import Checks

# The tail is standard normal. Its values at the last two thresholds, 3e-7 and 1e-9, are below the band's resolution.
SETTINGS = {
    "chain": mb.PeriodicAR(0.0),
    "functional": mb.Sum(),
    "n": 2,
    "replications": 10_000,
    "thresholds": [1.0, 2.0, 5.0, 6.0],
    "bounds": {"false": lambda x: np.where(x < 3, -(x**2) / 2, -1e3), "loose": lambda x: -x / 6},
}
EXPECTED_VERDICTS = {
    "bound": ["false", "loose"],
    "verdict": ["unresolved", "holds"],
    "holds_up_to": [2.0, 6.0],
    "holds": [4, 8],
    "unresolved": [4, 0],
    "violated": [0, 0],
    "checked_down_to": [np.exp(-2), np.exp(-1)],
}


def assert_expected_verdicts(verdicts):
    pd.testing.assert_frame_equal(verdicts.drop(columns="model_aware"), pd.DataFrame(EXPECTED_VERDICTS))


def test_bound_with_unresolved_points_is_unresolved_in_the_frame_and_the_text():
    result = mb.validate(**SETTINGS)
    assert_expected_verdicts(result.verdicts)
    assert "checked down to" in repr(result)
    assert "false unresolved 4/8 2 0.14" in " ".join(repr(result).split())


def test_bound_that_fails_at_the_first_threshold_is_confirmed_nowhere():
    verdicts = mb.validate(**SETTINGS | {"bounds": {"tiny": lambda x: -1e3 * x}}).verdicts
    assert verdicts["verdict"].item() == "violated"
    assert verdicts[["holds_up_to", "checked_down_to"]].isna().all(axis=None)


def test_json_has_the_worst_verdict_and_the_checked_probability(capsys):
    arguments = "validate --coefficients 0 --functional sum --n 2 --replications 10000 --thresholds 1,50 --json"
    assert main(arguments.split()) == 0
    row = next(row for row in json.loads(capsys.readouterr().out)["verdicts"] if row["bound"] == "gaussian")
    assert (row["verdict"], row["unresolved"]) == ("unresolved", 2)
    assert row["checked_down_to"] == pytest.approx(np.exp(-0.5))


def summarise_as_released(checks):
    """The table that release 0.1.0 stored for `SETTINGS`."""
    columns = {name: np.array(values) for name, values in EXPECTED_VERDICTS.items() if name != "checked_down_to"}
    return columns | {"verdict": np.array(["holds", "holds"])}


@pytest.mark.slow
@pytest.mark.parametrize("is_released_store", [False, True])
def test_study_summaries_count_unresolved_points(is_released_store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if is_released_store:
            patch.setattr(Checks, "summarise", summarise_as_released)
        mb.run_study(mb.Study("tails", **SETTINGS), tmp_path)
    results = mb.load_study(tmp_path)
    assert_expected_verdicts(results.verdicts)
    expected_summary = {"verdict": "unresolved", "unresolved": 4, "checked_down_to": pytest.approx(np.exp(-1))}
    assert results.verdict_summary == expected_summary
    assert results.scenarios[list(expected_summary)].iloc[0].to_dict() == expected_summary

    page = mb.write_report(results).read_text("utf-8")
    assert "worst verdict unresolved, unresolved points 4, every bound confirmed down to a bound value of 0.37" in page
    counts = pd.read_csv(tmp_path / "tables/verdict_counts.csv").iloc[0]
    assert counts[["holds", "unresolved", "points", "unresolved_points"]].tolist() == [0, 1, 8, 4]
    assert counts["checked_down_to"] == pytest.approx(np.exp(-2))


@pytest.mark.slow
def test_excess_risk_study_with_too_few_paths_is_unresolved(tmp_path):
    chain = mb.PeriodicAR(0.5)
    study = mb.Study("excess_risk", chain=chain, n=40, period=1, max_period=2, eta=0.01, replications=20)
    results = mb.run_study(study, tmp_path)
    unresolved_count = results.checks["verdict"].eq("unresolved").sum()
    assert unresolved_count > 0
    assert results.verdict_summary == {"verdict": "unresolved", "unresolved": unresolved_count}
