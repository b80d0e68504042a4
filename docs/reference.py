"""Prints reference.md from the docstrings: python docs/reference.py > docs/reference.md"""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from envs_jax.host import TextEnv

MODULES = (
    *("lamer_jax", "envs_jax", "envs_jax.minesweeper", "envs_jax.sokoban", "envs_jax.probes"),
    *("envs_jax.players", "envs_jax.gym", "envs_jax.host", "envs_jax.host.suites"),
    *("envs_jax.host.webshop", "envs_jax.host.alfworld"),
)
HEAD = """# Reference

Every public name, with its docstring. All else is internal. [Python API](api.md) is the guide."""


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(("lamer_jax", "envs_jax"))


def call(name: str, thing: Any) -> str:
    """Its parameters and their defaults."""
    if isinstance(thing, property) or hasattr(thing, "model_fields"):
        return name
    try:
        given = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception's
        return name
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return name + str(inspect.Signature(bare))


def docstring(name: str, thing: Any) -> str:
    text = inspect.getdoc(thing)
    if not text or text.startswith(f"{name}("):  # Python makes that one up.
        raise ValueError(f"{name} has no docstring.")
    return text.replace("](", "] (")  # A shape and a bracket are no link.


def in_a_cell(text: str) -> str:
    return " ".join(text.replace("|", r"\|").split())


def members(owner: type) -> Iterator[tuple[str, Any]]:
    """Its own and its bases'. A text environment's that are `TextEnv`'s stand there alone."""
    bases = [base for base in owner.__mro__ if is_ours(base)]
    shared = vars(TextEnv) if TextEnv in bases[1:] else {}
    for name in dict.fromkeys(name for base in bases for name in vars(base) if name[0] != "_"):
        member = getattr(owner, name, None)
        method = inspect.isroutine(member) and is_ours(member)
        if (method or isinstance(member, property)) and name not in shared:
            yield name, member


def entries() -> Iterator[str]:
    seen: dict[int, str] = {}
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        things = {name: getattr(module, name) for name in module.__all__}
        described = {k: v for k, v in things.items() if callable(v) and is_ours(v)}
        if others := [f"`{k}`" for k, v in things.items() if k not in described or id(v) in seen]:
            yield f"Constants, types, and names that stand above: {', '.join(others)}."
        for name, thing in described.items():
            if seen.setdefault(id(thing), module.__name__) != module.__name__:
                continue
            yield f"### {name}\n\n`{call(name, thing)}`\n\n{docstring(name, thing)}"
            rows = [
                f"| `{call(own, member)}` | {in_a_cell(docstring(f'{name}.{own}', member))} |"
                for own, member in (members(thing) if inspect.isclass(thing) else ())
            ]
            if rows:
                yield "\n".join(["| member | |", "|---|---|", *rows])


def page() -> str:
    return "\n\n".join([HEAD, *entries()]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
