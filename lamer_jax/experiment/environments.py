"""Hands the sections of a config to what builds its game."""

from lamer_jax.config import Config
from lamer_jax.tasks import table
from lamer_jax.tasks.environment import Environment, Style
from lamer_jax.tasks.identities import Tasks
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.vocabulary import Vocabulary


def open_environment(config: Config) -> Environment:
    """The game that `config.env` names, in the wording that suits the model."""
    style = Style(
        config.trial, config.eval.split, config.reply.reasoning, config.model.from_scratch
    )
    wording = config.prompt.wording.model_dump(exclude_none=True)
    return table.open_environment(config.env, style, wording)


def open_dialogue(config: Config, environment: Environment, words: Vocabulary) -> Dialogue:
    return environment.dialogue(words, config.prompt, config.reply, config.eval.tasks)


def list_tasks(config: Config, environment: Environment) -> Tasks:
    train = config.for_training().train
    warm_start = train.warm_start.model_copy(update={"steps": config.warm_steps})
    train = train.model_copy(update={"warm_start": warm_start})
    return Tasks(environment, config.seed, train, config.eval)
