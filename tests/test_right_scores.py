"""Under default settings a score counts every task once, and every text arrives whole."""

import collections
import inspect
import itertools
import json
import random
import re
import signal

import jax
import numpy as np
import pytest
import text_envs

import lamer_jax
from envs_jax.host import Dataset, Observation, TextEnv
from envs_jax.host.pool import NEEDS_PROCESS, Pool
from envs_jax.host.serving import Failure, Request
from envs_jax.host.suites import sliding
from lamer_jax import LamerError, Run, load_config
from lamer_jax.experiment.environments import open_members, playable
from lamer_jax.experiment.programs import Experiment
from lamer_jax.text.automaton import RUNNING, Tagged, byte_automaton
from lamer_jax.text.bridge import read_action
from lamer_jax.text.trie import FreeSyntax

returned = None


def strict(row, reply):
    return int(reply) == row["answer"]


def as_told(row, reply):
    return returned


def timed(row, reply):
    """Like a grader around math-verify."""
    try:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    except ValueError:
        return 0.0
    return 1.0


def write(path, test=20, train=20, **fields):
    splits = ["test"] * test + ["train"] * train
    made = [{"question": f"Say {n}.", "answer": n % 2, "split": s} for n, s in enumerate(splits)]
    path.write_text("".join(json.dumps(row | fields) + "\n" for row in made))
    return path


def asked(messages):
    return int(re.search(r"Say (\d+)", messages[-1]["content"])[1])


def questions(folder, path, **changes):
    settings = {"model.name": folder, "env.data": path, "env.grader": strict, "trial.attempts": 1}
    return load_config(None, settings | changes)


def test_a_raise_is_a_loss_and_every_row_counts_alike(small_folder, tmp_path):
    """The dataset is only a test split, of which 50 tasks would be two and a half rounds."""
    config = questions(small_folder, write(tmp_path / "a.jsonl", train=0), **{"eval.tasks": 50})
    played = []

    def policy(messages):
        played.append(n := asked(messages))
        return f"<action>{n % 2 if n < 10 else 'unsure' if n < 12 else 9}</action>"

    row = lamer_jax.evaluate(config, policy=policy, progress=False, out=tmp_path / "a.parquet")
    assert collections.Counter(played) == dict.fromkeys(range(20), 2)
    assert (row["eval/pass@1"], row["eval/trials"], row["eval/failed_trials"]) == (0.5, 40, 4)
    with pytest.raises(LamerError, match="exists already"):
        lamer_jax.evaluate(config, policy=policy, out=tmp_path / "a.parquet")
    with pytest.raises(LamerError, match="has no train task"):
        lamer_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_policy_is_asked_again_and_a_missing_reply_leaves_no_score(small_folder, tmp_path):
    config, calls = questions(small_folder, write(tmp_path / "a.jsonl")), collections.Counter()
    config = config.model_copy(update={"eval": config.eval.model_copy(update={"tasks": 20})})

    def score(right, broken=(), **options):
        def policy(messages):
            calls[n := asked(messages)] += 1
            if n in broken or (n == 1 and calls[n] == 1):
                raise TimeoutError
            return f"{'Hm. ' * 900 * (n == 2)}<action>{n % 2 if right else 9}</action>"

        return lamer_jax.evaluate(config, policy=policy, log=tmp_path / "log", **options)

    row = score(right=False, broken=[0])
    assert row["eval/pass@1"] is None and row["eval/failed_trials"] == 1 and calls[1] == 2
    with pytest.raises(LamerError, match="does not repeat them"):
        score(right=True)
    calls.clear()
    assert score(right=False, same_policy=True)["eval/pass@1"] == 0 and calls == {0: 1}
    row = score(right=True)  # The reply to row 2 is far over the sampler's limit.
    assert (row["eval/pass@1"], row["eval/cut_replies"]) == (1, 1 / 20)
    kept = lamer_jax.load_runs([tmp_path / "log" / "earlier-1", tmp_path / "log"])
    assert kept["eval/pass@1"].to_pylist() == [0, 1]


class Flaky(text_envs.Counter):
    """Each reset fails twice before it works. Task 3 never resets, and task 2 calls a judge."""

    tries = collections.Counter()  # noqa: RUF012

    def reset(self, task):
        self.tries[task] += 1
        if task == 3 or (task == 0 and self.tries[task] < 3):
            raise KeyError(task)
        return super().reset(task)

    def step(self, action):
        raise ConnectionRefusedError if self.task == 2 else ValueError


def test_only_a_raise_on_the_latest_action_is_the_agents_loss():
    pool = Pool(f"{__name__}:Flaky", {}, 0, 60)
    requests = [Request(0, 0, []), *(Request(task, task, ["a"]) for task in (1, 2, 3))]
    first, *failures = pool.play([*requests, Request(4, 1, ["a", "b"])])
    pool.close()
    assert first.text == " 0" and [each.on_action for each in failures] == [True, *[False] * 3]


def test_a_grader_that_sets_an_alarm_moves_to_a_process_or_is_refused(tmp_path, monkeypatch):
    module = tmp_path / "timed_grader.py"
    module.write_text("import signal\n" + inspect.getsource(timed))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("__main__.timed", timed, raising=False)
    answers = []
    for grader in ("timed_grader:timed", "__main__:timed"):
        arguments = {"grader": grader, "data": str(write(tmp_path / "a.jsonl"))}
        pool = Pool("envs_jax.host:Dataset", arguments, 0, 60)
        answers += pool.play([Request(0, 0, ["1"])])
        pool.close()
    assert not isinstance(answers[0], Failure) and answers[0].won
    assert answers[1] is NEEDS_PROCESS


@pytest.mark.parametrize(
    ("result", "won"),
    [
        *(
            (r, None)
            for r in [(False, 0.3), (False, 1.0), (0.2, 0.2), (1, [True]), (1, 2), (1, "1")]
        ),
        *((r, True) for r in [(0.5, True), (1, 1), (0.5, np.True_), (1, re.match("a", "a")), 1.0]),
        *((r, False) for r in [(0.5, False), (1, 0), (0, None), (0, np.array(False)), 0.9]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_truth_value_wins(tmp_path, monkeypatch, result, won):
    monkeypatch.setitem(globals(), "returned", result)
    env = Dataset(f"{__name__}:as_told", str(write(tmp_path / "a.jsonl")))
    env.reset(0)
    if won is None:
        with pytest.raises(RuntimeError, match="TypeError"):
            env.step("a")
    else:
        assert env.step("a").won is won


class Letter(TextEnv):
    """Random play never opens the letter, whose code stands in its middle."""

    gives_feedback = True

    def __init__(self, prize=1):
        self.prize = prize

    def tasks(self, split):
        return range(2) if split == "train" else range(8, 12)

    def reset(self, task):
        self.code = str(task)
        return Observation("A letter.")

    def step(self, action):
        if action == "open":
            return Observation(f"{'blah ' * 20}CODE {self.code}. {'blah ' * 20}")
        won = action == self.code
        return Observation("Done.", reward=self.prize * won, won=won, done=True)

    def random_action(self, seen, rng):
        return str(rng.randrange(2))


def reader(messages):
    found = re.search(r"CODE (\d+)", messages[-1]["content"])
    return f"<action>{found[1] if found else 'open'}</action>"


@pytest.mark.parametrize(("limit", "score", "cuts"), [(None, 1, 0), (16, 0, 8)])
def test_only_a_limit_that_was_set_cuts_a_page(small_folder, limit, score, cuts):
    settings = {"env.entry": Letter, "model.name": small_folder, "trial.attempts": 1}
    settings |= {"trial.turns": 2, "eval.tasks": 4, "prompt.observation_tokens": limit}
    row = lamer_jax.evaluate(load_config(None, settings), policy=reader, progress=False)
    assert (row["eval/pass@1"], row["eval/trimmed_pages"]) == (score, cuts)


class Growing(text_envs.Counter):
    """Its held-out tasks open with a long page."""

    def reset(self, task):
        return super().reset(task)._replace(text=" a" * (1 if task < 4 else 20))


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_goes_on_with_larger_limits_and_keeps_them(tmp_path):
    settings = {"env.entry": Growing, "trial.turns": 1, "trial.attempts": 1, "train.steps": 1}
    settings |= {"train.tasks": 4, "eval.tasks": 4, "model.scratch.layers": 1, "log.report": False}
    config = load_config("text_tiny", settings)
    with Run(config, tmp_path, progress=False) as run:
        assert run.config.prompt.observation_tokens < 40
        assert [row["eval/trimmed_pages"] for row in run.train().metrics] == [0, 0]
        assert " a" * 20 in run.transcripts()[0].steps[0].prompt
    with Run(config, tmp_path, progress=False) as again:
        assert again.config == run.config and again.step == 1


def test_every_question_is_measured_in_tokens(small_folder, tmp_path):
    """The rows with the most characters are not those with the most tokens."""
    texts = ["open " * 40 + str(n) for n in range(200)] + ["√" * 20 + "龍" * 130]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"question": t, "answer": 0}) for t in texts)
    )
    experiment = Experiment(questions(small_folder, tmp_path / "a.jsonl"))
    tokens = len(experiment.dialogue.vocabulary.encode(texts[-1]))
    assert experiment.config.prompt.observation_tokens >= tokens > 300


@pytest.mark.parametrize(
    ("prize", "given", "penalty"), [(1, None, 0.05), (10, None, 0.5), (10, 0.05, 0.05)]
)
def test_the_penalty_matches_a_win(small_folder, prize, given, penalty):
    settings = {"env.entry": Letter, "env.args.prize": prize, "model.name": small_folder}
    settings |= {} if given is None else {"credit.invalid_penalty": given}
    assert Experiment(load_config(None, settings)).config.credit.invalid_penalty == penalty


def test_an_action_in_a_block_of_thinking_is_not_played():
    states, table = byte_automaton([Tagged("action", FreeSyntax())], strict=False, reasoning=True)
    pieces = ["<think>", "</think>", "<action>", "</action>", "<", "<th", "a", "b"]
    rng, played = random.Random(0), 0
    for _ in range(3000):
        reply, thinking, action, expected = rng.choices(pieces, k=9), False, None, ""
        for piece in reply:
            if thinking or (piece == "<think>" and action is None):
                thinking = piece != "</think>"
            elif piece == "</action>":
                expected = action
                break
            elif piece == "<action>":
                action = ""
            elif action is not None:
                action += piece
        else:
            expected = action = None
        state = 1
        for byte in "".join(reply).encode():
            state = table[state, byte] if states[state].outcome == RUNNING else state
        assert (states[state].outcome == 0) == (expected is not None), reply
        assert read_action("".join(reply)) == (expected or ""), reply
        played += bool(expected)
    assert played > 100


def test_every_level_of_a_file_is_evaluated_equally_often(tmp_path):
    rows = (
        "#" + "".join("@$."[p.index(i)] if i in p else " " for i in range(12)) + "#"
        for p in itertools.combinations(range(12), 3)
    )
    (tmp_path / "a.xsb").write_text("\n".join(f"{'#' * 14}\n{row}\n{'#' * 14}\n" for row in rows))
    settings = {"env.levels": tmp_path / "a.xsb", "eval.split": "all", "eval.tasks": 500}
    member = playable(open_members(load_config("sokoban_tiny", settings))[0])
    key = member.tasks.eval_keys(np.arange(member.config.eval.tasks))
    game = member.environment.game
    boards = np.asarray(jax.vmap(lambda k: game.observe(game.reset(k, "all")))(key))
    assert set(collections.Counter(board.tobytes() for board in boards).values()) == {2}
    assert len(boards) == 440


def test_a_sliding_puzzle_is_kept_only_if_it_can_be_won():
    two = [[board[:2], board[2:]] for board in itertools.permutations([1, 2, 3, None])]
    assert sum(sliding.solvable(board, 6) for board in two) == 11  # Half of 24, less the solved one
    hardest = [[8, 6, 7], [2, 5, 4], [3, None, 1]]
    assert sliding.solvable(hardest, 31) and not sliding.solvable(hardest, 30)
    rows = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, None], [13, 14, 15, 12]]
    assert sliding.solvable(rows, 80) and not sliding.solvable([[2, 1, 3, 4], *rows[1:]], 80)


@pytest.mark.slow
@pytest.mark.ci
def test_the_tasks_of_an_earlier_run_count_as_trained_on(tmp_path):
    made = [{"question": f"Say {n}.", "answer": 0, "choices": [0, 1]} for n in range(8)]
    settings = {"env.grader": strict, "trial.attempts": 1, "model.scratch.layers": 1}
    settings |= {"train.tasks": 4, "eval.tasks": 4, "log.report": False}
    runs = [("a", [0, 1, 2, 3], 1, None), ("b", [4, 5, 6, 7], 0, "a"), ("c", [0, 1, 6, 7], 0, "b")]
    for name, trained, steps, earlier in runs:
        rows = [row | {"split": "train" if n in trained else "test"} for n, row in enumerate(made)]
        rows += [{"question": "More.", "answer": 0, "choices": [0, 1], "split": "validation"}]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        own = {"env.data": tmp_path / f"{name}.jsonl", "train.steps": steps}
        own |= {"train.init_from": tmp_path / earlier} if earlier else {}
        row = lamer_jax.train(load_config("text_tiny", settings | own), tmp_path / name, False)[-1]
        assert row["eval/trained_tasks"] == {"a": 0, "b": 4, "c": 2}[name]
    (tmp_path / "a.jsonl").unlink()
    assert lamer_jax.evaluate(None, tmp_path / "c", progress=False)["eval/trained_tasks"] is None
