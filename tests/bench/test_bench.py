"""What the benchmark counts and prints. Nothing here judges a speed."""

import functools
import itertools
import json
import os
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from envs_jax.host.webshop import WebShop, write_catalogue
from lamer_jax.bench import cases, harness, peers, report, webshop
from lamer_jax.cli.main import main

pytestmark = pytest.mark.heavy


def test_only_live_games_are_stepped_and_all_that_they_show_is_summed():
    def step(count, action):
        return count + action, count + action >= 3, (count + action, count >= 3)

    starts = jnp.array([0, 1])
    subject = harness.Subject(None, step, 2)
    states, (counts, late) = harness.play(subject, starts, jnp.ones((7, 2), int))
    assert states.tolist() == [1, 2] and not late.any()
    assert counts.ravel().tolist() == [2 * (1 + 2 + 3) + 1, 3 * (2 + 3) + 2]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["envs_jax", "jumanji"])
def test_every_counted_click_is_on_a_closed_cell(library):
    pytest.importorskip(library)
    found = {case.library: case for case in cases.cases(["minesweeper"], None, True)}
    subject, keys = found[library].build(), jax.random.split(jax.random.key(0), 20)
    starts = jax.vmap(subject.reset)(keys)
    actions = jax.vmap(lambda *args: harness.random_actions(subject, *args))(starts, keys)
    watched = subject._replace(step=lambda s, a: (*subject.step(s, a)[:2], subject.legal(s)[a]))
    assert (harness.play(watched, starts, actions.T)[1] == harness.STEPS).all()


@pytest.mark.slow
@pytest.mark.parametrize("library", ["envs_jax", "jumanji"])
def test_with_automatic_resets_a_game_that_ends_gets_a_new_task(library):
    pytest.importorskip(library)
    found = {case.library: case for case in cases.cases(["levels"], cases.load_levels(None), True)}
    subject = found[library].build().auto_reset

    def step(state, _):
        state, _, (board, *_, ended) = subject.step(state, jnp.int32(0))
        return state, (board, ended)

    play = jax.jit(lambda key: jax.lax.scan(step, subject.reset(key), length=600)[1])
    boards, ended = jax.device_get(play(jax.random.key(0)))
    assert ended.sum() >= 5 and len(np.unique(boards[ended], axis=0)) >= 4


def test_larger_batches_are_left_out_where_resets_are_slow(monkeypatch, capsys):
    for name in ("resets", "steps"):
        monkeypatch.setattr(harness, name, lambda *_: harness.Program(lambda: 1.0, 64))
    assert main(["bench", "env", "--games=minesweeper", "--nopeers", "--json"]) == 0
    out, err = capsys.readouterr()
    assert [row["batch"] for row in json.loads(out)["rows"]] == [64] * 3 and "too slow" in err


def test_a_rate_is_the_work_over_the_time_without_compilation(monkeypatch):
    clock = iter(range(0, 1000, 2))
    monkeypatch.setattr(harness, "time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    subject = harness.Subject(jax.random.bits, lambda state, _: (state, state > 0, state), 2)
    programs = [work(subject, 10, jax.devices()[:1]) for work in (harness.steps, harness.resets)]
    steps, resets = harness.interleave(programs, 0)
    assert steps[:2] == (10 * harness.STEPS / 2, 2) and resets[:2] == (10 / 2, 2)


def test_a_ratio_holds_on_a_machine_that_slows_down():
    now = 0.0

    def call(cost):
        nonlocal now
        seconds = cost * (1 + now)
        now += seconds
        return seconds

    programs = [harness.Program(functools.partial(call, cost), 1) for cost in (0.001, 0.005)]
    fast, slow = harness.interleave(programs, 1)
    assert fast.per_second / slow.per_second == pytest.approx(5, rel=0.05)


def test_a_ratio_takes_each_library_at_its_best_batch():
    rows = [
        {"game": "levels", "work": "steps", "devices": 1, "library": library, "per_second": rate}
        for library, rate in (("envs_jax", 90), ("envs_jax", 30), ("jumanji", 10), ("jumanji", 20))
    ]
    assert [ratio["ratio"] for ratio in report.ratios(rows)] == [4.5]


@pytest.mark.slow
def test_jumanji_plays_the_same_levels_by_the_same_rules():
    pytest.importorskip("jumanji")
    game = cases.load_levels(None)
    theirs = peers.jumanji_sokoban(game)
    state = theirs.reset(jax.random.key(0))
    board = np.array([0, 6, 1])[state.fixed_grid] + np.array([0, 0, 0, 4, 2])[state.variable_grid]
    (index,) = np.flatnonzero((game.boards == board).all((1, 2)))
    ours = game.level(index)
    step, move, pushes = jax.jit(theirs.step), jax.jit(game.move), 0
    for action in np.random.default_rng(0).integers(4, size=100):
        state, _, _ = step(state, [0, 2, 3, 1][action])
        ours, pushed = move(ours, action)
        board, pushes = game.observe(ours), pushes + pushed
        np.testing.assert_array_equal(state.variable_grid == 4, (board == 2) | (board == 3))
        np.testing.assert_array_equal(state.variable_grid == 3, (board == 4) | (board == 5))
    assert pushes > 0


@pytest.mark.slow
def test_the_command_prints_a_table_without_peers(capsys):
    assert main(["bench", "env", "--games=levels", "--batch=4,8", "--seconds=0", "--nopeers"]) == 0
    table = [line.split()[:5] for line in capsys.readouterr().out.splitlines()[-6:]]
    works = [(work, batch) for work in ("resets", "steps", "auto-reset") for batch in "48"]
    assert table == [["levels", "envs_jax", work, "1", batch] for work, batch in works]


def test_each_counted_webshop_step_does_something(tmp_path):
    write_catalogue(tmp_path, 30)
    shop, pages = WebShop(tmp_path, nouns="rule", cache=tmp_path), []
    step = shop.step
    shop.step = lambda action: pages.append((action, step(action)))
    for task in shop.tasks():
        pages.clear()
        assert webshop.shop_once(shop, task, random.Random(0)) == len(pages)
        assert pages[0][0].startswith("search[") and pages[-1][1].done
        assert all(action in seen.actions for (_, seen), (action, _) in itertools.pairwise(pages))


@pytest.mark.slow
def test_json_and_plot_with_peers_on_two_devices(tmp_path):
    pytest.importorskip("jumanji")
    code = "import sys; from lamer_jax.cli.main import main; sys.exit(main())"
    flags = ["--batch=4", "--devices=2", "--seconds=0", "--json", f"--plot={tmp_path}/a.png"]
    command = [sys.executable, "-c", code, "bench", "env", *flags]
    result = json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}))
    assert len(result["rows"]) == 5 * 3 + 1 and len(result["ratios"]) == 7
    assert [shop["products"] for shop in result["webshop"]] == [1000]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--games=chess", "Choose from sokoban"),
        ("--batch=0", "use numbers from 1"),
        ("--batch=65,536,", "use numbers from 1"),
        ("--batch=99999999", "use numbers from 1"),
        ("--devices=3", "cannot be shared"),
        ("--seconds=nan", "use 0 to"),
        ("--seconds=x", "--seconds"),
        ("--plot=a.txt", "ends in .png"),
        ("--plot=no/such/a.png", "folder that exists"),
        ("--levels=none.xsb", "Cannot read none.xsb"),
        ("--data=nowhere", "nowhere does not exist"),
        ("--products=3000000", "use numbers from 1"),
        ("--bach=4", "Unknown flag --bach"),
    ],
)
def test_bad_flags_are_refused_before_any_work(capsys, flag, message):
    assert main(["bench", "env", flag]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1
