"""One point of a study's grid: an experiment, the hashes that name it in the store, and its tables."""

import abc
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
lazy import pandas as pd

from markovbounds_jax.arguments import check_choice, check_integer, check_seed
from markovbounds_jax.engine.experiment import PRECISIONS, Experiment, Pilot
from markovbounds_jax.engine.runs import MAX_REPLICATION_COUNT
from markovbounds_jax.engine.totals import Totals
from markovbounds_jax.engine.workers import Workers
from markovbounds_jax.studies.definition.hashing import Digest
from markovbounds_jax.studies.definition.settings import build_arguments
from markovbounds_jax.studies.definition.verification import CodeSnapshot, raise_model_changed

type Tables = dict[str, pd.DataFrame | dict[str, Any]]  # columns by name are quicker to build than a frame


class Scenario(abc.ABC):
    """A checked point of a grid. A kind of study is a subclass.

    Attributes:
        direct_call: The function whose arguments, defaults included, are the scenario's `settings`.
        outline: A job that is quick to build, holds the chain, and gives the shape and size of the work.
        simulation: A hash of what is simulated and counted. Scenarios that share it continue each other's totals.
        name: A hash for the tables, which also depend on the replications and on how the totals are read.
        snapshot: The trace of the model, if it holds a user's class or function that only a trace can identify.
        stored_rare_tails: The `rare_tails` that the store holds for the same totals. Loading the state sets it.
        rare_tails: The text from which the tables' rare tails can be rebuilt. `build_tables` sets it.
    """

    direct_call: ClassVar[Callable[..., object]]
    min_replications: ClassVar[int] = 2
    stored_rare_tails: Sequence[str] = ()
    rare_tails: str | None = None

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = build_arguments(type(self).direct_call, settings, without=("threads", "progress"))
        self.replications = check_integer(
            "replications", self.settings["replications"], minimum=self.min_replications, maximum=MAX_REPLICATION_COUNT
        )
        self.n = check_integer("n", self.settings["n"], minimum=1)
        self.seed = check_seed(self.settings["seed"])
        self.precision = check_choice("precision", self.settings.get("precision", "auto"), PRECISIONS)
        self.outline = self.build_outline()
        digest = Digest(type(self).__name__, self.seed, self.precision, self.describe_simulation())
        self.snapshot = None if digest.is_complete else CodeSnapshot.from_job(self.outline.to_device_form())
        if self.snapshot is not None:
            digest = Digest(
                str(digest), self.snapshot.fingerprint, jax.tree.leaves(self.outline), self.list_host_constants()
            )
        self.simulation = str(digest)
        self._host_digest = self._hash_host_code()
        self.name = str(Digest(self.simulation, self.replications, self.describe_request(), self._host_digest))

    @property
    @abc.abstractmethod
    def experiment(self) -> Experiment[Any]:
        """The experiment that the direct call would run."""

    @abc.abstractmethod
    def build_outline(self) -> Any:
        """Check the settings, without simulating or compiling, and return the outline."""

    @abc.abstractmethod
    def describe_simulation(self) -> object:
        """Return all that the totals depend on, beside the seed and the precision."""

    def describe_request(self) -> object:
        """Return all else that the tables depend on."""
        return None

    def sample_request(self) -> object:
        """Return values of the user's host code that the tables depend on. They are compared to detect a change."""
        return None

    @abc.abstractmethod
    def build_tables(self, pilot: Pilot, totals: Totals, workers: Workers | None) -> Tables:
        """Return the tables by name; "summary" has one row. Without `workers`, nothing more is simulated."""

    @property
    def has_rare_tails(self) -> bool:
        """Whether `build_tables` simulates."""
        return self.settings.get("down_to") is not None

    @property
    def has_slow_tables(self) -> bool:
        """Whether `build_tables` takes seconds, mostly outside the GIL, and so is worth a work item of its own."""
        return False

    @property
    def has_user_bounds(self) -> bool:
        """Whether the tables depend on a user's bound."""
        return False

    @property
    def reuses_tables(self) -> bool:
        """False if `name` only samples a user's bounds. The tables are then rebuilt, which simulates nothing."""
        return not self.has_user_bounds

    def check_model(self) -> None:
        """Build the experiment, and raise if its model fails a probe."""
        self.experiment.check_model()

    def select_arguments(self, function: Callable[..., object]) -> dict[str, Any]:
        """Return the settings that `function` takes."""
        return {name: self.settings[name] for name in _list_parameters(function) if name in self.settings}

    def require_unchanged(self) -> None:
        """Raise `CodeMismatchError` if a user's class or bound no longer computes what `name` identifies."""
        if self.snapshot is not None:
            self.snapshot.require_unchanged()
        self.require_unchanged_host_code()

    def require_unchanged_host_code(self) -> None:
        """The part of `require_unchanged` for code that no trace sees: declared constants and bounds."""
        if self._hash_host_code() != self._host_digest:
            raise_model_changed()

    def _hash_host_code(self) -> str | None:
        if self.snapshot is None and not self.has_user_bounds:
            return None
        return str(Digest(None if self.snapshot is None else self.list_host_constants(), self.sample_request()))

    def list_host_constants(self) -> list[object]:
        """List what a user's classes declare outside their traced methods."""
        chain = self.outline.chain
        return [chain.find_contraction(self.n), chain.gain(self.n), chain.diameters(self.n)]


@functools.cache
def _list_parameters(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
