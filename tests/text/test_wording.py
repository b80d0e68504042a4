"""The built-in wording: what it tells the agent, and that stored runs keep their own."""

import json
import random
import re
from decimal import ROUND_HALF_EVEN, Decimal

import jax
import numpy as np
import pytest
from released import prompts as released

from lamer_jax import LamerError, load_config
from lamer_jax.config import TrialConfig
from lamer_jax.storage.workdir import Workdir
from lamer_jax.studies.jobs import Training
from lamer_jax.text.ids import join
from lamer_jax.text.wording import Phrasing
from lamer_jax.text.writer import Pool, Writer
from lamer_jax.tools.play import ByHand
from tests.helpers.paths import ROOT

RECORDED = json.loads((ROOT / "tests/released/0.2.0/prompts.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", released.CASES)
def test_version_1_spells_the_released_prompts(small_folder, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "tests" / "released")
    config = load_config(None, released.settings(name, small_folder) | {"prompt.version": 1})
    assert released.summary(released.asked(config)) == RECORDED[name]


def test_a_stored_run_keeps_its_prompts(small_folder, tmp_path):
    (tmp_path / "config.yaml").write_text(
        RECORDED["config.yaml"].replace("MODEL", str(small_folder))
    )
    (tmp_path / "format.json").write_text('{"version": 1}')
    run = Workdir(tmp_path)
    settings = released.settings("minesweeper", small_folder)
    command = load_config(None, settings)
    assert released.summary(released.asked(command, workdir=tmp_path)) == RECORDED["minesweeper"]

    run.check(command)  # Its own command resumes it.
    on_harder_boards = load_config(None, settings | {"env.mines": 4})
    assert command.prompt.version == 2 and run.config().prompt.version == 1
    assert run.completed(command).prompt.version == 1
    assert run.completed(on_harder_boards).prompt.version == 1
    with pytest.raises(LamerError, match=r"prompt\.version is 1 there, not 2"):
        run.check(load_config(None, settings | {"prompt.version": 2}))
    with pytest.raises(LamerError, match="cannot stand in one table with new runs"):
        Training(command, str(tmp_path)).scores()
    with pytest.raises(LamerError, match="cannot tell of an attempt that was won"):
        run.config_here({"trial.schedule": "all_attempts"})


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


@pytest.mark.parametrize(
    ("game", "action", "facts"),
    [
        (
            "minesweeper",
            "(0, 0)",
            ["6 rows", "3 mines", "count from 1", "? is", "infer", "one closed"],
        ),
        pytest.param(
            "sokoban",
            "up",
            ["# is", "goal", "four moves", "one box at a time", "pull", "corner"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_papers_prompts_have_its_parts_in_order(small_folder, game, action, facts):
    settings = {"model.name": str(small_folder), "trial.turns": 1, "trial.memory": "reflections"}
    settings |= {"prompt.max_tokens": 3000}
    prompts = []
    with ByHand(load_config(f"{game}_qwen3_4b", settings), 1) as trial:
        for reply in (action, "", action, "Go left."):
            prompts.append(trial.prompt)
            trial.reply(reply)
        first, reflection, second, later_reflection, third = *prompts, trial.prompt
    request = "exactly 3 moves" if game == "sokoban" else "the cell to open"
    assert in_order(
        first, "expert player", *facts, "at the start:", "step by step", "Look", request
    )
    assert "ttempt 1" not in first and not re.search(r"<action>\S+</action>", first)
    assert in_order(second, "at the start:", "Attempt 1 failed.", "in attempt 2", "begins again")
    assert in_order(third, "Attempt 1 failed.", "Attempt 2 failed.", "Go left.", "in attempt 3")
    asks = ("what went wrong", "specific actions", "<remark>")
    assert in_order(reflection, *facts, "review", "at the start:", "Turn 1:", "1 failed.", *asks)
    assert "Attempt 1" not in later_reflection and "Attempt 2 failed." in later_reflection


def plain_number(value):
    exact = Decimal(str(np.float32(value)))
    decimals = min(max(3 - exact.adjusted(), 0), 6)
    text = f"{exact.quantize(Decimal(10) ** -decimals, ROUND_HALF_EVEN):f}"
    text = text.rstrip("0").rstrip(".") if "." in text else text
    return "0" if text == "-0" else text


def test_numbers_are_written_as_python_rounds_them():
    wording = Phrasing(reasoning=False, symbolic=True).wording([])

    @jax.jit
    @jax.vmap
    def spell(value):
        pool = Pool(lambda text: list(text.encode()))
        text = Writer(pool, wording, TrialConfig(), 0, False).number(value, before="r=")
        starts, lengths = (jax.numpy.concatenate(field) for field in zip(*text.slices, strict=True))
        tokens, offset = pool.whole()
        return join(tokens, starts + offset, lengths, text.most)

    rng = random.Random(0)
    values = [0, 1, -1, 10, 0.1, -0.1, 0.5, 9.9999, 0.99999, 1000, 999.96, 123456, -1e-9, 2e-6]
    values += [rng.choice([-1, 1]) * 10 ** rng.uniform(-7, 6) for _ in range(300)]
    for value, tokens, length in zip(
        values, *jax.device_get(spell(np.float32(values))), strict=True
    ):
        assert bytes(tokens[:length].tolist()).decode() == f"r={plain_number(value)}"
