"""The three verdicts on a bound, and the bounds that are shown by default."""

from collections.abc import Iterable

import numpy as np

from markovbounds_jax.bounds.catalogue import BOUND_NAMES, PAPER_BOUNDS
lazy from markovbounds_jax.finite.bounds import FINITE_STATE_BOUND_NAMES
lazy from markovbounds_jax.models.bound_sets import MODEL_BOUND_NAMES

HOLDS = "holds"
VIOLATED = "violated"
UNRESOLVED = "unresolved"
VERDICTS = (HOLDS, UNRESOLVED, VIOLATED)  # from best to worst
type Columns = dict[str, np.ndarray]


def select_worst_verdict(verdicts: Iterable[str]) -> str:
    """Return the worst of `verdicts`, or "unresolved" if it is empty."""
    return max(verdicts, key=VERDICTS.index, default=UNRESOLVED)


def select_default_bounds(names: Iterable[str]) -> list[str]:
    """Select the bounds that are plotted by default: the paper's, "best", "certified" and user-defined ones."""
    built_in_names = (*BOUND_NAMES, *FINITE_STATE_BOUND_NAMES, *MODEL_BOUND_NAMES)
    return [name for name in names if name in (*PAPER_BOUNDS, "best") or name not in built_in_names]
