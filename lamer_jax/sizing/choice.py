"""Chooses the sizes that a config leaves `auto`: the fastest of those that fit."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np

from lamer_jax.config import RolloutConfig, TrainConfig
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.model.blockwise_attention import block_size
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.sizing import device_memory, timing
from lamer_jax.sizing.job import Job

T = TypeVar("T")
Stage = Literal["rollout", "update"]

_FULLEST = 0.85  # of an accelerator's memory, as the estimates leave out the compiler's own needs
# A CPU's memory is shared with all else on the machine. So the sizes take no more than a multiple
# of what the weights and the optimizer do, or a fixed amount for a small model.
_FULLEST_CPU = 0.6
_TIMES_THE_STATE = 2.0
_ALWAYS_ALLOWED = 2 * 2**30  # bytes
_LESS_ROOM = 0.6  # the share of a failed program's bytes that the next sizes may take
_SHORTEST_MICROBATCH = 64
_NEARLY_AS_FAST = 1.03  # A smaller size is preferred if it is estimated at most this much slower.
_WORTH_COMPILING = 1.2  # The usual microbatch is kept unless it is this much slower for a batch.
_NEGLIGIBLE_SECONDS = 0.002  # A shorter microbatch than this would not pay for its compilation.


class BatchShape(NamedTuple):
    """What the choice of a microbatch has to know of a batch that has been played."""

    longest: int  # the most tokens that one step passes through the model
    microbatches: np.ndarray  # int[minibatches, lengths]: for each of `Sizes.microbatch_lengths`


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The sizes of one environment's programs. They depend on nothing but these fields."""

    job: Job
    rollout: RolloutConfig
    train: TrainConfig
    # The most bytes that the sizes may take, after a program has run out of memory.
    rollout_room: float = math.inf
    update_room: float = math.inf

    @functools.cached_property
    def training(self) -> RolloutSizes:
        """The sizes of the rollout for training."""
        return self.rollout_of(self.job.batches.trials)

    @functools.cached_property
    def evaluation(self) -> RolloutSizes:
        """The sizes of the rollout for one batch of an evaluation."""
        return self.rollout_of(self.job.batches.evaluated)

    @functools.cached_property
    def usual_microbatch(self) -> Microbatching:
        """The microbatch for a batch with the lengths that are assumed at start-up."""
        job = self.job
        if self.train.microbatch_tokens != "auto":
            return self._microbatching(self.padded(self.train.microbatch_tokens))
        options = self._holding(job.lengths.prompt + job.lengths.reply)
        seconds = [timing.update(job, option) for option in options]
        return _first_fast_enough(options, seconds, _NEARLY_AS_FAST)

    @functools.cached_property
    def longest_microbatch(self) -> Microbatching:
        """The usual microbatch, or a longer one if that is needed to hold every possible step."""
        longest = self.job.lengths.longest_context - 1
        if self.usual_microbatch.tokens >= longest:
            return self.usual_microbatch
        return self._microbatching(min(n for n in self.microbatch_lengths if n >= longest))

    @functools.cached_property
    def microbatch_lengths(self) -> tuple[int, ...]:
        """All lengths of microbatch that a batch can be given, in rising order."""
        job = self.job
        given = self.train.microbatch_tokens
        lengths = {self.padded(job.lengths.longest_context)}
        if given == "auto":
            most = max(2 * job.minibatch_tokens / job.replicas, 4 * job.lengths.longest_context)
        else:
            lengths.add(self.padded(given))
            most = max(lengths)
        return tuple(sorted(lengths | {self.padded(n) for n in _ladder(most)}))

    @functools.cached_property
    def follows_each_batch(self) -> bool:
        """Whether a batch's real lengths can call for another microbatch than the usual one.

        They cannot if that holds any step, and is so fast that its padding costs next to nothing.
        """
        usual = self.usual_microbatch
        if usual != self.longest_microbatch:
            return True
        return timing.microbatch(self.job, usual) > _NEGLIGIBLE_SECONDS

    def rollout_of(self, batch: int) -> RolloutSizes:
        """Returns the sizes for a rollout of `batch` trials, over all replicas."""
        job = self.job
        trials = batch // job.replicas

        def fits(sizes: RolloutSizes) -> bool:
            return self._fits(device_memory.rollout(job, sizes, batch), self.rollout_room)

        for lanes in self._lanes(trials):
            options = self._prefills(lanes)
            fitting = [sizes for sizes in options if fits(sizes)]
            if fitting:
                return min(fitting, key=lambda sizes: timing.prefill(job, sizes, trials))
        return options[0]  # Nothing fits, so take the smallest sizes.

    def microbatch_for(self, batch: BatchShape) -> Microbatching:
        """Returns the microbatch for a batch of these real lengths.

        Each one has to be compiled, so it is the usual one unless that is too short or clearly
        slower. A length that the user has set gives way only to one that is needed to hold a step,
        or to a shorter one that holds the whole minibatch.
        """
        usual = self.usual_microbatch
        options = self._holding(batch.longest)
        # The replicas take a minibatch's microbatches in turns, one each.
        turns = -(-batch.microbatches // self.job.replicas)
        turns_of = dict(zip(self.microbatch_lengths, turns.T, strict=True))
        if self.train.microbatch_tokens != "auto":
            if usual.tokens < batch.longest:
                return options[0]
            shorter = [option for option in options if option.tokens < usual.tokens]
            options = [option for option in shorter if turns_of[option.tokens].max() <= 1]
            options.append(usual)
        # Powers of two go before the lengths between them, so that few lengths ever get chosen.
        options.sort(key=lambda option: (option != usual, option.tokens.bit_count() > 1))
        seconds = [
            turns_of[option.tokens].sum() * timing.microbatch(self.job, option)
            for option in options
        ]
        return _first_fast_enough(options, seconds, _WORTH_COMPILING)

    def holding(self, tokens: int) -> Microbatching:
        """Returns a microbatch for steps of up to `tokens`, which is more than a rollout gives."""
        return self._microbatching(self.padded(max(tokens, self.usual_microbatch.tokens)))

    def smaller_than(self, failed: RolloutSizes | Microbatching) -> Self:
        """Returns the sizes to try after a program with the `failed` ones has run out of memory."""
        if isinstance(failed, Microbatching):
            taken = device_memory.sized_bytes(device_memory.update(self.job, failed))
            return dataclasses.replace(self, update_room=min(self.update_room, _LESS_ROOM * taken))
        taken = device_memory.sized_bytes(device_memory.rollout(self.job, failed, 0))
        return dataclasses.replace(self, rollout_room=min(self.rollout_room, _LESS_ROOM * taken))

    def memory(self) -> dict[Stage, device_memory.Parts]:
        """Estimates what a device holds in each stage, with every context at its longest."""
        job = self.job
        batches = job.batches
        rollouts = (
            device_memory.rollout(job, self.training, batches.trials),
            device_memory.rollout(job, self.evaluation, batches.evaluated),
        )
        return {
            "rollout": max(rollouts, key=lambda parts: sum(parts.values())),
            "update": device_memory.update(job, self.longest_microbatch),
        }

    def overflow(self) -> float:
        """Returns by how many bytes the estimate exceeds what is safe to use; 0 if the run fits."""
        most = max(sum(parts.values()) for parts in self.memory().values())
        return max(most - self._usable_bytes, 0)

    def step_seconds(self) -> float:
        """Estimates the time of a training step."""
        job = self.job
        trials = job.batches.trials // job.replicas
        rollout = timing.decoding(job, self.training.lanes, trials)
        rollout += timing.prefill(job, self.training, trials)
        return rollout + timing.update(job, self.usual_microbatch)

    def cost(self) -> tuple[float, float]:
        """Returns a key that ranks meshes: first by their overflow, and then by a step's time."""
        return self.overflow(), self.step_seconds()

    def __str__(self) -> str:
        return f"{self.training}, and {self.usual_microbatch}"

    @property
    def _usable_bytes(self) -> float:
        device = self.job.device
        return device.memory * (_FULLEST_CPU if device.platform == "cpu" else _FULLEST)

    def _fits(self, parts: device_memory.Parts, room: float) -> bool:
        """Returns whether `parts` fit the device, with at most `room` bytes for the sized ones."""
        room = min(room, self._usable_bytes - device_memory.fixed_bytes(parts))
        if self.job.device.platform == "cpu":
            state = sum(device_memory.state(self.job).values())
            room = min(room, max(_TIMES_THE_STATE * state, _ALWAYS_ALLOWED))
        return device_memory.sized_bytes(parts) <= room

    def _lanes(self, trials: int) -> list[int]:
        """Returns the best number of lanes, and then the smaller ones to fall back on."""
        if self.rollout.lanes != "auto":
            return [min(self.rollout.lanes, trials)]
        # An even share of the trials for each round leaves the fewest lanes idle in the last one.
        few = range(1, math.isqrt(trials) + 1)
        even_shares = [-(-trials // rounds) for rounds in few]
        options = sorted({*few, *even_shares})
        best = trials  # An accelerator decodes many lanes in the time of one.
        if self.job.device.platform == "cpu":
            seconds = [timing.decoding(self.job, lanes, trials) for lanes in options]
            best = _first_fast_enough(options, seconds, _NEARLY_AS_FAST)
        candidates = {*options, *range(8, min(trials, 1024), 8)}
        return sorted((lanes for lanes in candidates if lanes <= best), reverse=True)

    def _prefills(self, lanes: int) -> list[RolloutSizes]:
        """Returns the shapes that a pass of prefill may have, the smallest first."""
        config = self.rollout
        context = self.job.lengths.longest_context
        if config.prefill_lanes == "auto":
            rows = list(_ladder(4 * lanes))
        else:
            rows = [config.prefill_lanes]
        if config.prefill_tokens != "auto":
            tokens = [config.prefill_tokens]
        elif self.job.device.platform == "cpu":
            tokens = [n for n in _ladder(512) if n >= 4]
        else:  # Accelerators compute in tiles.
            tokens = [64, 128, 256, 512]
        options = set()
        for count, length in itertools.product(rows, tokens):
            length = min(length, context)
            length += -length % self.job.alignment
            rows_per_lane = -(-context // length)
            options.add(RolloutSizes(lanes, min(count, lanes * rows_per_lane), length))
        return sorted(options, key=lambda x: (x.prefill_lanes * x.prefill_tokens, x.prefill_lanes))

    def _holding(self, tokens: float) -> list[Microbatching]:
        """Returns the microbatches that hold a step of `tokens` and fit in memory.

        If none fits, it returns the shortest that holds the step. If none holds the step, it
        returns the longest.
        """
        long_enough = [option for option in self._microbatchings if option.tokens >= tokens]
        if not long_enough:
            long_enough = [self._microbatchings[-1]]
        fitting = [option for option in long_enough if self._update_fits(option)]
        return fitting or [long_enough[0]]

    @functools.cached_property
    def _microbatchings(self) -> list[Microbatching]:
        return [self._microbatching(tokens) for tokens in self.microbatch_lengths]

    def _microbatching(self, tokens: int) -> Microbatching:
        """Returns a microbatch of `tokens`. With `auto`, it uses remat only if it must to fit."""
        if self.train.remat != "auto":
            return Microbatching(tokens, self.train.remat)
        return Microbatching(tokens, remat=not self._update_fits(Microbatching(tokens, False)))

    def _update_fits(self, microbatching: Microbatching) -> bool:
        return self._fits(device_memory.update(self.job, microbatching), self.update_room)

    def padded(self, tokens: int) -> int:
        """Rounds a microbatch's length up to whole blocks of attention, and whole chunks."""
        tokens = max(tokens, _SHORTEST_MICROBATCH)
        return tokens + -tokens % math.lcm(block_size(tokens), self.job.alignment)


def _ladder(most: float) -> Iterator[int]:
    """Yields 1, 2, 3, 4, 6, 8, 12, 16 and so on, up to `most`."""
    size = 1
    while size <= most:
        yield size
        size += max(2 ** (size.bit_length() - 2), 1)


def _first_fast_enough(options: list[T], seconds: list[float], tolerance: float) -> T:
    """Returns the first option whose time is within a factor of `tolerance` of the least."""
    limit = tolerance * min(seconds)
    return next(option for option, time in zip(options, seconds, strict=True) if time <= limit)
