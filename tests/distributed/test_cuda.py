"""The GPUs of a Slurm task and NVIDIA's libraries, as far as they work without a GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from lamer_jax import LamerError
from lamer_jax.distributed import cuda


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
