"""Opens the environments of a run, and hands each the sections of the config that it uses."""

import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lamer_jax.config import Config, mix
from lamer_jax.config.files import entries, environments
from lamer_jax.tasks import plugins, table
from lamer_jax.tasks.environment import Environment, Style
from lamer_jax.tasks.identities import Tasks
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.vocabulary import Vocabulary


class Member(NamedTuple):
    """One environment of a run."""

    name: str  # in `train.mix` or `eval.suites`; empty for the config's own
    config: Config
    environment: Environment
    tasks: Tasks
    trains: bool


def open_members(config: Config, known: Iterable[Member] = ()) -> list[Member]:
    """Those that train come first. An environment that is `known` is not opened again."""
    listed = entries(config, mix.MIX)
    schedule, trained = mix.Schedule(listed), [entry.name for entry in listed] or [""]
    opened = {_identity(member.config): member.environment for member in known}
    members = []
    for name, own in environments(config).items():
        if (key := _identity(own)) not in opened:
            opened[key] = open_environment(own)
        tasks = list_tasks(own, opened[key], lambda step, name=name: schedule(step) == name)  # type: ignore[misc]
        members.append(Member(name, own, opened[key], tasks, name in trained))
    return members


def playable(member: Member) -> Member:
    """Reads and checks an environment's data. Returns the member with whole rounds of its tasks.

    With 100 tasks in the split and `eval.tasks` at 128, 28 of them would count twice.
    """
    config, environment = member.config, member.environment
    environment.check_data(config.prompt)
    count = environment.count_tasks(config.eval.split)
    if not count or config.eval.tasks <= count:
        return member
    settings = config.eval.model_copy(update={"tasks": config.eval.tasks // count * count})
    tasks = copy.copy(member.tasks)
    tasks.eval = settings
    return member._replace(config=config.model_copy(update={"eval": settings}), tasks=tasks)


def open_environment(config: Config) -> Environment:
    """The game that `config.env` names, in the wording that suits the model."""
    wording = config.prompt.wording.model_dump(exclude_none=True)
    return table.open_environment(config.env, _style(config), wording)


def open_dialogue(config: Config, environment: Environment, words: Vocabulary) -> Dialogue:
    words = words.with_system(config.prompt.system)
    dialogue = environment.dialogue(words, config.prompt, config.reply, config.eval.tasks)
    dialogue.let_grow(config.unset.split())
    return dialogue


def list_tasks(
    config: Config, environment: Environment, trains_at: Callable[[int], bool] = lambda step: True
) -> Tasks:
    train = config.for_training().train
    warm_start = train.warm_start.model_copy(update={"steps": config.warm_steps})
    train = train.model_copy(update={"warm_start": warm_start})
    return Tasks(environment, config.seed, train, config.eval, trains_at)


def environment_notes(members: Iterable[Member]) -> list[str]:
    notes = ((member.name, note) for member in members for note in member.environment.notes())
    return [f"{name}: {note}".removeprefix(": ") for name, note in notes]


def environment_digests(members: Iterable[Member]) -> dict[str, str]:
    """See `storage/digests.py`."""
    return {
        f"{kind}:{member.name}".removesuffix(":"): digest
        for member in members
        for kind, digest in member.environment.digests().items()
    }


def code_digests(config: Config) -> dict[str, str]:
    """Of the user's functions that decide what is learned."""
    return plugins.function_digests(
        {
            "credit.advantage_function": config.credit.advantage_function,
            "loss.function": config.loss.function,
            "optim.function": config.optim.function,
            "train.filter": config.train.filter,
        }
    )


def _style(config: Config) -> Style:
    return Style(config.trial, config.eval.split, config.reply.reasoning, config.model.from_scratch)


def _identity(config: Config) -> tuple:
    return config.env, _style(config), config.prompt.wording
