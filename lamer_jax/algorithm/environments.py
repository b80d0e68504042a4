"""Opens the environments of a run, and hands each the sections of the config that it uses."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from lamer_jax.config import Config, mix
from lamer_jax.config.hooks import HOOKS
from lamer_jax.config.overrides import environments
from lamer_jax.tasks import plugins, table
from lamer_jax.tasks.environment import Environment, Style
from lamer_jax.tasks.identities import Tasks
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.vocabulary import Vocabulary
from lamer_jax.text.wording import Phrasing


class Member(NamedTuple):
    """One environment of a run, as far as it is known without a model."""

    name: str  # that of its entry: see `config/mix.py`
    config: Config  # the run's, with this environment's own keys
    game: Environment
    tasks: Tasks
    trains: bool  # A suite is only evaluated.


def open_members(config: Config, known: Iterable[Member] = ()) -> list[Member]:
    """Returns a run's environments, with those that train first.

    A game that one of the `known` members has is not opened again.
    """
    schedule = mix.Schedule(config.trained_entries)
    trained = [entry.name for entry in config.trained_entries]
    games = {_identity(member.config): member.game for member in known}
    members = []
    for name, own in environments(config).items():
        identity = _identity(own)
        if identity not in games:
            games[identity] = open_environment(own)

        def trains_at(step: int, name: str = name) -> bool:
            return schedule(step) == name

        tasks = list_tasks(own, games[identity], trains_at)
        members.append(Member(name, own, games[identity], tasks, name in trained))
    return members


def playable(member: Member) -> Member:
    """Reads and checks an environment's data. Returns the member with whole rounds of its tasks.

    With 100 tasks in the split and `eval.tasks` at 128, 28 of them would count twice.
    """
    config, game = member.config, member.game
    game.check_data(config.prompt)
    count = game.count_tasks(config.eval.split)
    if not count or config.eval.tasks <= count:
        return member
    settings = config.eval.model_copy(update={"tasks": config.eval.tasks // count * count})
    return replaced(member, config.model_copy(update={"eval": settings}), game)


def replaced(member: Member, config: Config, game: Environment) -> Member:
    """Returns the member with another config and game, and the tasks that follow from those."""
    tasks = list_tasks(config, game, member.tasks.trains_at)
    return member._replace(config=config, game=game, tasks=tasks)


def open_environment(config: Config) -> Environment:
    """Returns the game that `config.env` names, in the wording that suits the model."""
    return table.environment_class(config.env)(config.env, _style(config))


def open_dialogue(config: Config, game: Environment, words: Vocabulary) -> Dialogue:
    """Joins a game to a model's vocabulary."""
    words = words.with_system(config.prompt.system)
    dialogue = game.dialogue(words, config.prompt, config.reply, config.eval.tasks)
    dialogue.let_grow(config.unset.split())
    return dialogue


def list_tasks(
    config: Config, game: Environment, trains_at: Callable[[int], bool] = lambda step: True
) -> Tasks:
    """Returns the tasks that a run meets in a game. `trains_at` says at which steps it trains."""
    train = config.for_training().train
    warm_start = train.warm_start.model_copy(update={"steps": config.warm_steps})
    train = train.model_copy(update={"warm_start": warm_start})
    return Tasks(game, config.seed, train, config.eval, trains_at)


def environment_notes(members: Iterable[Member]) -> list[str]:
    """Returns what a reader of a run's figures has to know about its tasks."""
    return [mix.about(member.name, note) for member in members for note in member.game.notes()]


def environment_digests(members: Iterable[Member]) -> dict[str, str]:
    """Returns the digests of the environments' data and code. See `storage/digests.py`."""
    return {
        f"{kind}:{member.name}".removesuffix(":"): digest
        for member in members
        for kind, digest in member.game.digests().items()
    }


def code_digests(config: Config) -> dict[str, str]:
    """Returns the digests of the user's functions that decide what is learned.

    Each environment has its own schedule and memory rule. A grader's digests are among those of its
    environment.
    """
    keys = [key for key, hook in HOOKS.items() if hook.digest and not key.startswith("env.")]
    of_trials = [key for key in keys if key.startswith("trial.")]
    digests = plugins.function_digests(
        {key: config.get(key) for key in keys if key not in of_trials}
    )
    for name, own in environments(config).items():
        found = plugins.function_digests({key: own.get(key) for key in of_trials})
        digests |= {f"{kind}:{name}".removesuffix(":"): digest for kind, digest in found.items()}
    return digests


def _style(config: Config) -> Style:
    phrasing = Phrasing(
        reasoning=config.reply.reasoning,
        symbolic=config.model.from_scratch,
        version=config.prompt.version,
        goes_on_after_wins=not config.trial.ends_at_a_win,
        memory=config.trial.memory,
        own_texts=config.prompt.wording,
    )
    return Style(config.trial, config.eval.split, phrasing)


def _identity(config: Config) -> tuple:
    return config.env, _style(config)
