"""Supervised training before step 0, on a scripted player's trials or on saved ones."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp

from lamer_jax import console
from lamer_jax.config.scalars import with_scalars
from lamer_jax.distributed import hosts
from lamer_jax.experiment import out_of_memory
from lamer_jax.experiment.compiler import update_options
from lamer_jax.experiment.mix import Mix
from lamer_jax.experiment.programs import Experiment, shardings
from lamer_jax.learn.gradient import Batch
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.learn.objective import IMITATION
from lamer_jax.learn.update import TrainState, update
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.demonstration import Demonstrator, Examples
from lamer_jax.tasks import seeds
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.training import earlier_run, health
from lamer_jax.training.saved_trials import SavedTrials


def first_model(mix: Mix, progress: bool) -> tuple[Decoder, dict[str, float]]:
    """The model of step 0, and the metrics of how it came about."""
    config, experiment = mix.config, mix.first
    if not (steps := config.warm_steps):
        return earlier_run.initial_model(experiment)
    start, parts = experiment.compiler.clock(), dict.fromkeys(map(mix.at, range(1, steps + 1)))
    batches = {each: _batches(each) for each in parts}  # Their faults come before weights.
    model, origin = earlier_run.initial_model(experiment)
    with (
        out_of_memory.explained(config, "update"),
        console.progress_bar(progress, total=steps, desc="warm start", unit="step") as bar,
    ):
        imitate, skipped = {each: _imitation(each) for each in parts}, 0
        state = experiment.start_state(model)._replace(reference=None)
        for step in range(1, steps + 1):
            state, learned = imitate[mix.at(step)](state, batches[mix.at(step)](step), step)
            learned = hosts.fetch(learned)
            skipped += int(learned["skipped_updates"])
            bar.set_postfix(loss=f"{learned['loss']:.3f}", refresh=False)
            bar.update()
            rate = "train.warm_start.learning_rate"
            health.check_weights(learned["largest_weight"], "in its warm start", rate)
    return state.model, origin | {
        "warm_start/loss": float(learned["loss"]),
        "warm_start/skipped_updates": skipped,
        "time/warm_start": experiment.compiler.clock() - start,
    }


def _batches(experiment: Experiment) -> Callable[[int], Examples]:
    config, environment = experiment.training, experiment.environment
    dialogue = experiment.dialogue.shortened(config.trial)
    settings = config.train.warm_start
    if settings.trials is not None:
        with hosts.together():
            saved = SavedTrials(
                settings.trials,
                dialogue,
                config.env.name,
                config.train,
                config.seed,
                experiment.name,
            )
        hosts.check_same({"The digest of the warm start's trials": saved.digest()})
        return saved.batch
    player = environment.player(str(settings.player))
    play = Demonstrator(cast(GameDialogue, dialogue), player, environment.moves_per_turn)
    shape = config.train.tasks, config.train.trials_per_task

    def batch(keys: jax.Array) -> Examples:
        """Every trial has a task of its own, as no group is compared."""
        tasks, trials = keys
        examples = jax.vmap(play)(dialogue.prepare(tasks, "train"), trials)
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), examples)

    compiled = jax.jit(batch, out_shardings=experiment.hardware.everywhere)
    compiled = experiment.jitted.setdefault("demonstrate", compiled)
    return lambda step: compiled(seeds.warm_start_keys(config.seed, step, config.train.trials))


def _imitation(experiment: Experiment) -> Callable:
    """The update of training, with the cross-entropy for its loss and a decay of its own."""
    config, hardware = experiment.training, experiment.hardware
    settings, like = config.train.warm_start, experiment.abstract_trials()

    def imitate(
        given: dict,
        state: TrainState,
        examples: Examples,
        step: jax.Array,
        microbatching: Microbatching,
    ) -> tuple:
        setup = experiment.setup(IMITATION, microbatching)
        setup = setup._replace(train=setup.train.model_copy(update={"epochs": 1}))
        optim = with_scalars(config, given).optim
        rate = settings.learning_rate or optim.learning_rate
        own = {"learning_rate": rate, "warmup_steps": 0, "decay_steps": settings.steps}
        optimizer = experiment.optimizer._replace(config=optim.model_copy(update=own))
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        trials = blank._replace(**examples._asdict())
        trials = jax.lax.with_sharding_constraint(trials, hardware.everywhere)
        batch = Batch(trials, advantage=blank.reward)
        return update(state, batch, step, optimizer, setup)

    placed = shardings(experiment.abstract_state()._replace(reference=None))
    jitted = jax.jit(
        imitate,
        static_argnames="microbatching",
        out_shardings=(placed, hardware.everywhere),
        donate_argnums=1,
        compiler_options=update_options(hardware.platform),
    )
    experiment.jitted.setdefault("imitate", jitted)
    program = experiment.program(
        "the warm start, for {microbatching}", "imitate", experiment.scalars
    )

    def one_step(state: TrainState, examples: Examples, step: int) -> tuple:
        return out_of_memory.retried(
            experiment,
            lambda: experiment.microbatch_for(examples),
            lambda sizes: jax.block_until_ready(
                program(state, examples, step, microbatching=sizes)
            ),
            donated=state,
        )

    return one_step
