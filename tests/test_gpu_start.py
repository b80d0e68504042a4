"""What has to go right before a first step on a GPU, as far as that can be tried without one."""

import dataclasses
import importlib.util
import os
import subprocess
import sys

import jax
import pytest

from lamer_jax import LamerError, load_config, train
from lamer_jax.distributed import cuda
from lamer_jax.experiment import programs
from lamer_jax.model import kernel_check
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels

ARCH = Architecture(vocab=50, width=16, layers=1, heads=4, kv_heads=4, head_size=8, mlp=16)
CUDNN = Kernels("gpu", "cudnn", "cudnn")


def stand_in_for_cudnn(monkeypatch, change=lambda k: k):
    plain = jax.nn.dot_product_attention

    def kernel(q, k, v, *, implementation, **rest):
        return plain(q, change(k) if implementation == "cudnn" else k, v, **rest)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)


def test_a_sound_kernel_is_kept(monkeypatch):
    stand_in_for_cudnn(monkeypatch)
    assert kernel_check.checked(CUDNN, ARCH, "bfloat16") == CUDNN


def test_a_wrong_backward_pass_gives_only_the_update_the_plain_kernel(monkeypatch):
    stand_in_for_cudnn(monkeypatch, jax.lax.stop_gradient)
    kernels = kernel_check.checked(CUDNN, ARCH, "bfloat16")
    assert (kernels.cache, kernels.update) == ("cudnn", "plain")
    assert "cuDNN failed its check for the update: the relative error of gradients" in str(kernels)


def test_a_run_whose_kernel_cannot_start_says_why_and_trains(tmp_path, monkeypatch, capsys):
    """This machine has no cuDNN, so here the real call fails."""
    monkeypatch.setattr(programs, "choose_kernels", lambda *_: dataclasses.replace(CUDNN))
    settings = {"train.steps": 1, "train.tasks": 2, "trial.turns": 2, "eval.every": None}
    config = load_config("minesweeper_tiny", settings | {"log.report": False})
    row = train(config, tmp_path, progress=False)[-1]
    said = capsys.readouterr().err
    assert "falls back on plain attention (cuDNN failed its check for the rollout: " in said
    assert row["train/logprob_gap"] < 1e-4 and row["train/grad_norm"] > 0


@pytest.mark.parametrize(
    ("visible", "variables", "expected"),
    [
        (8, {"STEP_TASKS_PER_NODE": "2(x4)", "LOCALID": 1}, [4, 5, 6, 7]),
        (8, {"STEP_TASKS_PER_NODE": "8(x2)", "LOCALID": 5}, [5]),
        (8, {"STEP_TASKS_PER_NODE": "1(x2)"}, [*range(8)]),
        (4, {"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": 2, "LOCALID": 1}, [2, 3]),
        (4, {"STEP_TASKS_PER_NODE": "2", "LOCALID": 1, "GPUS_ON_NODE": 8}, [0, 1, 2, 3]),
        (4, {"STEP_TASKS_PER_NODE": "2", "LOCALID": 1, "GPUS_PER_TASK": "h100:4"}, [0, 1, 2, 3]),
        (1, {"STEP_TASKS_PER_NODE": "8", "LOCALID": 5}, [0]),
        (8, {"STEP_TASKS_PER_NODE": "3"}, "3 Slurm tasks for 8 GPUs"),
    ],
)
def test_slurms_tasks_use_every_gpu_of_their_node(monkeypatch, visible, variables, expected):
    environment = {
        f"SLURM_{k}": str(v) for k, v in ({"NODEID": 0, "LOCALID": 0} | variables).items()
    }
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(visible)))
    monkeypatch.setattr(os, "environ", environment)
    if isinstance(expected, str):
        with pytest.raises(LamerError, match=expected):
            cuda.gpus_of_slurm_task()
    else:
        assert cuda.gpus_of_slurm_task() == expected


NVRTC = """
import ctypes, glob, nvidia
from lamer_jax.config import ClusterConfig
from lamer_jax.distributed import cluster
cluster.join(ClusterConfig())
nvrtc = ctypes.CDLL(glob.glob(f"{nvidia.__path__[0]}/cu13/lib/libnvrtc.so.13")[0])
program = ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void f() {}", b"f.cu", 0, None, None)
print(nvrtc.nvrtcCompileProgram(program, 0, None))
"""


def test_nvrtc_compiles_once_a_run_has_started():
    """It needs no GPU. NVRTC is loaded by its path, as JAX's plugin does."""
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip('needs NVIDIA\'s libraries: pip install ".[cuda13]"')
    env = os.environ | {"LD_LIBRARY_PATH": ""}
    assert subprocess.check_output([sys.executable, "-c", NVRTC], env=env).split() == [b"0"]
