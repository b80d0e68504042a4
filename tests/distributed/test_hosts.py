"""Two processes on 127.0.0.1: how they join, stop and fail."""

import shutil
import signal

import jax
import pytest
import safetensors.numpy

from lamer_jax import LamerError, load_config, train
from lamer_jax.config import ClusterConfig
from lamer_jax.distributed import cluster
from tests.helpers.commands import addresses, finish, logged, start, untimed, wait_for

SETTINGS = {"train.steps": 10_000, "train.tasks": 2, "eval.tasks": 4, "eval.every": 10_000}
SETTINGS |= {"trial.attempts": 1, "trial.turns": 2, "mesh.fsdp": 2, "cluster.timeout": 20}


@pytest.fixture
def pair(tmp_path):
    """Starts both processes. The second may have other settings or another workdir."""
    started = []

    def launch(settings=None, second=None, elsewhere=None):
        for flags, own, folder in zip(addresses(), ({}, second), (None, elsewhere), strict=True):
            command = ["train", "--config=minesweeper_tiny", f"--workdir={folder or tmp_path}"]
            changed = SETTINGS | (settings or {}) | (own or {})
            started.append(start(*command, *flags, settings=changed))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()


def saved(workdir):
    return max([int(p.name) for p in workdir.glob("checkpoints/*") if p.name.isdecimal()] or [0])


@pytest.mark.slow
def test_a_signal_to_one_saves_both_and_a_killed_one_ends_the_other(pair, tmp_path):
    processes = pair({"checkpoint.every": 10_000})
    wait_for(processes[0], lambda: logged(tmp_path) >= 2)
    processes[1].terminate()
    outputs = [finish(process, 128 + signal.SIGTERM) for process in processes]
    assert all(f"Saved step {logged(tmp_path)}." in output for output in outputs)
    assert saved(tmp_path) == logged(tmp_path) and "error" not in "".join(outputs)

    for victim in (1, 0):
        before, processes = saved(tmp_path), pair({"checkpoint.every": 5})
        wait_for(processes[0], lambda before=before: saved(tmp_path) > before)
        processes[victim].kill()
        outputs = [finish(process, None, timeout=120) for process in processes]
        assert f"Resuming at step {before} " in outputs[0]
        last = outputs[1 - victim].splitlines()[-1]
        assert "has died or cannot be reached" in last and last.endswith(cluster.RESUME)

    steps = saved(tmp_path) + 2
    assert "error" not in "".join(map(finish, pair({"train.steps": steps})))
    assert [row["step"] for row in untimed(tmp_path)] == list(range(steps + 1))


@pytest.mark.slow
def test_processes_that_disagree_all_say_why(pair, tmp_path):
    for process in pair(second={"seed": 1}):
        assert "seed is 0 on process 0, but 1 on process 1" in finish(process, 2)
    for process in pair({"cluster.timeout": 10}, elsewhere=tmp_path / "other"):
        assert "does not see the files that process 0 wrote" in finish(process, 2)
    for process in pair({"seed": 1}):
        assert "holds a different experiment" in finish(process, 2)


@pytest.mark.slow
def test_hosts_with_disks_of_their_own(small_folder, tmp_path):
    """Each has a hub cache, with other weights under one name, and a compilation cache."""
    processes = []
    for number, flags in enumerate(addresses(), 1):
        home = tmp_path / str(number)
        cached = home / "hub" / "models--mock--model"
        file = (
            shutil.copytree(small_folder, cached / "snapshots" / ("a" * 40)) / "model.safetensors"
        )
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text("a" * 40)
        weights = safetensors.numpy.load_file(file)
        safetensors.numpy.save_file({name: number * w for name, w in weights.items()}, file)
        env = {"HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}
        command = ["eval", "--config=minesweeper_smol", "--config.model.name=mock/model", *flags]
        processes.append(start(*command, env=env | {"JAX_COMPILATION_CACHE_DIR": ""}))
    outputs = [finish(process, 2) for process in processes]
    assert all("The digest of the weights is" in output for output in outputs)
    assert "the hosts do not share ~/.cache/lamer-jax" in outputs[0]


@pytest.mark.slow
def test_a_process_that_is_left_alone_gives_up(tmp_path):
    command = ["train", "--config=minesweeper_tiny", f"--workdir={tmp_path}", *addresses()[0]]
    output = finish(start(*command, settings={"cluster.timeout": 5}), None, timeout=120)
    assert "Not every process joined within 15 s" in output.splitlines()[-1]


def slurm(gpus):
    return [{"cluster_detection_method": "slurm", "local_device_ids": gpus}]


@pytest.mark.parametrize(
    ("asked", "tasks", "gpus", "chips", "calls"),
    [
        (False, "8", "0", True, []),
        (True, "1", "0", False, []),
        (True, "8", "0,1,2,3", False, slurm([0])),  # on two nodes, so a task for each GPU
        (True, "2", "4,5,6,7", False, slurm([0, 1, 2, 3])),
        (True, "1", "", True, [{}]),
    ],
)
def test_a_cluster_is_looked_for_only_when_asked_and_likely(
    monkeypatch, asked, tasks, gpus, chips, calls
):
    """JAX's own detection, which asks a cloud's metadata service, is replaced."""
    made = []

    def initialize(initialization_timeout, heartbeat_timeout_seconds, **options):
        made.append(options)

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(cluster._last_words, "set", lambda line: None)
    monkeypatch.setattr(cluster, "_has_tpu", lambda: chips)
    monkeypatch.setenv("SLURM_STEP_NODELIST", "127.0.0.1")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", f"{int(tasks) // 2}(x2)")
    monkeypatch.setenv("SLURM_NODEID", "1")
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("SLURM_NTASKS", tasks)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    assert cluster.join(ClusterConfig(auto_detect=asked)) == bool(calls)
    assert made == calls


def test_a_pod_that_has_not_been_joined_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(LamerError, match="auto_detect=true"):
        train(load_config("minesweeper_tiny"), tmp_path)


@pytest.mark.parametrize(
    "given",
    [
        ("h:1", None, "0"),
        ("h", "2", "0"),
        ("h:1", "2", "2"),
        ("h:99999", "2", "0"),
        ("h:1", "2", "-1"),
    ],
)
def test_a_bad_address_is_refused(given):
    with pytest.raises(LamerError, match="--coordinator=HOST:PORT"):
        cluster.Address.parse(*given)
