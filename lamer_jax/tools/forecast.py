"""What `lamer plan` says about time: the choice of the mesh, and the least that a run can take."""

import collections
import dataclasses
import math
from collections.abc import Iterator

from lamer_jax.algorithm import jobs
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.config import mix
from lamer_jax.distributed import mesh
from lamer_jax.sizing import timing
from lamer_jax.sizing.choice import Sizes

_GIB = 2**30
_MESHES_SHOWN = 6
_HEADING = (
    f"{'data x fsdp x tensor':24}{'lanes':>7}{'microbatch':>12}{'remat':>7}{'GiB':>8}{'step':>10}"
)


def meshes(env: BoundEnvironment) -> Iterator[str]:
    """Yields the lines of a table with the fastest meshes, if there is more than one."""
    hardware = env.model.hardware
    trials = env.config.for_training().train.trials
    shapes = mesh.working_shapes(hardware.mesh.size, trials, env.model.arch)
    if len(shapes) == 1:
        return
    used = mesh.Shape(**hardware.mesh.shape)
    options = {shape: env.model.sizes(env.config, env.dialogue, shape) for shape in shapes}
    ranked = sorted(options, key=lambda shape: (shape != used, options[shape].cost()))
    yield _HEADING
    for shape in ranked[:_MESHES_SHOWN]:
        sizes = options[shape]
        name = " x ".join(map(str, shape)) + (" (used)" if shape == used else "")
        tokens, remat = sizes.usual_microbatch
        peak_bytes = max(sum(parts.values()) for parts in sizes.memory().values())
        step = "no room" if sizes.overflow() else f"{sizes.step_seconds():.3g} s"
        yield (
            f"{name:24}{sizes.training.lanes:7}{tokens:12}{'yes' if remat else 'no':>7}"
            f"{peak_bytes / _GIB:8.1f}{step:>10}"
        )
    yield ("These are estimates, and are meant only for ranking the meshes.")


def use_of_replicas(sizes: Sizes) -> str:
    """Returns a text on how many trials decode at once, and how many replicas share a minibatch."""
    job = sizes.job
    at_once = sizes.training.lanes * job.replicas
    trials = job.batches.trials
    decoding = f"All {trials}" if at_once >= trials else f"{at_once} of the {trials}"
    text = f"{decoding} trials of a batch decode at once."
    if job.replicas > 1:
        steps = round(job.batches.minibatch_trials * job.lengths.steps)
        sharing = f"{min(steps, job.replicas)} of the {job.replicas}"
        text += f" A minibatch of about {steps} steps is spread over {sharing} replicas."
    return text


def hours(algorithm: Algorithm) -> str:
    """Returns a paragraph with a lower bound on the time of the whole run, and its assumptions."""
    config, environments = algorithm.config, algorithm.environments
    device = environments[0].sizes.job.device
    steps = collections.Counter(environments.at(step) for step in range(1, config.last_step + 1))
    every = config.eval.every
    evaluations = 1 + math.ceil(config.last_step / every) if every else 0  # The first is at step 0.
    typical_seconds = longest_seconds = 0.0
    assumptions = []
    for env in environments:
        step, evaluation = _least_seconds(env, longest=False)
        typical_seconds += steps[env] * step + evaluations * evaluation
        step, evaluation = _least_seconds(env, longest=True)
        longest_seconds += steps[env] * step + evaluations * evaluation
        lengths = env.sizes.job.lengths
        assumptions.append(
            f"{mix.named('a trial', env.name)} has {lengths.steps:g} turns and reflections, "
            f"each with about {lengths.prompt} tokens of prompt and {lengths.reply:.0f} of reply"
        )
    return (
        f"The run's {config.last_step} steps and {evaluations} evaluations take at least "
        f"{in_hours(typical_seconds)}, if {'; and if '.join(assumptions)}. If every trial took "
        "all of its turns and every reply reached its limit, they would take at least "
        f"{in_hours(longest_seconds)}. These bounds count only matrix products at "
        f"{device.flops / 1e12:.0f} TFLOP/s, and the reading of weights and caches at "
        f"{device.bandwidth / 1e12:.2f} TB/s, on each device. They leave out compiling, saving, "
        "the environment, padding, idle lanes, launches and communication, so a real run takes "
        "longer."
    )


def in_hours(seconds: float) -> str:
    """Returns a time in hours, as text. It rounds down, so that a lower bound stays one."""
    if seconds >= 36_000:
        return f"{seconds // 3600:,.0f} hours"
    return f"{seconds // 36 / 100:.2f} hours"


def _least_seconds(env: BoundEnvironment, longest: bool) -> tuple[float, float]:
    """Returns lower bounds on the seconds of a training step and of an evaluation."""
    sizes, config = env.sizes, env.config
    job = dataclasses.replace(
        sizes.job, lengths=jobs.lengths(env.config.for_training(), env.dialogue, longest)
    )
    step = timing.least_rollout(job, sizes.training.lanes, job.batches.trials // job.replicas)
    step += timing.least_update(job, sizes.usual_microbatch.remat)
    # An evaluation has all attempts, even for a method that trains on single ones.
    job = dataclasses.replace(job, lengths=jobs.lengths(config, env.dialogue, longest))
    evaluated = math.ceil(config.eval.trials / job.replicas)
    return step, timing.least_rollout(job, sizes.evaluation.lanes, evaluated)
