"""What `lamer train` prints at its end."""

from lamer_jax import load_config
from lamer_jax.cli.main import main
from lamer_jax.view.last_evaluation import describe
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript

DOORS = "red blue green pink gold silver"
ROW = {"step": 7, "eval/pass@1": 0.0, "eval/pass@2": 0.75, "eval/pass@3": 0.875}


def turn(attempt, action, told="?", won=False, advantage=None):
    boards = f"{DOORS} ? ?", f"{DOORS} [{action}] {told}"
    return Step(
        attempt, 1, "", "", bool(action), 10.0 * won, won, advantage, *boards, action, done=True
    )


def reflection(attempt, reply, valid=True):
    return Step(attempt, None, "", reply, valid, 0.0, False, None, "", "", "")


def trial(*steps, split="test"):
    return Transcript("signpost", split, 7, 1, 1, steps)


def test_a_probes_longest_held_out_trial_is_told_in_words_beside_the_optima():
    looks = turn(1, "sign", "pink"), reflection(1, "<remark>\nact:</remark>")
    trials = [
        trial(turn(1, "red", won=True)),
        trial(*looks, turn(2, "pink", won=True)),
        trial(*(turn(n, "red", advantage=0.0) for n in (1, 2, 3, 4)), split="train"),
    ]
    assert describe(load_config("signpost_reflect"), ROW, trials) == [
        "The longest of the evaluation's first 2 trials:",
        "  Doors: red, blue, green, pink, gold, silver.",
        "  Attempt 1: sign says pink (lost)",
        '    Reflection: "act:"',
        "  Attempt 2: pink (won)",
        "  (A model from scratch reflects in a code, and not in English.)",
        "Step 7, on the test split: pass@1 0.000, pass@2 0.750, pass@3 0.875.",
        "The best pass@3 is 1.000, and 0.500 for a policy that makes the most of each attempt "
        "alone.",
    ]


def test_a_score_with_another_tasks_memory_says_so():
    config = load_config("signpost_reflect", {"eval.memory": "swapped"})
    assert "with swapped memory: pass@1" in describe(config, ROW, [])[0]


def test_a_models_text_stays_short_and_cannot_steer_the_terminal():
    remark = "Think. <remark>\x1b[2J Open\n" + "the corner " * 100 + "</remark>"
    steps = turn(1, ""), reflection(1, remark), turn(2, "(1, 1)"), reflection(2, "Hm", False)
    lines = describe(load_config("minesweeper_smol"), ROW, [trial(*steps)])
    assert "no valid action" in lines[1] and lines[4].endswith("Reflection: no valid remark")
    assert "Open the corner" in lines[2] and "Think" not in lines[2]
    assert all(line.isprintable() and len(line) < 200 for line in lines)
    assert not any("The best" in line for line in lines)


def test_the_command_ends_with_the_score_and_the_report_also_if_the_run_was_finished(
    faked, tmp_path, capsys
):
    command = ["train", "--config=signpost_reflect", f"--workdir={tmp_path}"]
    command += ["--config.train.steps=1", "--config.eval.tasks=64"]
    for _ in range(2):
        assert main(command) == 0
        *_, score, optima, report = capsys.readouterr().out.splitlines()
        assert score.startswith("Step 1, on the test split: pass@1") and "0.500" in optima
        assert report == f"The report is {tmp_path / 'report.html'}"
