"""Finds the function that a hook names, built in or the user's. `config/hooks.py` is the table."""

from collections.abc import Callable
from typing import Any

from lamer_jax.algorithm import hook_checks
from lamer_jax.algorithm.hook_checks import Findings
from lamer_jax.config.hooks import HOOKS, is_users
from lamer_jax.tasks import plugins


def function(key: str, given: str | Callable[..., Any]) -> Callable[..., Any]:
    """Returns what the hook `key` is set to, as a function of the hook's parameters.

    The results of a user's function are checked, and what it raises becomes one line that says
    where.
    """
    unchecked = plugins.hook_function(key, given)
    if isinstance(given, str) and not is_users(key, given):
        return unchecked
    check = getattr(hook_checks, str(HOOKS[key].check_result))
    return lambda *args: check(plugins.name_of(given), unchecked(*args), args[0])


def try_out(key: str, section: Any, *samples: Any) -> Findings:
    """Tries a user's function at start-up, so that its errors need not wait for the first batch.

    `section` is the section of the config that holds the hook. `samples` are the shapes that its
    function in `hook_checks.py` takes.
    """
    entry = section.get(key.partition(".")[2])
    if not is_users(key, entry):
        return Findings()
    attempt = getattr(hook_checks, str(HOOKS[key].try_out))
    return attempt(entry, function(key, entry), section, *samples)
