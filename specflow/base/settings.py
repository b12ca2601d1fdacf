"""Define typed settings and `_target_` plug-ins, and validate them with readable errors."""

import inspect
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import to_jsonable_python

from specflow.base.errors import UserError, first_line
from specflow.base.files import content_digest
from specflow.base.sources import source_digests


class Settings(BaseModel):
    """A frozen group of settings. Unknown keys are refused."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    # The fields that stay out of cache keys, since they change how work is done and not its result.
    unkeyed: ClassVar[set[str]] = set()

    def resolve(self) -> Self:
        """Return a copy with anything that could drift during a run pinned, such as a hub revision.

        This runs before any work.
        """
        pinned = {name: value.resolve() for name, value in self if isinstance(value, Settings)}
        return self.model_copy(update=pinned)

    def identity(self) -> dict[str, Any]:
        """Return what decides the result, as plain data to be hashed into a cache key.

        A `Path` stands for its content. Values that are None are left out, so that a new optional
        setting keeps existing keys valid.
        """
        keyed = {name: value for name, value in self if name not in self.unkeyed}
        return {name: _identity(value) for name, value in keyed.items() if value is not None}


def _identity(value: Any) -> Any:
    if isinstance(value, Plugin):
        return [type(value).__name__, source_digests(type(value)), value.identity()]
    if isinstance(value, Settings):
        return value.identity()
    if isinstance(value, BaseModel):
        return _identity(dict(value))
    if isinstance(value, Path):
        return content_digest(value)
    if isinstance(value, dict):
        return {str(key): _identity(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_identity, value), key=repr)
    if isinstance(value, list | tuple):
        return [_identity(item) for item in value]
    return value


class Plugin(Settings):
    """Settings whose subclass is chosen by a `_target_` key, and whose methods do the work."""

    @model_validator(mode="wrap")
    @classmethod
    def _choose_class(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not (isinstance(value, dict) and "_target_" in value):
            return handler(value)
        fields = dict(value)
        name = fields.pop("_target_")
        subclass = locate(name)
        if not (isinstance(subclass, type) and issubclass(subclass, cls)):
            raise UserError(f"_target_ '{name}' must be a subclass of specflow.{cls.__name__}.")
        if inspect.isabstract(subclass):
            missing = ", ".join(sorted(subclass.__abstractmethods__))
            raise UserError(f"_target_ '{name}' must define: {missing}.")
        return subclass.model_validate(fields)


def unparse(value: Any) -> Any:
    """Turn settings into plain data, from which `parse` makes them again."""
    if isinstance(value, Plugin):
        class_path = f"{type(value).__module__}.{type(value).__name__}"
        return {"_target_": class_path} | unparse(dict(value))
    if isinstance(value, BaseModel):
        return unparse(dict(value))
    if isinstance(value, dict):
        return {key: unparse(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [unparse(item) for item in value]
    return to_jsonable_python(value)


def locate(name: str) -> Any:
    """Import the object that a dotted name points to."""
    module, _, attribute = str(name).rpartition(".")
    try:
        return getattr(import_module(module), attribute)
    except Exception as error:
        raise UserError(
            f"Cannot import '{name}': {first_line(error)}. Write it as module.Name, and keep the "
            "module beside the pipeline file, in the working folder or on PYTHONPATH."
        ) from error


SettingsT = TypeVar("SettingsT", bound=Settings)


def parse(
    kind: type[SettingsT],
    values: Any,
    where: str = "",
    guess_key: Callable[[str], str | None] = lambda key: None,
) -> SettingsT:
    """Validate `values` as the class `kind`, naming each faulty key as the user would type it.

    `where` starts every line of the error. `guess_key` may say what an unknown key was meant to be.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}  # one for each key, though a union has one for each member
        for problem in error.errors():
            key = _dotted_key(values, problem["loc"], is_missing=problem["type"] == "missing")
            messages.setdefault(key, _describe_problem(key, problem, guess_key))
        raise UserError("\n".join(where + message for message in messages.values())) from None


def _dotted_key(values: Any, location: tuple[int | str, ...], is_missing: bool) -> str:
    """Join pydantic's `location` with dots, without the names of union members in between."""
    parts = []
    for part in location:
        is_key = isinstance(values, dict) and part in values
        is_index = isinstance(values, list) and isinstance(part, int)
        if is_key or is_index:
            values = values[part]
            parts.append(str(part))
    if is_missing:  # then its last part is not in `values`
        parts.append(str(location[-1]))
    return ".".join(parts)


def _describe_problem(key: str, problem: Any, guess_key: Callable[[str], str | None]) -> str:
    if problem["type"] == "extra_forbidden":
        guess = guess_key(key)
        if guess:
            return f"Unknown setting '{key}'. Did you mean '{guess}'?"
        return f"Unknown setting '{key}'. Remove it; --cfg job lists the settings."
    if problem["type"] == "missing":
        return f"Setting '{key}' is missing. Give it a value."
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{key}={problem['input']!r:.80} is not valid: {problem['msg']}."


def flatten_keys(values: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings: `{"a": {"b": 1}}` gives `{"a.b": 1}`. An empty one is a value."""
    if not (isinstance(values, dict) and values):
        return {prefix.removesuffix("."): values}
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten_keys(value, f"{prefix}{name}.")
    return flat
