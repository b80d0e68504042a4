"""The sizes that a config leaves `auto`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lamer_jax import LamerError, load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.config.files import presets
from lamer_jax.distributed.mesh import Imagined
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.learn.packing import count_microbatches, pack, read_microbatch
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.sizing import devices, timing
from lamer_jax.sizing.choice import BatchShape
from lamer_jax.tools import forecast
from tests.helpers.algorithms import (
    only_env,
)
from tests.helpers.batches import batch, step
from tests.helpers.small_model import english_config

GIB = 2**30
KEYS = ["rollout.lanes", "rollout.prefill_lanes", "rollout.prefill_tokens"]
KEYS += ["train.microbatch_tokens", "train.remat"]


def imagine(preset, count=1, gib=59, settings=None):
    gpus = Imagined(count, "gpu", gib * GIB)
    return assemble(load_config(preset, settings), gpus, shape_only=True, layers=1)


@pytest.fixture(scope="module")
def one_gpu():
    return only_env(imagine("minesweeper_qwen3_4b_lora")).sizes


def with_memory(sizes, gib):
    device = sizes.job.device._replace(memory=gib * GIB)
    return dataclasses.replace(sizes, job=dataclasses.replace(sizes.job, device=device))


def with_train(sizes, **keys):
    return dataclasses.replace(sizes, train=sizes.train.model_copy(update=keys))


def one_minibatch(sizes, tokens, longest):
    """Its steps share nothing, and pack without a gap."""
    return BatchShape(longest, -(-tokens // np.array([sizes.microbatch_lengths])))


@pytest.mark.parametrize("key", KEYS)
def test_a_size_is_auto_by_default_and_a_bad_one_is_explained(key):
    section, name = key.split(".")
    assert getattr(getattr(load_config(None), section), name) == "auto"
    assert getattr(getattr(load_config(None, {key: "1"}), section), name) == 1
    with pytest.raises(
        LamerError, match=f"{key} is 'many' in the overrides, but it should be auto"
    ):
        load_config(None, {key: "many"})


def test_no_preset_sets_a_size():
    for name in presets():
        config = load_config(name)
        assert {*dict(config.rollout).values(), config.train.microbatch_tokens} == {"auto"}, name
        assert config.train.remat == "auto", name


def test_less_memory_gives_smaller_sizes_that_fit(one_gpu):
    options = [with_memory(one_gpu, gib) for gib in (140, 59, 30, 18)]
    lanes = [sizes.training.lanes for sizes in options]
    assert lanes[0] == 128 and lanes == sorted(set(lanes), reverse=True)
    assert not options[0].usual_microbatch.remat and options[-1].longest_microbatch.remat
    for sizes in options:
        assert not sizes.overflow()
        # A token of Qwen3-4B has 36 x 2 x 8 x 128 numbers of two bytes in the cache.
        assert sizes.training.lanes * 3072 * 147_456 + 8e9 < sizes.job.device.memory
    assert with_memory(one_gpu, 8).overflow()


def test_what_the_user_sets_is_obeyed_even_if_it_cannot_fit():
    settings = dict(zip(KEYS, [100, 3, 100, 4096, False], strict=True))
    sizes = only_env(imagine("minesweeper_qwen3_4b_lora", gib=16, settings=settings)).sizes
    assert sizes.training == sizes.evaluation == RolloutSizes(100, 3, 100)
    assert sizes.usual_microbatch == Microbatching(4096, False) and sizes.overflow()
    assert sizes.smaller_than(sizes.training).training == sizes.training


@pytest.mark.parametrize("given", ["auto", 8192])
def test_a_short_batch_gets_a_short_microbatch(one_gpu, given):
    sizes = with_train(one_gpu, microbatch_tokens=given)
    tokens = sizes.microbatch_for(one_minibatch(sizes, 1300, 300)).tokens
    assert -(-1300 // tokens) * tokens <= 2048
    assert sizes.microbatch_for(one_minibatch(sizes, 60_000, 900)) == sizes.usual_microbatch


def test_a_microbatch_always_holds_the_longest_step(one_gpu):
    rng = np.random.default_rng(0)
    for given, gib in [("auto", 59), ("auto", 9), (1, 59), (1000, 59), (5000, 9)]:
        sizes = with_memory(with_train(one_gpu, microbatch_tokens=given), gib)
        assert sizes.longest_microbatch.tokens >= 3071
        for longest in [1, 3071, *rng.integers(1, 3072, 30).tolist()]:
            lengths = one_minibatch(sizes, longest * int(rng.integers(1, 50)), longest)
            tokens = sizes.microbatch_for(lengths).tokens
            assert tokens >= longest
            assert given == "auto" or tokens <= max(1.5 * longest, given + 127, 64)


def test_a_high_reply_limit_costs_the_update_nothing(small_folder):
    settings = {"reply.max_tokens": 1024, "reply.reflection_tokens": 1024, "trial.attempts": 1}
    algorithm = assemble(
        english_config(small_folder, settings | {"train.microbatch_tokens": "auto"})
    )
    trials = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), only_env(algorithm).trial_shapes())
    trials.prompt_length[..., 0], trials.reply_length[..., 0] = 100, 20
    assert only_env(algorithm).sizes.longest_microbatch.tokens > 1024
    assert only_env(algorithm).microbatching_for(trials).tokens <= 256


@pytest.mark.parametrize("count", [4, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("game", ["sokoban", pytest.param("webshop", marks=pytest.mark.slow)])
def test_all_trials_of_the_papers_batches_decode_at_once(game, count):
    sizes = only_env(imagine(f"{game}_qwen3_4b", count)).sizes
    assert sizes.training.lanes * sizes.job.replicas == sizes.job.batches.trials
    assert sizes.job.replicas * sizes.job.tensor == count and not sizes.overflow()


@pytest.mark.slow
def test_the_tensor_size_follows_from_the_time_of_a_step():
    """Many short replies are arithmetic, and few long ones are the reading of weights."""
    short = {"reply.max_tokens": 8, "reply.reflection_tokens": 8, "train.minibatch_trials": 128}
    long = {"train.tasks": 1, "train.minibatch_trials": 1}
    tensors = [
        imagine("minesweeper_qwen3_4b_lora", 8, settings=each).model.hardware.mesh.shape["tensor"]
        for each in (short, long)
    ]
    assert tensors[0] == 1 and tensors[1] >= 4


def test_the_lower_bounds_worked_out_on_paper(one_gpu):
    lengths = one_gpu.job.lengths._replace(
        first_prompt=800, added=100, prompt=900, reply=200, steps=3
    )
    job = dataclasses.replace(one_gpu.job, lengths=lengths)
    layers, head = 36 * 2560 * (2 * 4096 + 2 * 1024 + 3 * 9728), 2560 * 151_936
    prompts, replies = 128 * (800 / 8 + 2 * 100), 128 * 3 * 200
    read = replies / 64 * 2 * (layers + head) + replies * 1000 * 147_456
    rollout = read / 3.35e12 + 2 * prompts * layers / 989e12
    assert timing.least_rollout(job, lanes=64, trials=128) == pytest.approx(rollout)
    update = 4 * ((prompts + replies) * layers + replies * head) / 989e12
    assert timing.least_update(job, remat=False) == pytest.approx(update)
    assert forecast.in_hours(3599) == "0.99 hours"


@pytest.mark.parametrize("replicas", [1, 2, 8])
def test_microbatches_are_spread_over_all_replicas_and_hold_each_reply_once(replicas):
    rng, length = np.random.default_rng(replicas), 256
    blank = jax.tree.map(lambda x: x[0, 0], batch([[[step()] * 40]], padding=0))

    @jax.jit
    def packed(steps):
        packing = pack(steps, length, replicas)
        read = jax.vmap(lambda n: read_microbatch(steps, packing, n, length))(jnp.arange(48))
        return packing.microbatches, read, count_microbatches(steps, jnp.array([length]))[0]

    for alive in (1, 3, 9, 17, 40):
        live = rng.permutation(40) < alive
        tokens = rng.integers(1, 3, (40, 12)).repeat(8, axis=1)
        prompts, replies = rng.integers(1, 60, 40) * live, rng.integers(1, 30, 40) * live
        steps = blank._replace(tokens=tokens, prompt_length=prompts, reply_length=replies)
        count, read, fewest = jax.device_get(packed(steps))
        assert count == min(-(-fewest // replicas) * replicas, alive)
        assert read.trained.any(-1).tolist() == [n < count for n in range(48)]
        found = sorted(zip(read.step[read.trained], read.reply_index[read.trained], strict=True))
        assert found == [(n, i) for n in range(40) for i in range(replies[n])]
        for ids, positions, owners, _, trained in zip(*read, strict=True):
            stack = []
            for token, position, owner, predicts in zip(
                ids, positions, owners, trained, strict=True
            ):
                stack[position:] = [token]
                assert not predicts or stack == tokens[owner, : position + 1].tolist()


def test_the_limits_of_control_groups_are_read(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/job/step\n3:cpuset:/other\n0::/pod/box\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "3000\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "2000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices._control_group_limits(tmp_path) == [3000, 2000]
