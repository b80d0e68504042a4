"""An export of SmolLM2 under a real server, `transformers serve`, on the loopback address."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lamer_jax import Endpoint, evaluate, export, load_config, train
from lamer_jax.storage.workdir import Workdir
from tests.helpers.commands import wait_for

SETTINGS = {
    **{"env.size": 4, "env.mines": 2, "trial.attempts": 2, "trial.turns": 2, "eval.tasks": 8},
    **{"reply.mask": "none", "reply.reasoning": False, "eval.temperature": 0},
    **{"reply.max_tokens": 16, "reply.reflection_tokens": 24},
    # Training would take ten minutes more. This keeps the checkpoint of step 0.
    **{"train.steps": 0, "eval.split": "validation", "checkpoint.best": "eval/pass@1"},
}


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
@pytest.mark.heavy
def test_the_servers_greedy_replies_are_our_samplers(tmp_path, capsys):
    for name in ("torch", "openai", "uvicorn"):
        pytest.importorskip(name, reason="needs the extras `reference` and `server`")
    run, model, log = (tmp_path / name for name in ("run", "model", "log"))
    train(load_config("minesweeper_smol", SETTINGS), run, progress=False)
    export(run, model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", model]
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    with open(tmp_path / "server.log", "w") as output:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        server = subprocess.Popen(command, env=offline, stdout=output, stderr=output)
    try:
        wait_for(server, lambda: listens(port))
        row = evaluate(
            workdir=run, policy=Endpoint(f"http://127.0.0.1:{port}/v1", str(model)), log=log
        )
    finally:
        server.kill()
    assert "another tokenizer" not in capsys.readouterr().err and row["eval/trials"] == 8

    ours, theirs = (
        {
            (t.task, i): (s.prompt, s.reply)
            for t in Workdir(w).transcripts(0)
            for i, s in enumerate(t.steps)
        }
        for w in (run, log)
    )
    equal = sum(theirs.get(place) == step for place, step in ours.items())
    print(f"{equal} of {len(ours)} prompts and replies are equal.")
    assert equal >= 0.95 * len(ours) > 20
