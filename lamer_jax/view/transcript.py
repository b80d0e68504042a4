"""One trial in words."""

import dataclasses
import os
import textwrap

from lamer_jax.errors import printable
from lamer_jax.view.step import Step

OUTCOMES = ("won at once", "won after reflecting", "won on a retry", "not won", "scored", "failed")


@dataclasses.dataclass(frozen=True, repr=False)
class Transcript:
    """One trial in words. It prints as text, and displays as HTML in Jupyter."""

    env: str  # `env.name`
    split: str
    train_step: int  # the step that trained on it, or after which it was played
    task: int  # from 1, in its batch or evaluation; 0 for one that a user has written
    trial: int  # from 1, among those of its task
    steps: tuple[Step, ...]  # none if the environment or a request failed
    environment: str = ""  # its name in `train.mix` or `eval.suites`
    task_id: str = ""  # a text environment's own id or, in an evaluation of a game, its hash
    has_wins: bool = True  # whether an attempt in its environment can be won

    @property
    def won_in(self) -> int | None:
        """The number of the first attempt that won, counted from 1, or None if no attempt did."""
        for step in self.steps:
            if step.won:
                return step.attempt
        return None

    @property
    def outcome(self) -> str:
        """How the trial ended, as one of `OUTCOMES`."""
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
        """The steps of each attempt: its turns, and then any reflection on it."""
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
