"""`lamer play`: lets a person or a model play one trial in the terminal."""

import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from lamer_jax.cli.options import RUN, config_or_run, with_step
from lamer_jax.config import Config, mix
from lamer_jax.config.flags import parse_with_config
from lamer_jax.config.overrides import environments
from lamer_jax.errors import LamerError, printable
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript, quote

if TYPE_CHECKING:
    from lamer_jax.tools.play import ByHand

_MOST_CHARACTERS = 10**6
_PAUSE = 0.7  # seconds between a model's steps, in a terminal


def run(args: Sequence[str]) -> None:
    """Runs `lamer play` with the arguments that follow the command's name."""
    options = with_step()
    flags.DEFINE_integer(
        "task",
        1,
        "The number of the evaluation task to play, counting from 1.",
        flag_values=options,
    )
    flags.DEFINE_bool(
        "watch",
        False,
        "Watch the initial model of --config play, instead of playing yourself.",
        flag_values=options,
    )
    overrides = parse_with_config(
        args,
        options,
        workdir=RUN,
        start=(
            "A task of your own to play. Give a file that contains a board or a dataset's row, or "
            "give the id of a task."
        ),
        gif="A .gif file in which to save an animation of the trial.",
        environment=(
            "The name of the entry of train.mix or eval.suites to play. The default is the first "
            "environment."
        ),
    )
    config = config_or_run(options, overrides)
    if options.step is not None and not options.workdir:
        raise LamerError("--step names a checkpoint. Give its --workdir too.")
    if options.gif is not None:
        from lamer_jax.view.animation import check_path

        check_path(options.gif)
    from lamer_jax.tools import play

    configs = environments(config)
    name = mix.choose(list(configs), options.environment)
    start = _read_start(options.start)
    play.check_task(configs[name], options.task, start)
    if options.workdir or options.watch:
        trial = _watch(config, options.workdir, options.step, options.task, name, start)
    else:
        with play.ByHand(config, options.task, name, start) as game:
            _play_by_hand(game)
        trial = game.transcript
    if trial.steps:
        print(f"{trial.title}.")
    if options.gif and trial.steps:
        trial.save_gif(options.gif)
        print(f"Wrote {options.gif}.", file=sys.stderr)


def _read_start(given: str | None) -> str | None:
    """Returns the text of the file that `--start` names, or the flag's value if it names none."""
    if given is None or not os.path.isfile(given):
        return given
    with open(given, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MOST_CHARACTERS + 1)
    if len(text) > _MOST_CHARACTERS:
        raise LamerError(
            f"{given} has over a million characters. Give a file with only one board or one row."
        )
    return text


def _watch(
    config: Config,
    workdir: str | None,
    step: int | str | None,
    task: int,
    name: str,
    start: str | None,
) -> Transcript:
    """Lets the model play one trial, prints each step, and returns the transcript."""
    from lamer_jax.runtime.growing import growing
    from lamer_jax.tools.evaluate import loaded
    from lamer_jax.tools.play import by_model

    def play(config: Config) -> Transcript:
        with loaded(config, workdir, step, progress=True) as (algorithm, params, chosen):
            return by_model(algorithm.environments.named(name), params, chosen, task, start)

    trial = growing(config, play)
    for trial_step in trial.steps:
        _show_prompt(trial_step.attempt, trial_step.turn, trial_step.prompt)
        print("Reply:", quote(trial_step.reply), sep="\n")
        _show_result(trial_step)
        time.sleep(_PAUSE if sys.stdout.isatty() else 0)
    return trial


def _play_by_hand(game: "ByHand") -> None:
    """Asks the user for each action and remark, until the trial or the input ends."""
    from lamer_jax.tools.play import Unplayable

    print("Type an action without its tags, or ? for the legal ones. Ctrl-D ends the trial.\n")
    while not game.done:
        attempt, turn = game.place
        _show_prompt(attempt, turn, game.prompt)
        if turn == 1:
            print("Board:", quote(game.board), sep="\n")
        hint = "Leave it empty for none." if game.reflecting else "Type ? for the legal actions."
        while True:
            try:
                typed = input("remark> " if game.reflecting else "action> ")
                if typed.strip() == "?" and not game.reflecting:
                    print(printable("; ".join(game.actions)))
                    continue
                _show_result(game.reply(typed))
                break
            except Unplayable as cause:
                print(cause, hint)
            except UnicodeDecodeError:
                print("That is not text in this terminal's encoding.", hint)
            except EOFError:
                print()
                return


def _show_prompt(attempt: int, turn: int | None, prompt: str) -> None:
    title = f"Attempt {attempt}, turn {turn}" if turn else f"Reflection after attempt {attempt}"
    print(f"## {title}", "Prompt:", quote(prompt), sep="\n")


def _show_result(step: Step) -> None:
    """Prints a turn's reward and the observation after it. A reflection gets only a blank line."""
    if step.turn is not None:
        note = "" if step.valid else ", invalid reply"
        print(f"Reward {step.reward:g}{note}:", quote(step.after), sep="\n")
    print(flush=True)
