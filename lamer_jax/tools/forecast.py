"""What `lamer plan` says about time: the choice of the mesh, and the least that a run can take."""

import collections
import dataclasses
from collections.abc import Iterator

from lamer_jax.distributed import mesh
from lamer_jax.experiment import jobs
from lamer_jax.experiment.mix import Mix
from lamer_jax.experiment.programs import Experiment
from lamer_jax.sizing import timing
from lamer_jax.sizing.choice import Sizes

_GIB = 2**30
_MESHES_SHOWN = 6
_HEADING = (
    f"{'data x fsdp x tensor':24}{'lanes':>7}{'microbatch':>12}{'remat':>7}{'GiB':>8}{'step':>10}"
)


def meshes(experiment: Experiment) -> Iterator[str]:
    """Yields the lines of a table with the quickest meshes, if there is more than one."""
    hardware, trials = experiment.hardware, experiment.training.train.trials
    shapes = mesh.working_shapes(hardware.mesh.size, trials, experiment.arch)
    if len(shapes) == 1:
        return
    used = mesh.Shape(**hardware.mesh.shape)
    options = {shape: experiment.sizes_on(shape) for shape in shapes}
    ranked = sorted(options, key=lambda shape: (shape != used, options[shape].cost()))
    yield _HEADING
    for shape in ranked[:_MESHES_SHOWN]:
        sizes = options[shape]
        name = " x ".join(map(str, shape)) + (" (used)" if shape == used else "")
        tokens, remat = sizes.usual_microbatch
        most = max(sum(parts.values()) for parts in sizes.memory().values())
        step = "no room" if sizes.overflow() else f"{sizes.step_seconds():.3g} s"
        yield (
            f"{name:24}{sizes.training.lanes:7}{tokens:12}{'yes' if remat else 'no':>7}"
            f"{most / _GIB:8.1f}{step:>10}"
        )
    yield "These are estimates, which serve only to rank the meshes."


def use_of_replicas(sizes: Sizes) -> str:
    """Says how much of a batch decodes at once, and how many replicas share a minibatch."""
    job = sizes.job
    at_once, trials = sizes.training.lanes * job.replicas, job.batches.trials
    decoding = f"All {trials}" if at_once >= trials else f"{at_once} of the {trials}"
    text = f"{decoding} trials of a batch decode at once."
    if job.replicas > 1:
        steps = round(job.batches.minibatch_trials * job.lengths.steps)
        sharing = f"{min(steps, job.replicas)} of the {job.replicas}"
        text += f" A minibatch of about {steps} steps is spread over {sharing} replicas."
    return text


def hours(mix: Mix) -> str:
    """Returns a paragraph with a lower bound on the time of the whole run, and its assumptions."""
    config, device = mix.config, mix.first.sizes.job.device
    steps = collections.Counter(mix.at(step).name for step in range(1, config.last_step + 1))
    every = config.eval.every
    evaluations = 1 + -(-config.last_step // every) if every else 0
    seconds = {False: 0.0, True: 0.0}
    assumptions = []
    for name, experiment in mix.experiments.items():
        for longest in seconds:
            step, evaluation = _least_seconds(experiment, longest)
            seconds[longest] += steps[name] * step + evaluations * evaluation
        lengths = experiment.sizes.job.lengths
        assumptions.append(
            f"a trial{f' of {name}' if name else ''} has {lengths.steps:g} turns and reflections, "
            f"each with about {lengths.prompt} tokens of prompt and {lengths.reply:.0f} of reply"
        )
    return (
        f"The run's {config.last_step} steps and {evaluations} evaluations take at least "
        f"{in_hours(seconds[False])}, if {'; and if '.join(assumptions)}. If every trial took "
        "all of its turns and every reply reached its limit, they would take at least "
        f"{in_hours(seconds[True])}. These bounds count only matrix products at "
        f"{device.flops / 1e12:.0f} TFLOP/s, and the reading of weights and caches at "
        f"{device.bandwidth / 1e12:.2f} TB/s, on each device. They leave out compiling, saving, "
        "the environment, padding, idle lanes, launches and communication, so a real run takes "
        "longer."
    )


def in_hours(seconds: float) -> str:
    """Writes a time in hours. It rounds down, so that a lower bound stays one."""
    if seconds >= 36_000:
        return f"{seconds // 3600:,.0f} hours"
    return f"{seconds // 36 / 100:.2f} hours"


def _least_seconds(experiment: Experiment, longest: bool) -> tuple[float, float]:
    """Returns lower bounds for a training step and for an evaluation."""
    sizes, config = experiment.sizes, experiment.config
    job = dataclasses.replace(
        sizes.job, lengths=jobs.lengths(experiment.training, experiment.dialogue, longest)
    )
    step = timing.least_rollout(job, sizes.training.lanes, job.batches.trials // job.replicas)
    step += timing.least_update(job, sizes.usual_microbatch.remat)
    # An evaluation has all attempts, even for a method that trains on single ones.
    job = dataclasses.replace(job, lengths=jobs.lengths(config, experiment.dialogue, longest))
    evaluated = -(-config.eval.trials // job.replicas)
    return step, timing.least_rollout(job, sizes.evaluation.lanes, evaluated)
