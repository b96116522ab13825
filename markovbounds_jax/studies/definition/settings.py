"""Conversion of a study's tables, such as {"type": "gaussian", "scale": 2}, to models and arguments."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, get_args

from markovbounds_jax.arguments import InputError, check_choice, raise_invalid_argument
from markovbounds_jax.studies.definition.registry import (
    CHAINS,
    ESTIMATORS,
    FUNCTIONALS,
    LOSSES,
    NOISES,
    PREDICTORS,
    Registry,
)

_REGISTRIES: dict[str, Registry] = {
    "chain": CHAINS,
    "noise": NOISES,
    "start": NOISES,
    "functional": FUNCTIONALS,
    "estimator": ESTIMATORS,
    "loss": LOSSES,
    "predictor": PREDICTORS,
}
_CHECKED_TYPES = {bool: "true or false", str: "text in quotes"}  # models check their numbers
_EMPTY = inspect.Parameter.empty
_HEADER_NAMES = ("kind", "title", "sweep")


class _Signature(NamedTuple):
    defaults: dict[str, object]
    annotations: dict[str, object]
    accepts_any_keyword: bool


@functools.lru_cache(maxsize=256)
def _inspect_signature(function: Callable[..., object], excluded_names: tuple[str, ...]) -> _Signature:
    all_parameters = inspect.signature(function).parameters.values()
    parameters = [
        parameter
        for parameter in all_parameters
        if parameter.name not in excluded_names
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    return _Signature(
        {parameter.name: parameter.default for parameter in parameters},
        {parameter.name: parameter.annotation for parameter in parameters},
        any(parameter.kind is parameter.VAR_KEYWORD for parameter in all_parameters),
    )


def build_arguments(
    function: Callable[..., Any], table: Mapping[str, Any], prefix: str = "", *, without: Collection[str] = ()
) -> dict[str, Any]:
    """Build every argument of `function` except those in `without`, from `table` or else from its default."""
    defaults, annotations, accepts_any_keyword = _inspect_signature(function, tuple(without))
    for key in table:
        if key not in defaults and not accepts_any_keyword:
            if not defaults:
                raise InputError(f"{prefix}{key} is not a setting: this type has none, so remove it")
            header_names = [] if prefix else [name for name in _HEADER_NAMES if name != key]
            check_choice(f"the name of the setting {prefix}{key}", key, [*defaults, *header_names])
    arguments = dict(defaults)
    for key, value in table.items():
        arguments[key] = _convert_argument(prefix + key, value, annotations.get(key, _EMPTY))
    for name, value in arguments.items():
        if value is _EMPTY:
            raise InputError(f"{prefix}{name} is missing: set it, or list its values in the sweep")
    return arguments


def _convert_argument(field: str, value: object, annotation: object) -> object:
    annotation = _EMPTY if isinstance(annotation, str) else annotation  # a user's module may have string annotations
    if isinstance(value, str) and value == "none" and type(None) in get_args(annotation):  # TOML has no null
        return None
    registry = _REGISTRIES.get(field.rpartition(".")[2])
    if registry is not None and isinstance(value, str):
        return _build_named_model(field, value)
    if registry is not None and isinstance(value, Mapping):
        return _build_model(field, value, registry)
    if isinstance(annotation, type) and annotation in _CHECKED_TYPES:
        if not isinstance(value, annotation):
            raise_invalid_argument(field, value, _CHECKED_TYPES[annotation])
    elif annotation is not _EMPTY and _has_boolean(value):
        raise_invalid_argument(field, value, "something other than true or false")
    return value


def _has_boolean(value: object) -> bool:
    return any(map(_has_boolean, value)) if isinstance(value, list) else isinstance(value, bool)


@functools.lru_cache(maxsize=256)  # models are immutable, and most points of a grid repeat a name
def _build_named_model(field: str, name: str) -> object:
    return _build_model(field, {"type": name}, _REGISTRIES[field.rpartition(".")[2]])


def _build_model(field: str, table: Mapping[str, Any], registry: Registry) -> object:
    if "type" not in table:
        raise InputError(f"{field}.type is missing: set it to one of {', '.join(map(repr, registry))}")
    # Only Python can supply a function: a file's text is looked up in the registry.
    constructor = (
        table["type"] if callable(table["type"]) else registry[check_choice(f"{field}.type", table["type"], registry)]
    )
    entries = {key: value for key, value in table.items() if key != "type"}
    arguments = build_arguments(constructor, entries, f"{field}.")
    try:
        return constructor(**{key: arguments[key] for key in entries})
    except InputError as error:
        separator = "." if str(error).partition(" ")[0] in arguments else ": "
        raise InputError(f"{field}{separator}{error}") from None
