"""Typed settings: the base class, `_target_` plug-ins and readable validation errors."""

import inspect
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
from specflow.base.files import content_digest, file_digest


class Settings(BaseModel):
    """A group of settings. Unknown keys are refused."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    unkeyed: ClassVar[set[str]] = set()  # settings that change how work is done, not its result

    def resolve(self) -> Self:
        """Pin what could drift during a run, such as a hub revision. Runs before any work."""
        pinned = {name: value.resolve() for name, value in self if isinstance(value, Settings)}
        return self.model_copy(update=pinned)

    def identity(self) -> dict[str, Any]:
        """What decides the result, as plain data. A `Path` stands for its content.

        Unset values are left out, so that a new optional setting keeps existing keys valid.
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
    """Settings whose class is chosen by a `_target_` key, and which carry its behaviour."""

    @model_validator(mode="wrap")
    @classmethod
    def _choose_class(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not (isinstance(value, dict) and "_target_" in value):
            return handler(value)
        fields = dict(value)
        name = fields.pop("_target_")
        chosen = locate(name)
        if not (isinstance(chosen, type) and issubclass(chosen, cls)):
            raise UserError(f"_target_ '{name}' must be a subclass of specflow.{cls.__name__}.")
        if inspect.isabstract(chosen):
            missing = ", ".join(sorted(chosen.__abstractmethods__))
            raise UserError(f"_target_ '{name}' must define: {missing}.")
        return chosen.model_validate(fields)


def unparse(value: Any) -> Any:
    """Settings as plain data, from which `parse` makes them again."""
    if isinstance(value, BaseModel):
        kind = type(value)
        named = {"_target_": f"{kind.__module__}.{kind.__name__}"}
        return (named if isinstance(value, Plugin) else {}) | unparse(dict(value))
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


def source_digests(code: Any) -> list[str]:
    """Digests of the files outside specflow that define a class, its bases, or a function."""
    parts = code.__mro__ if isinstance(code, type) else [code]
    ours = ("specflow", "pydantic", "abc", "builtins", "typing")
    foreign = [part for part in parts if part.__module__.partition(".")[0] not in ours]
    return [file_digest(Path(inspect.getfile(part))) for part in foreign]


S = TypeVar("S", bound=Settings)


def parse(kind: type[S], values: Any, where: str = "") -> S:
    """Validate `values`, naming each faulty key as the user would type it."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = _key(values, problem["loc"], problem["type"] == "missing")
            problems.setdefault(key, _describe(key, problem))
        raise UserError("\n".join(where + line for line in problems.values())) from None


def _key(values: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """The dotted key, without the names of union members that pydantic puts in between."""
    parts = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (
            isinstance(values, list) and isinstance(part, int)
        ):
            values = values[part]  # type: ignore[index]
            parts.append(str(part))
    return ".".join([*parts, str(location[-1])] if missing else parts)


def _describe(key: str, problem: Any) -> str:
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting '{key}'. Remove it; --cfg job lists the settings."
    if problem["type"] == "missing":
        return f"Setting '{key}' is missing. Give it a value."
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{key}={problem['input']!r:.80} is not valid: {problem['msg']}."


def dotted(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    if not (isinstance(values, dict) and values):
        return {prefix[:-1]: values}
    nested = (dotted(value, f"{prefix}{name}.") for name, value in values.items())
    return {key: value for part in nested for key, value in part.items()}
