"""The weights of step 0, after any imitation of a scripted player's trials or of saved ones."""

import functools
from collections.abc import Callable

import jax

from lamer_jax import console
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.warm_start import demonstrations, imitate
from lamer_jax.distributed import hosts
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.scripted import Examples
from lamer_jax.runtime import out_of_memory
from lamer_jax.tasks import seeds
from lamer_jax.training import earlier_run, health
from lamer_jax.training.saved_trials import SavedTrials


def first_params(algorithm: Algorithm, progress: bool) -> tuple[Decoder, dict[str, float]]:
    """Returns the weights of step 0, and the metrics of how they came about."""
    config, clock = algorithm.config, algorithm.runner.clock
    if not config.warm_steps:
        return earlier_run.initial_params(algorithm)
    start = clock()
    schedule = [algorithm.environments.at(step) for step in range(1, config.warm_steps + 1)]
    # Make the batches first, so that a bad player fails before the slow loading of weights.
    batches = {env: batches_of(env) for env in dict.fromkeys(schedule)}
    params, origin = earlier_run.initial_params(algorithm)
    with (
        out_of_memory.explained(config, "update"),
        console.progress_bar(progress, total=len(schedule), desc="warm start", unit="step") as bar,
    ):
        state = algorithm.init(seeds.root(config.seed), params)._replace(reference=None)
        skipped = 0
        for step, env in enumerate(schedule, 1):
            examples = batches[env](step)
            for retry in out_of_memory.retries(env, examples, donated=state):
                with retry:
                    state, metrics = jax.block_until_ready(imitate(env, state, examples))
            metrics = hosts.fetch(metrics)
            skipped += int(metrics["skipped_updates"])
            bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
            bar.update()
            rate = "train.warm_start.learning_rate"
            health.check_weights(float(metrics["largest_weight"]), "in its warm start", rate)
    return state.params, origin | {
        "warm_start/loss": float(metrics["loss"]),
        "warm_start/skipped_updates": skipped,
        "time/warm_start": clock() - start,
    }


def batches_of(env: BoundEnvironment) -> Callable[[int], Examples]:
    """Returns a function from a step of the warm start to that environment's examples."""
    config = env.config.for_training()
    settings = config.train.warm_start
    if settings.trials is None:
        env.rollouts.script(str(settings.player))  # It checks the player.
        return functools.partial(demonstrations, env, seeds.root(config.seed))
    dialogue = env.dialogue.for_training(config.trial)
    with hosts.together():
        saved = SavedTrials(
            settings.trials, dialogue, config.env.name, config.train, config.seed, env.name
        )
    hosts.check_same({"The digest of the warm start's trials": saved.digest()})
    return saved.batch
