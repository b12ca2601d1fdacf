"""Hash the source of a user's plug-in for cache keys, so that editing it runs it again."""

import ast
import inspect
import site
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specflow.base.files import file_digest

# Code from these packages is left out of cache keys: a stage's `version` stands for it.
_UNHASHED_PACKAGES = ("specflow", "pydantic", "abc", "builtins", "typing")


def source_digests(code: Any) -> list[str]:
    """Hash the files that define a function, or a class and its bases, and those they import."""
    definitions = code.__mro__ if isinstance(code, type) else [code]
    modules = [
        (definition.__module__, Path(inspect.getfile(definition)))
        for definition in definitions
        if definition.__module__.partition(".")[0] not in _UNHASHED_PACKAGES
    ]
    files = [file for _, file in modules]
    imported = sorted(set().union(*(_own_imports(*module) for module in modules)) - set(files))
    return [file_digest(file) for file in files + imported]


def _own_imports(module: str, file: Path) -> set[Path]:
    """Find the user's files that a module imports, directly or not, also inside functions.

    Those are the modules in its own package, and any beside it unless it is an installed library.
    """
    depth = module.count(".") + (file.name == "__init__.py")
    root = file.parents[depth]
    is_installed = str(root) in [*site.getsitepackages(), site.getusersitepackages()]
    found, unread = {file}, [file]
    while unread:
        for top, *rest in _imported_names(unread.pop(), root):
            if top in _UNHASHED_PACKAGES or (is_installed and top != module.partition(".")[0]):
                continue
            path = root.joinpath(top, *rest)
            new = {
                name for name in (path.with_suffix(".py"), path / "__init__.py") if name.is_file()
            }
            unread += new - found
            found |= new
    return found


def _imported_names(file: Path, root: Path) -> Iterator[list[str]]:
    """Yield the parts of each dotted name that a file's import statements may stand for."""
    package = list(file.relative_to(root).parts[:-1])
    for node in ast.walk(ast.parse(file.read_bytes()) if file.suffix == ".py" else ast.Pass()):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else []
            base = parent + (node.module.split(".") if node.module else [])
            yield from filter(None, [base, *([*base, alias.name] for alias in node.names)])
