"""The source of a user's class or function, with all of their own code that it refers to."""

import ast
import functools
import importlib.util
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_OUR_PACKAGES = ("envs_jax", "lamer_jax")


def reachable(code: Any) -> str:
    """Returns the source of `code` and of the user's code that it refers to.

    Comments and layout are left out. So is the rest of a module, such as a script's settings.
    """
    return "\n".join(_Walk(_package(code)).of_value("", code, ()))


def with_values(entry: str) -> str:
    """Returns what is `reachable` from the name `module:name`, and all that is bound to it.

    That is the statement that makes it, the arguments of a `functools.partial`, the values in a
    closure or an object, and the user's modules that are imported inside a function.
    """
    module, _, name = entry.partition(":")
    walk = _WalkWithValues(module.partition(".")[0])
    return "\n".join(walk.of_name(sys.modules[module], name))


class _Walk:
    """Yields the texts of a user's code, each once. What it yields is part of the stored format."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: set[Any] = set()
        self._libraries = tuple(sysconfig.get_paths().values())

    def is_users(self, value: Any) -> bool:
        """Returns whether a value is defined in the user's code, and not in a library."""
        module = sys.modules.get(_module_name(value))
        return self._is_users_file(_package(value), getattr(module, "__file__", None))

    def _is_users_file(self, package: str, file: str | None) -> bool:
        is_installed = file is None or file.startswith(self._libraries)
        return package not in _OUR_PACKAGES and (package == self._package or not is_installed)

    def of_code(self, value: Any) -> Iterator[str]:
        """Yields the texts of a user's class, function or module, and of a class's bases."""
        if id(value) in self._seen or not self.is_users(value):
            return
        self._seen.add(id(value))
        tree = _parsed(value)
        if tree is not None:
            yield from self.of_tree(tree, sys.modules.get(_module_name(value)))
        elif isinstance(value, type):  # A notebook has the source of methods, but not of classes.
            for name, member in sorted(vars(value).items()):
                member = getattr(member, "fget", None) or member
                yield from self.of_value(name, member, (list, dict))
        for base in getattr(value, "__bases__", ()):
            yield from self.of_code(base)

    def of_tree(self, tree: ast.AST, module: ModuleType | None) -> Iterator[str]:
        """Yields the text of `tree`, and the texts of the globals of `module` that it names."""
        yield ast.unparse(tree)
        if module is not None:
            names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            for name in sorted(names & vars(module).keys()):
                yield from self.of_name(module, name)

    def of_name(self, module: ModuleType, name: str) -> Iterator[str]:
        """Yields the texts of a global: the statements that assign it, or else its value.

        The statements are preferred, because the value of a counter or a cache changes in a run.
        """
        if (module, name) in self._seen:
            return
        self._seen.add((module, name))
        home, original = _origin(module, name)
        assignments = _assignments(home, original) if self.is_users(home) else []
        for statement in assignments:
            yield from self.of_tree(statement, home)
        if not assignments:
            yield from self.of_value(name, getattr(module, name), ())

    def of_value(self, name: str, value: Any, mutable: tuple[type, ...]) -> Iterator[str]:
        """Yields the texts of a value that is code, or `name = value` for a plain value.

        `mutable` lists the containers, besides tuples, that count as plain.
        """
        value = inspect.unwrap(value) if callable(value) else getattr(value, "__func__", value)
        if isinstance(value, type | ModuleType) or inspect.isfunction(value):
            yield from self.of_code(value)
        elif not name.startswith("__") and _is_plain(value, mutable):
            yield f"{name} = {value!r}"


class _WalkWithValues(_Walk):
    """A walk that also follows the values that are bound at run time."""

    def of_name(self, module: ModuleType, name: str) -> Iterator[str]:
        is_new = (module, name) not in self._seen
        yield from super().of_name(module, name)
        value = getattr(module, name)
        # A constant may be computed, as from an environment variable or a flag.
        is_constant = name.isupper() and _is_plain(value, ()) and not _is_rebound(module, name)
        if is_new and (is_constant or callable(value)):
            yield from self.of_value(name, value, ())

    def of_tree(self, tree: ast.AST, module: ModuleType | None) -> Iterator[str]:
        yield from super().of_tree(tree, module)
        for name in _imported_in_functions(tree):
            file = _source_file(name)
            if file and name not in self._seen and self._is_users_file(name.split(".")[0], file):
                self._seen.add(name)
                yield from self.of_tree(ast.parse(Path(file).read_bytes()), None)

    def of_value(self, name: str, value: Any, mutable: tuple[type, ...]) -> Iterator[str]:
        yield from super().of_value(name, value, mutable)
        if isinstance(value, re.Pattern):
            yield f"{name} = {value.pattern!r}, {value.flags}"
        if not callable(value) or isinstance(value, type) or ("bound", id(value)) in self._seen:
            return
        self._seen.add(("bound", id(value)))
        if isinstance(value, functools.partial):
            positional = {str(n): argument for n, argument in enumerate((value.func, *value.args))}
            for key, argument in sorted((positional | value.keywords).items()):
                yield from self.of_value(f"{name}({key})", argument, (list, dict))
        elif self.is_users(value):
            for key, bound in _bound_values(value):
                yield from self.of_value(f"{name}.{key}", bound, ())


def _bound_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Yields a function's closure and defaults, or an object's class and settings.

    What the code itself assigns to is state, such as a counter, and is left out.
    """
    if inspect.isfunction(function):
        tree = _parsed(function)
        state = {name for node in _nodes(tree, ast.Nonlocal) for name in node.names}
        closure = inspect.getclosurevars(function).nonlocals
        yield from ((name, closure[name]) for name in sorted(closure.keys() - state))
        yield "defaults", function.__defaults__
        yield from sorted((function.__kwdefaults__ or {}).items())
        return
    owner = getattr(function, "__self__", function)
    yield "class", type(owner)
    state = set()
    for name, method in inspect.getmembers(type(owner), inspect.isfunction):
        if name != "__init__":
            attributes = _nodes(_parsed(method), ast.Attribute)
            state.update(node.attr for node in attributes if isinstance(node.ctx, ast.Store))
    settings = getattr(owner, "__dict__", {})
    yield from ((name, settings[name]) for name in sorted(settings.keys() - state))


def _nodes(tree: ast.AST | None, kinds: Any) -> Iterator[Any]:
    """Yields the nodes of the given `kinds` in a tree, if there is a tree."""
    if tree is not None:
        yield from (node for node in ast.walk(tree) if isinstance(node, kinds))


def _is_rebound(module: ModuleType, name: str) -> bool:
    """Returns whether a `global` statement in the module names `name`."""
    return any(name in node.names for node in _nodes(_parsed(module), ast.Global))


def _imported_in_functions(tree: ast.AST) -> Iterator[str]:
    """Yields each name that is imported inside a function and may be that of a module."""
    for function in _nodes(tree, ast.FunctionDef):
        for node in _nodes(function, ast.Import):
            yield from (alias.name for alias in node.names)
        for node in _nodes(function, ast.ImportFrom):
            if node.module and not node.level:
                yield node.module
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _source_file(module: str) -> str | None:
    """Returns the file of a module, without importing it or its package."""
    for folder in sys.path:
        stem = Path(folder, *module.split("."))
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            if file.is_file():
                return str(file.absolute())
    return None


def members(code: Any) -> str:
    """Returns the source of a function, or of a class's own plain members.

    Unlike `reachable`, it does not follow references. Workdirs identify a game or a function by it.
    """
    if (
        callable(code) and _package(code) in _OUR_PACKAGES
    ):  # That code may change with each release.
        return ""
    if isinstance(code, type):
        names = sorted(name for name in vars(code) if not name.startswith("__"))
        return "\n".join(f"{name} {members(vars(code)[name])}" for name in names)
    if isinstance(code, str | int | float):
        return repr(code)
    tree = _parsed(code)
    return ast.unparse(tree) if tree else ""


def _module_name(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")


def _package(value: Any) -> str:
    return str(_module_name(value)).partition(".")[0]


def _parsed(code: Any) -> ast.Module | None:
    """Returns the syntax tree of `code`, or None if its source cannot be read or parsed."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):
        return None


def _statements(module: ModuleType | None) -> list[ast.stmt]:
    """Returns the top-level statements of a module, or none if it has no source."""
    tree = _parsed(module)
    return tree.body if tree else []


def _origin(module: ModuleType | None, name: str) -> tuple[ModuleType | None, str]:
    """Follows `from ... import` to the module that defines a name, and to its name there."""
    for statement in _statements(module):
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
    """Returns the top-level statements of a module that assign to `name`."""
    assignments: list[ast.stmt] = []
    for statement in _statements(module):
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
            names = _nodes(statement, ast.Name)
            if any(isinstance(node.ctx, ast.Store) and node.id == name for node in names):
                assignments.append(statement)
    return assignments


def _is_plain(value: Any, mutable: tuple[type, ...]) -> bool:
    """Returns whether the `repr` of a value is the same in every process."""
    if isinstance(value, (tuple, *mutable)):
        items = value.items() if isinstance(value, dict) else value
        return all(_is_plain(item, mutable) for item in items)  # type: ignore[attr-defined]
    return value is None or isinstance(value, str | bytes | int | float)
