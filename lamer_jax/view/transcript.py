"""One trial in words."""

import dataclasses
import os
import textwrap

from lamer_jax.errors import printable
from lamer_jax.view.step import Step

OUTCOMES = ("won at once", "won after reflecting", "won on a retry", "not won", "scored", "failed")


@dataclasses.dataclass(frozen=True, repr=False)
class Transcript:
    """One trial in readable form. It prints as text, and displays as HTML in Jupyter.

    Attributes:
        env: The value of `env.name`.
        split: The split that the task belongs to.
        train_step: The training step that used this trial, or after which it was evaluated.
        task: The task's number in its batch or evaluation, from 1. It is 0 for your own task.
        trial: The trial's number among the trials of its task, from 1.
        steps: A `Step` for each turn and reflection. It is empty if the trial could not be played.
        environment: The environment's name in `train.mix` or `eval.suites`, if it has one.
        task_id: A text environment's id for the task. In a game's evaluation, the task's hash.
        has_wins: Whether an attempt in this environment can be won.
    """

    env: str
    split: str
    train_step: int
    task: int
    trial: int
    steps: tuple[Step, ...]
    environment: str = ""
    task_id: str = ""
    has_wins: bool = True

    @property
    def won_in(self) -> int | None:
        """The number of the first attempt that won, counted from 1, or None if no attempt did."""
        for step in self.steps:
            if step.won:
                return step.attempt
        return None

    @property
    def outcome(self) -> str:
        """How the trial ended, as a short phrase.

        It is "won at once", "won after reflecting", "won on a retry" or "not won". It is "scored"
        in an environment without wins, and "failed" if the trial could not be played.
        """
        if not self.steps:
            return "failed"
        if self.won_in is None:
            return "not won" if self.has_wins else "scored"
        before_the_win = [step for step in self.steps if step.attempt < self.won_in]
        if any(step.turn is None and step.valid for step in before_the_win):
            return "won after reflecting"
        return "won at once" if self.won_in == 1 else "won on a retry"

    @property
    def attempts(self) -> list[list[Step]]:
        """A list of steps for each attempt, with its turns and then any reflection on it."""
        numbers = dict.fromkeys(step.attempt for step in self.steps)
        return [[step for step in self.steps if step.attempt == n] for n in numbers]

    @property
    def endings(self) -> list[str]:
        """How each attempt ended: "won", "lost", "out of turns", or "not won" if unknown.

        In an environment without wins, it is the attempt's return, as in "return 2.5".
        """
        if not self.has_wins:
            return [f"return {sum(step.reward for step in steps):.4g}" for steps in self.attempts]
        ending_by_done = {True: "lost", False: "out of turns", None: "not won"}
        endings = []
        for steps in self.attempts:
            turns = [step for step in steps if step.turn]
            last = turns[-1] if turns else steps[0]
            endings.append("won" if last.won else ending_by_done[last.done])
        return endings

    @property
    def title(self) -> str:
        """A heading with the trial's task, its number and how it ended."""
        wins = [str(step.attempt) for step in self.steps if step.won]
        ending = self.outcome
        if wins:
            ending = f"won in {'attempt' if len(wins) == 1 else 'attempts'} {', '.join(wins)}"
        elif ending == "scored":
            ending = ", ".join(self.endings)
        task = f"{self.environment}, task" if self.environment else "Task"
        return f"{task} {self.task or 'of your own'}, trial {self.trial}: {ending}"

    def save_gif(self, path: str | os.PathLike) -> None:
        """Writes the trial to `path` as an animation, with the attempts side by side."""
        from lamer_jax.view.animation import save

        save(self.env, self.attempts, self.endings, path)

    def __str__(self) -> str:
        lines = [f"# {self.title}"]
        if self.task_id:
            lines.append(f"Task id: {printable(self.task_id)!r}")
        lines.append("")
        for step in self.steps:
            title = step.title
            if not step.valid:
                title += ", invalid reply"
            if step.advantage is not None:
                title += f", advantage {step.advantage:.3f}"
            lines += [f"## {title}", "Prompt:", quote(step.prompt), "Reply:", quote(step.reply), ""]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Transcript of step {self.train_step}. {self.title}>"

    def _repr_html_(self) -> str:
        from lamer_jax.view.pages import render

        return render("cell.html", trial=self)


def quote(text: str) -> str:
    """Returns `text` with a bar before each line, so that a reply cannot pass for a heading."""
    return textwrap.indent(printable(text), "  | ", lambda line: True) or "  | "
