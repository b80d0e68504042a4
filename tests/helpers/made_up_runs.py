"""Workdirs and transcripts that are written without training."""

import dataclasses

from lamer_jax import Step, Transcript, load_config
from lamer_jax.storage.workdir import Workdir

HOSTILE = (
    '</template></div><script>document.title="x"</script><img src=x onerror=a()>" \x1b[2J\u202e'
)
TURN = Step(1, 1, "prompt", "reply", True, 0.0, False, -0.25, "? ?\n? 1", "* ?\n? 1")
REFLECTION = Step(1, None, HOSTILE, HOSTILE, True, 0.0, False, 1.5, "", "")
WIN = dataclasses.replace(TURN, attempt=2, reward=10.0, won=True, before=HOSTILE, after=HOSTILE)
STEPS = {
    "won at once": (dataclasses.replace(WIN, attempt=1),),
    "won after reflecting": (TURN, REFLECTION, WIN),
    "won on a retry": (TURN, WIN),
    "not won": (TURN,),
    "failed": (),
}


def trials(step=0):
    return [Transcript("minesweeper", "train", step, 1, 1, steps) for steps in STEPS.values()]


def made_up(path, steps=3, **settings):
    workdir = Workdir(path)
    with workdir.claim(load_config("minesweeper_tiny", settings), {}):
        for step in range(steps):
            bounds = {"eval/pass_low@1": 0.05, "eval/pass_high@1": 0.375}
            workdir.log({"step": step, "eval/pass@1": step / 8, "train/loss": None} | bounds)
            workdir.write_trials(step, "train", trials(step))
    return workdir
