"""Prints reference.md from the docstrings: python docs/reference.py > docs/reference.md"""

import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

from envs_jax.host import TextEnv

MODULES = (
    *("lamer_jax", "envs_jax", "envs_jax.minesweeper", "envs_jax.sokoban", "envs_jax.probes"),
    *("envs_jax.players", "envs_jax.gym", "envs_jax.host", "envs_jax.host.suites"),
    *("envs_jax.host.webshop", "envs_jax.host.alfworld"),
)
HEAD = """# Reference

This page lists every public class and function, with its arguments and its docstring. Any name
that is not listed here is internal. For a guide with examples, read [Python API](api.md) first.

A type such as float[tasks, trials, steps] stands for an array with that element type and those
axes. A member that is shown without parentheses is a property."""
# Users get these objects from the library, and do not call their constructors.
NOT_CONSTRUCTED = ("Agent", "Algorithm", "Config", "Trials", "Writer")
PROPERTIES = (property, functools.cached_property)


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(("lamer_jax", "envs_jax"))


def signature(name: str, thing: Any) -> str:
    """Returns a name in bold, with its parameters and their defaults if a user calls it."""
    is_protocol = getattr(thing, "_is_protocol", False)
    if isinstance(thing, PROPERTIES) or is_protocol or name in NOT_CONSTRUCTED:
        return f"**`{name}`**"
    given = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"**`{name}{inspect.Signature(bare)}`**"


def docstring(name: str, thing: Any) -> str:
    """Returns a docstring as Markdown. Its sections `Attributes:` and `Args:` become tables."""
    text = inspect.getdoc(thing)
    if not text or text.startswith(f"{name}("):  # Python makes that one up.
        raise ValueError(f"{name} has no docstring.")
    text = text.replace("](", "] (")  # A shape and a bracket are no link.
    prose, *sections = re.split(r"\n\n(Attributes|Args|Returns|Raises):\n", text)
    parts = [
        section(title, body) for title, body in zip(sections[::2], sections[1::2], strict=True)
    ]
    return "\n\n".join([prose, *parts])


def section(title: str, body: str) -> str:
    """Returns one section of a docstring as a table or a paragraph."""
    column = {"Attributes": "attribute", "Args": "argument"}.get(title)
    if column is None:
        return f"*{title}:* " + "\n".join(line.strip() for line in body.splitlines())
    fields = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
    rows = [f"| `{field}` | {' '.join(meaning.split())} |" for field, meaning in fields]
    return "\n".join([f"| {column} | meaning |", "|---|---|", *rows])


def members(owner: type) -> Iterator[tuple[str, Any]]:
    """Yields the public methods and properties of a class, including the inherited ones.

    The members of `TextEnv` are left out of its subclasses, even where those override them.
    """
    bases = [base for base in owner.__mro__ if is_ours(base)]
    shared = vars(TextEnv) if TextEnv in bases[1:] else {}
    for name in dict.fromkeys(name for base in bases for name in vars(base) if name[0] != "_"):
        member = getattr(owner, name, None)
        is_method = inspect.isroutine(member) and is_ours(member)
        if (is_method or isinstance(member, PROPERTIES)) and name not in shared:
            yield name, member


def public_names(module: str) -> dict[str, Any]:
    """Returns the objects in a module's `__all__`, by name."""
    imported = importlib.import_module(module)
    return {name: getattr(imported, name) for name in imported.__all__}


def member_entries(owner: type, classes: list[type]) -> Iterator[str]:
    """Yields the paragraphs on a class's members.

    A member that several `classes` share is described once, under the first class that has it.
    """
    shared: dict[str, list[str]] = {}
    for name, member in members(owner):
        home = next((cls for cls in classes if getattr(cls, name, None) is member), owner)
        if home is owner:
            yield signature(name, member)
            yield docstring(f"{owner.__name__}.{name}", member)
        else:
            shared.setdefault(home.__name__, []).append(f"`{name}`")
    for other, names in shared.items():
        yield f"These members are the same as in [{other}](#{other.lower()}): {', '.join(names)}."
    if TextEnv in owner.__mro__[1:]:
        yield "This class has all members of [TextEnv](#textenv)."


def entries() -> Iterator[str]:
    """Yields the paragraphs of the page, for one module after the other."""
    things = [thing for module in MODULES for thing in public_names(module).values()]
    # Base classes come first, so that an inherited member is described under its base class.
    classes = sorted(filter(inspect.isclass, things), key=lambda cls: len(cls.__mro__))
    seen: set[int] = set()
    for module in MODULES:
        yield f"## {module}"
        yield docstring(module, importlib.import_module(module)).partition("\n\n")[0]
        names = public_names(module)
        described = {
            name: thing
            for name, thing in names.items()
            if callable(thing) and is_ours(thing) and id(thing) not in seen
        }
        seen.update(map(id, described.values()))
        yield "The module exports " + ", ".join(f"`{name}`" for name in names) + "."
        for name, thing in described.items():
            yield from (f"### {name}", signature(name, thing), docstring(name, thing))
            if inspect.isclass(thing):
                yield from member_entries(thing, classes)


def page() -> str:
    return "\n\n".join([HEAD, *entries()]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
