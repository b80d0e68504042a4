"""The one table of hooks: the keys that can name a function of the user's.

Code is named and not imported, so that a config is checked without loading JAX.
`algorithm/hooks.py` finds the functions.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Hook(NamedTuple):
    """A row of the table of hooks, which says how a user's function is called and checked."""

    parameters: tuple[str, ...]  # what a user's function is called with
    optional: int = 0  # how many of the last parameters it may leave out
    built_in: Mapping[str, str] = {}  # the functions that the key may name by a word
    # Functions of `algorithm/hook_checks.py`. One checks each result, and the other tries the hook
    # at start-up.
    check_result: str | None = None
    try_out: str | None = None
    # Its name in a workdir's digests.json. A hook without one does not change what is learned.
    digest: str | None = None
    in_evaluation: bool = False  # whether an evaluation runs it too


HOOKS = {
    "env.grader": Hook(("row", "reply"), digest="grader", in_evaluation=True),
    # `tasks/trial_rules.py` checks these two, as they decide a model's prompts and symbols.
    "trial.schedule": Hook(
        ("ending", "trial"),
        optional=1,
        built_in={
            name: f"lamer_jax.trial.schedules:{name}"
            for name in ("until_win", "all_attempts", "new_tasks")
        },
        digest="schedule",
        in_evaluation=True,
    ),
    "trial.memory": Hook(
        (),  # It names a class.
        built_in={
            "both": "lamer_jax.trial.memories:Both",
            "trajectories": "lamer_jax.trial.memories:Trajectories",
            "reflections": "lamer_jax.trial.memories:Reflections",
            "note": "lamer_jax.trial.memories:Note",
            "none": "lamer_jax.trial.memories:Nothing",
        },
        digest="memory",
        in_evaluation=True,
    ),
    "credit.advantage_function": Hook(
        ("trials", "credit"),
        check_result="checked_advantages",
        try_out="try_advantages",
        digest="advantage",
        in_evaluation=True,
    ),
    "loss.function": Hook(
        ("tokens", "loss"),
        built_in={name: f"lamer_jax.learn.loss:{name}" for name in ("clip", "gspo", "cispo")},
        check_result="checked_loss",
        try_out="try_loss",
        digest="loss",
    ),
    "optim.function": Hook(
        ("rate", "optim"),
        optional=1,
        built_in={"adamw": "lamer_jax.learn.optimizer:adamw"},
        check_result="checked_optimizer",
        try_out="try_optimizer",
        digest="optimizer",
    ),
    "train.filter": Hook(
        ("trials", "train"),
        built_in={name: f"lamer_jax.learn.filters:{name}" for name in ("varied", "top_variance")},
        check_result="checked_filter",
        try_out="try_filter",
        digest="filter",
    ),
    "train.callback": Hook(("metrics", "trials"), check_result="checked_callback"),
}
# The keys that name code. `env.entry` names a class, and so is not a hook.
CODE_KEYS = ("env.entry", *HOOKS)


def is_users(key: str, value: str | None) -> bool:
    """Returns whether a hook's value names a function of the user's, and not a built-in one."""
    return value is not None and value not in HOOKS[key].built_in
