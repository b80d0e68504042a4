"""One trial in words."""

import dataclasses
import os
import textwrap

from lamer_jax.errors import printable
from lamer_jax.view.step import Step

OUTCOMES = ("won at once", "won after reflecting", "won on a retry", "not won", "failed")


@dataclasses.dataclass(frozen=True, repr=False)
class Transcript:
    """Prints as text, and shows itself in Jupyter."""

    env: str  # `env.name`
    split: str
    train_step: int  # the step that trained on it, or after which it was played
    task: int  # from 1, in its batch or evaluation; 0 for one that a user has written
    trial: int  # from 1, among those of its task
    steps: tuple[Step, ...]  # none if the environment or a request failed
    environment: str = ""  # its name in `train.mix` or `eval.suites`
    task_id: str = ""  # a text environment's own id or, in an evaluation of a game, its hash

    @property
    def won_in(self) -> int | None:
        """The attempt that won."""
        return next((step.attempt for step in self.steps if step.won), None)

    @property
    def outcome(self) -> str:
        """One of `OUTCOMES`."""
        if self.won_in is None:
            return "not won" if self.steps else "failed"
        if any(step.turn is None and step.valid for step in self.steps):
            return "won after reflecting"
        return "won at once" if self.won_in == 1 else "won on a retry"

    @property
    def attempts(self) -> list[list[Step]]:
        """The turns of each, and then any reflection on it."""
        numbers = dict.fromkeys(step.attempt for step in self.steps)
        return [[step for step in self.steps if step.attempt == n] for n in numbers]

    @property
    def endings(self) -> list[str]:
        """How each attempt ended."""
        endings = {True: "lost", False: "out of turns", None: "not won"}
        lasts = ([step for step in steps if step.turn][-1:] or steps for steps in self.attempts)
        return ["won" if last.won else endings[last.done] for last, *_ in lasts]

    @property
    def title(self) -> str:
        """Its task, its number and how it ended."""
        ending = f"won in attempt {self.won_in}" if self.won_in else self.outcome
        task = f"{self.environment}, task" if self.environment else "Task"
        return f"{task} {self.task or 'of your own'}, trial {self.trial}: {ending}"

    def save_gif(self, path: str | os.PathLike) -> None:
        """Writes an animation, with the attempts side by side."""
        from lamer_jax.view.animation import save

        save(self.env, self.attempts, path)

    def __str__(self) -> str:
        lines = [
            f"# {self.title}",
            *[f"Task id: {printable(self.task_id)!r}"] * bool(self.task_id),
            "",
        ]
        for step in self.steps:
            title = step.title + ("" if step.valid else ", invalid reply")
            title += "" if step.advantage is None else f", advantage {step.advantage:.3f}"
            lines += [f"## {title}", "Prompt:", quote(step.prompt), "Reply:", quote(step.reply), ""]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Transcript of step {self.train_step}. {self.title}>"

    def _repr_html_(self) -> str:
        from lamer_jax.view.pages import render

        return render("cell.html", trial=self)


def quote(text: str) -> str:
    """Marks each line, so that a reply cannot pass for a heading."""
    return textwrap.indent(printable(text), "  | ", lambda line: True) or "  | "
