"""The source of a user's class or function, with all of their own code that it refers to."""

import ast
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_OURS = ("envs_jax", "lamer_jax")


def reachable(code: Any) -> str:
    """Without comments and layout. The rest of a module, like a script's settings, is no part."""
    package, seen = _package(code), set[Any]()
    libraries = tuple(sysconfig.get_paths().values())

    def is_users(value: Any) -> bool:
        file = getattr(sys.modules.get(_module_name(value)), "__file__", None) or libraries[0]
        return _package(value) not in _OURS and (
            _package(value) == package or not file.startswith(libraries)
        )

    def of_code(value: Any) -> Iterator[str]:
        if id(value) in seen or not is_users(value):
            return
        seen.add(id(value))
        module = sys.modules.get(_module_name(value))
        if (tree := _parsed(value)) is not None:
            yield from of_tree(tree, module)
        elif isinstance(value, type):  # A notebook has the source of methods, but not of classes.
            for name, member in sorted(vars(value).items()):
                yield from of_value(name, getattr(member, "fget", None) or member, (list, dict))
        for base in getattr(value, "__bases__", ()):
            yield from of_code(base)

    def of_tree(tree: ast.AST, module: ModuleType | None) -> Iterator[str]:
        yield ast.unparse(tree)
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for name in sorted(names & vars(module).keys()) if module else ():
            if (module, name) not in seen:
                seen.add((module, name))
                # As it is written, since a counter's or a cache's value changes while it runs.
                home, original = _origin(module, name)
                assignments = _assignments(home, original) if is_users(home) else []
                for statement in assignments:
                    yield from of_tree(statement, home)
                if not assignments:
                    yield from of_value(name, getattr(module, name), ())

    def of_value(name: str, value: Any, mutable: tuple[type, ...]) -> Iterator[str]:
        value = inspect.unwrap(value) if callable(value) else getattr(value, "__func__", value)
        if isinstance(value, type | ModuleType) or inspect.isfunction(value):
            yield from of_code(value)
        elif not name.startswith("__") and _is_plain(value, mutable):
            yield f"{name} = {value!r}"

    return "\n".join(of_value("", code, ()))


def members(code: Any) -> str:
    """The part of that by which workdirs know a game or a function: its own plain members."""
    if isinstance(code, type):
        public = [(name, member) for name, member in vars(code).items() if name[:2] != "__"]
        return "\n".join(f"{name} {members(member)}" for name, member in sorted(public))
    if isinstance(code, str | int | float):
        return repr(code)
    return ast.unparse(tree) if (tree := _parsed(code)) else ""


def _module_name(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")


def _package(value: Any) -> str:
    return str(_module_name(value)).partition(".")[0]


def _parsed(code: Any) -> ast.Module | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        return None


def _origin(module: ModuleType | None, name: str) -> tuple[ModuleType | None, str]:
    """Where a name that came by `from ... import` is from, and what it is called there."""
    tree = _parsed(module)
    for statement in tree.body if tree else ():
        if isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            home = sys.modules.get(
                importlib.util.resolve_name(relative, getattr(module, "__package__", None))
            )
            for alias in statement.names:
                if home and home is not module and name == (alias.asname or alias.name):
                    return _origin(home, alias.name)
    return module, name


def _assignments(module: Any, name: str) -> list[ast.stmt]:
    tree = _parsed(module)
    return [
        statement
        for statement in (tree.body if tree else ())
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
        and any(
            isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name
            for node in ast.walk(statement)
        )
    ]


def _is_plain(value: Any, mutable: tuple[type, ...]) -> bool:
    """Whether its `repr` is the same in every process."""
    if isinstance(value, (tuple, *mutable)):
        items = value.items() if isinstance(value, dict) else value
        return all(_is_plain(item, mutable) for item in items)  # type: ignore[attr-defined]
    return value is None or isinstance(value, str | bytes | int | float)
