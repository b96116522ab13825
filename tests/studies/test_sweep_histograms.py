import math

import numpy as np
import pytest

from markovbounds_jax.engine.blocks import use_device
from markovbounds_jax.studies.execution.sweep_histograms import SweepHistograms
from markovbounds_jax.validation.sampling.histogram import BIN_COUNT, HistogramSummary, tabulate_edges

BLOCK_SHAPE = 2, 3, 64


@pytest.mark.parametrize("outlier_blocks", [(), (0,), (2,), (0, 1, 2)])
def test_totals_match_numpy_wherever_outliers_occur(outlier_blocks):
    rng = np.random.default_rng(0)
    blocks = rng.normal(size=(3, *BLOCK_SHAPE))
    blocks[1, 0, 0, :3] = np.nan, np.inf, 14.9999
    blocks[2, 1, :, 30:] = 1e3  # padding
    for index in outlier_blocks:
        blocks[index, 0, 2, :5] = 15.0001, -15.0001, -14.9999, 1e9, -777.7
    counts = [128, 128, 94]
    centres, scales = np.array([[0, np.nan, 0], [1, np.nan, 1]])
    with use_device(None) as device:
        histograms = SweepHistograms(HistogramSummary(centres[:, None, None], scales[:, None, None]), device)
        for block, count in zip(blocks, counts, strict=True):
            histograms.add_block(block, count)
        all_totals = histograms.read_totals(sum(counts), np.array([2, 0]))
    for output, totals in zip([2, 0], all_totals, strict=True):
        values = blocks[:, :, output].ravel()[: sum(counts)]
        finite = values[np.isfinite(values)]
        expected_counts = np.bincount(tabulate_edges().searchsorted(finite) - 1, minlength=BIN_COUNT)
        np.testing.assert_array_equal(totals["counts"], expected_counts)
        assert totals["not_finite"] == len(values) - len(finite)
        assert (totals["sum"], totals["squares"]) == (math.fsum(finite), math.fsum(finite**2))
