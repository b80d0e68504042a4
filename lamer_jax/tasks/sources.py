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

_OURS = ("envs_jax", "lamer_jax")


def reachable(code: Any) -> str:
    """Without comments and layout. The rest of a module, like a script's settings, is no part."""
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
    """Yields the texts of a user's code. What it yields is part of the stored format."""

    def __init__(self, package: str) -> None:
        self._package, self._seen = package, set[Any]()
        self._libraries = tuple(sysconfig.get_paths().values())

    def is_users(self, value: Any) -> bool:
        module = sys.modules.get(_module_name(value))
        return self._is_users_file(_package(value), getattr(module, "__file__", None))

    def _is_users_file(self, package: str, file: str | None) -> bool:
        is_installed = file is None or file.startswith(self._libraries)
        return package not in _OURS and (package == self._package or not is_installed)

    def of_code(self, value: Any) -> Iterator[str]:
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
        yield ast.unparse(tree)
        if module is not None:
            names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            for name in sorted(names & vars(module).keys()):
                yield from self.of_name(module, name)

    def of_name(self, module: ModuleType, name: str) -> Iterator[str]:
        """As it is written, since a counter's or a cache's value changes while it runs."""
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
        value = inspect.unwrap(value) if callable(value) else getattr(value, "__func__", value)
        if isinstance(value, type | ModuleType) or inspect.isfunction(value):
            yield from self.of_code(value)
        elif not name.startswith("__") and _is_plain(value, mutable):
            yield f"{name} = {value!r}"


class _WalkWithValues(_Walk):
    """Also follows what is bound at run time."""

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
            arguments = {str(n): each for n, each in enumerate((value.func, *value.args))}
            for key, each in sorted((arguments | value.keywords).items()):
                yield from self.of_value(f"{name}({key})", each, (list, dict))
        elif self.is_users(value):
            for key, each in _bound_values(value):
                yield from self.of_value(f"{name}.{key}", each, ())


def _bound_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Yields a function's closure and defaults, or an object's class and settings.

    What the code itself assigns to is state, such as a counter, and no setting.
    """
    if inspect.isfunction(function):
        tree = _parsed(function)
        state = {n for node in _nodes(tree, ast.Nonlocal) for n in node.names}
        closure = inspect.getclosurevars(function).nonlocals
        yield from ((name, closure[name]) for name in sorted(closure.keys() - state))
        yield "defaults", function.__defaults__
        yield from sorted((function.__kwdefaults__ or {}).items())
        return
    owner = getattr(function, "__self__", function)
    yield "class", type(owner)
    methods = inspect.getmembers(type(owner), inspect.isfunction)
    state = {
        node.attr
        for name, method in methods
        if name != "__init__"
        for node in _nodes(_parsed(method), ast.Attribute)
        if isinstance(node.ctx, ast.Store)
    }
    settings = getattr(owner, "__dict__", {})
    yield from ((name, settings[name]) for name in sorted(settings.keys() - state))


def _nodes(tree: ast.AST | None, kinds: Any) -> Iterator[Any]:
    return (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, kinds))


def _is_rebound(module: ModuleType, name: str) -> bool:
    return any(name in node.names for node in _nodes(_parsed(module), ast.Global))


def _imported_in_functions(tree: ast.AST) -> Iterator[str]:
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
