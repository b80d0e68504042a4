"""A policy from outside: a function, or a server on the loopback address."""

import hashlib
import http.server
import json
import random
import re
import threading

import jax
import pytest

from lamer_jax import Endpoint, LamerError, Run, evaluate, load_config, report, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.cli.main import main
from lamer_jax.config.files import to_yaml
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.seeds import eval_tasks_key
from tests.helpers import plain
from tests.helpers.algorithms import (
    only_env,
)
from tests.helpers.pages import trial_html
from tests.helpers.small_model import english_config

pytestmark = pytest.mark.slow
FREE = {"reply.mask": "none", "eval.tasks": 6, "reply.max_tokens": 40}
FREE |= {"reply.reflection_tokens": 40}
DOORS = FREE | {
    "env.entry": "tests.helpers.text_envs:Doors",
    "trial.turns": 1,
    "prompt.menu_tokens": 32,
}


def scripted(messages):
    """Its reply depends on the whole prompt."""
    text = messages[-1]["content"]
    rng = random.Random(hashlib.sha256(text.encode()).digest())
    if "<remark>" in text:
        return rng.choice([f"So <remark>try {rng.randrange(99)}</remark> and more", "No plan"])
    if "Possible actions" in text:
        return f"<action>{rng.randint(1, 5)}</action>"
    cell = f"<action>({rng.randint(1, 4)}, {rng.randint(1, 4)})</action>"
    return rng.choice([cell, cell, cell, f"Hm. {cell} or <action>(1, 1)</action>", "", "é"])


@pytest.mark.ci
def test_a_function_meets_the_prompts_and_rewards_of_the_plain_game(small_folder, tmp_path):
    config, asked = (
        english_config(small_folder, FREE | {"prompt.system": "Be brief.", "env.reward": "shaped"}),
        [],
    )
    row = evaluate(config, policy=lambda m: asked.append(m) or scripted(m), log=tmp_path / "log")
    assert {m[0]["content"] for m in asked} == {"Be brief."}

    dialogue = only_env(assemble(config)).dialogue
    keys = dialogue.task_keys(eval_tasks_key(config.eval), jax.numpy.arange(6))
    logged, expected = Workdir(tmp_path / "log").transcripts(0), []
    for key, trial in zip(keys, logged, strict=True):
        board = plain.Board.of(dialogue.open_one(key, "test"))
        reply_to = lambda step: scripted([{"content": step.message}])  # noqa: E731
        steps = plain.play(config, dialogue.text.wording, board, reply_to)
        assert [(s.valid, s.won) for s in steps] == [(s.valid, s.won) for s in trial.steps]
        expected += steps
    assert sorted(m[1]["content"] for m in asked) == sorted(step.message for step in expected)
    assert row["eval/reward"] == pytest.approx(sum(step.reward for step in expected) / 6)
    assert 0 < row["eval/invalid_turns"] < 1 and 0 < row["eval/invalid_reflections"] < 1
    assert Workdir(tmp_path / "log").rows() == [row]
    assert "Be brief." in trial_html(report(tmp_path / "log", tmp_path / "a.html").read_text())
    with pytest.raises(LamerError, match="holds a policy's evaluation"):
        train(config, tmp_path / "log")


@pytest.mark.parametrize("settings", [{}, DOORS | {"reply.mask": "legal"}], ids=["game", "text"])
def test_our_samplers_replies_get_our_samplers_metrics(small_folder, tmp_path, settings):
    sizes = {"eval.temperature": 0, "trial.memory": "trajectories", "eval.tasks": 8}
    config = english_config(small_folder, settings | sizes | {"reply.reasoning": False})
    with Run(config, tmp_path, progress=False) as run:
        ours, trials = run.train(0).metrics[0], run.transcripts()
    said = {
        step.prompt.split("user\n")[1].split("<|im_end|>")[0]: step.reply
        for t in trials
        for step in t.steps
    }
    row = evaluate(workdir=tmp_path, policy=lambda messages: said[messages[0]["content"]])
    other = ("eval/cache_reuse", "eval/useful_lanes", "eval/reply_tokens", "time/")
    other += ("eval/cut_replies",)  # A reply's text may have other tokens than were sampled.
    assert ours["eval/entropy@1"] == 0 and row["eval/entropy@1"] is None
    other += ("eval/entropy@",)
    assert {k: v for k, v in ours.items() if not k.startswith(other)}.items() <= row.items()
    with pytest.raises(LamerError, match="holds a run"):
        evaluate(workdir=tmp_path, policy=scripted, log=tmp_path)
    assert Workdir(tmp_path).rows() == [ours]


def test_memory_can_be_blanked_and_swapped(small_folder):
    prompts = []

    def careful(messages):
        text = messages[0]["content"]
        prompts.append(text)
        return f"<action>{1 + len(re.findall(' failed', text))}</action>"

    settings = DOORS | {"eval.tasks": 40, "trial.attempts": 5, "trial.memory": "trajectories"}
    own, blank, swapped = (
        evaluate(english_config(small_folder, settings | {"eval.memory": m}), policy=careful)
        for m in ("own", "blank", "swapped")
    )
    assert own["eval/pass@5"] == 1 and blank["eval/pass@5"] == own["eval/pass@1"] < 0.5
    assert len(set(prompts[int(40 * own["eval/turns"]) :][: int(40 * blank["eval/turns"])])) == 1
    assert swapped["eval/short_swaps"] > 0  # All its tasks look alike, so none lends to another.


class Server(http.server.ThreadingHTTPServer):
    """Answers by `scripted`. `fault(number)` gives a request's status, if it is to fail."""

    def __init__(self, fault=lambda number: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.fault, self.requests, self.lock = fault, [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request)
            number = len(self.server.requests)
        message = {"content": scripted(request["messages"]), "reasoning": "<action>9</action>"}
        body = {"choices": [{"message": message}], "usage": {"prompt_tokens": 1}}
        if status := self.server.fault(number):
            body = {"error": {"message": f"Bad key: {self.headers['Authorization']}"}}
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def doors(small_folder, monkeypatch):
    pytest.importorskip("openai", reason="needs the extra `openai`")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    return english_config(small_folder, DOORS)


def test_the_command_asks_side_by_side_retries_and_keeps_no_key(
    doors, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doors.yaml").write_text(to_yaml(doors))
    together = threading.Barrier(3, timeout=60)

    def fault(number):
        if number <= 3:
            together.wait()
        return 503 if number == 4 else None

    with Server(fault) as server:
        flags = [f"--endpoint={server.url}", "--served-model=../a b", '--request={"top_k": null}']
        assert main(["eval", "--config=doors.yaml", *flags]) == 0
    out, err = capfd.readouterr()
    thinking = evaluate(doors, policy=lambda m: f"<think><action>9</action></think>{scripted(m)}")
    assert json.loads(out) == thinking | {"eval/cut_replies": 0} and "counts 1 tokens" in err
    assert thinking["eval/pass@3"] == evaluate(doors, policy=scripted)["eval/pass@3"]
    request = server.requests[0]
    assert request["model"] == "../a b" and request["max_tokens"] == 40 and "top_k" not in request
    assert request["chat_template_kwargs"]["enable_thinking"] is False
    (folder,) = (tmp_path / "evals").iterdir()
    assert re.fullmatch(r"a-b-\w{8}", folder.name) and not (folder / "replies.jsonl").exists()
    assert not any(b"sk-secret" in p.read_bytes() for p in folder.rglob("*") if p.is_file())


def test_a_failed_request_is_no_loss_and_only_it_is_asked_again(doors, tmp_path, capfd):
    def fault(number):
        """The first question fails in each of its three tries."""
        seeds = [request["seed"] for request in server.requests[:number]]
        return 400 if seeds[-1] == seeds[0] and seeds.count(seeds[0]) <= 3 else None

    with Server() as healthy:
        whole = evaluate(doors, policy=Endpoint(healthy.url, "m"))
    with Server(fault) as server:
        first = evaluate(doors, policy=Endpoint(server.url, "m"), log=tmp_path)
        assert (first["eval/pass@1"], first["eval/failed_trials"]) == (None, 1)
        err = capfd.readouterr().err
        assert "Bad key" in err and "sk-secret" not in err and "1 of the evaluation's 6" in err
        assert evaluate(doors, policy=Endpoint(server.url, "m"), log=tmp_path) == whole
        assert len(server.requests) == 3 + 8 + len(healthy.requests)  # 8 show that it is the same
        with pytest.raises(LamerError, match="another policy"):
            evaluate(doors, policy=Endpoint(server.url, "other"), log=tmp_path)
    with Server(lambda number: 401) as server, pytest.raises(LamerError, match="policy failed"):
        evaluate(doors, policy=Endpoint(server.url, "m"))


def test_an_interrupt_keeps_what_was_answered(small_folder, tmp_path):
    config, calls = english_config(small_folder, FREE), []

    def interrupted(messages):
        calls.append(1)
        if len(calls) == 9:
            raise KeyboardInterrupt
        return scripted(messages)

    with pytest.raises(KeyboardInterrupt):
        evaluate(config, policy=interrupted, log=tmp_path)
    with open(tmp_path / "replies.jsonl", "a") as file:
        file.write('\n["cut sh')
    row = evaluate(config, policy=interrupted, log=tmp_path, same_policy=True)
    assert row == evaluate(config, policy=scripted)
    assert len(calls) == 1 + round(6 * (row["eval/turns"] + row["eval/reflections"]))


def test_what_cannot_be_scored_alike_is_refused(small_folder):
    tags = {"reply.force_tags": True, "reply.reasoning": False}
    for config, policy, message in [
        (load_config("minesweeper_tiny"), scripted, "model.name is scratch"),
        (english_config(small_folder, tags), scripted, "force_tags"),
        (english_config(small_folder), "gpt", "is a function"),
        (english_config(small_folder, FREE), lambda messages: None, "not a NoneType"),
    ]:
        with pytest.raises(LamerError, match=message):
            evaluate(config, policy=policy)
