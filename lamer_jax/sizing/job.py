"""All that the estimates know of a run: its model, its batches, their lengths and its devices."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp

from lamer_jax.model import kinds
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels
from lamer_jax.model.mixer import Counts
from lamer_jax.model.recurrence import saving_interval
from lamer_jax.sizing.devices import Device

_SHORT_REPLY = 64  # A limit of up to this many tokens is taken to be what replies have.


class Weights(NamedTuple):
    """The sizes of the training state, over all devices."""

    total: int  # how many weights there are
    trained: int  # how many of them are trained; those are float32
    model_bytes: int
    optimizer_bytes: int  # with the KL term's copy of the trained weights


class Lengths(NamedTuple):
    """The tokens of a trial, as far as they are known before any has been played."""

    first_prompt: int
    added: int  # what a later prompt has that the lane's cache lacks
    prompt: int  # a typical one
    reply: float  # a typical one
    steps: float  # turns and reflections in a typical trial
    longest_prompt: int
    longest_context: int  # a prompt and its reply
    record_bytes: int  # of one trial in `Trials`
    calls_host: bool = False  # whether a text environment answers between the replies


class Batches(NamedTuple):
    """The trials of a step, over all devices."""

    trials: int
    trials_per_task: int
    minibatch_trials: int
    epochs: int
    evaluated: int  # in one batch of an evaluation


@dataclasses.dataclass(frozen=True)
class Job:
    """One environment's training, on a mesh of `data` x `fsdp` x `tensor` devices."""

    arch: Architecture
    dtype: str
    weights: Weights
    lengths: Lengths
    batches: Batches
    device: Device
    kernels: Kernels
    data: int = 1
    fsdp: int = 1
    tensor: int = 1

    @property
    def replicas(self) -> int:
        """How many copies of the model work side by side, each on `tensor` devices."""
        return self.data * self.fsdp

    @property
    def shards(self) -> int:
        """The number of parts into which the weights and the optimizer's state are cut."""
        return self.fsdp * self.tensor

    @property
    def itemsize(self) -> int:
        """The bytes of a number in the compute dtype."""
        return jnp.dtype(self.dtype).itemsize

    @functools.cached_property
    def counts(self) -> Counts:
        """The sizes of all layers together."""
        return kinds.layer_counts(self.arch)

    @functools.cached_property
    def alignment(self) -> int:
        """The number of tokens at whose multiples contexts can branch."""
        return kinds.alignment(self.arch)

    @property
    def layer_weights(self) -> int:
        """How many weights the matrices of all layers have."""
        return self.counts.weights

    @property
    def head_weights(self) -> int:
        """How many weights the matrix that computes the logits has."""
        return self.arch.vocab * self.arch.width

    @property
    def cache_bytes(self) -> int:
        """The bytes that one token adds to the KV cache on one device."""
        return self.counts.cached * self._cache_itemsize // self.tensor

    @property
    def layer_cache_bytes(self) -> int:
        """The part of `cache_bytes` that belongs to one layer of full attention."""
        return 2 * self.arch.kv_heads * self.arch.head_size * self._cache_itemsize // self.tensor

    @property
    def _cache_itemsize(self) -> int:
        return 4 if self.kernels.platform == "cpu" or self.kernels.float32 else self.itemsize

    @property
    def state_bytes(self) -> int:
        """The bytes of a recurrent state for all layers that have one, on one device."""
        return 4 * self.counts.state // self.tensor

    @property
    def interval(self) -> int:
        """A lane's context can be cut back only to a multiple of this many tokens."""
        if not self.counts.state:
            return 1
        return saving_interval(self.lengths.longest_prompt, self.alignment)

    @property
    def lane_bytes(self) -> int:
        """The bytes of one lane's KV cache, current state and saved states, on one device."""
        states = 1 + max(self.lengths.longest_prompt // self.interval, 1)
        return self.lengths.longest_context * self.cache_bytes + states * self.state_bytes

    @property
    def activation_bytes(self) -> int:
        """The bytes that a mean layer computes for a token on one device, without the scores."""
        sharded = self.counts.activations // self.arch.layers
        itemsize = 4 if self.kernels.platform == "cpu" else self.itemsize
        return (sharded // self.tensor + 4 * self.arch.width) * itemsize

    @property
    def projected_entries(self) -> int:
        """How many numbers a mean layer keeps of a token on one device, in a loop over layers."""
        return self.counts.projected // self.arch.layers // self.tensor + self.arch.width

    @property
    def prefilled_tokens(self) -> float:
        """The prompt tokens that one trial computes. A task's trials share their first prompt."""
        lengths = self.lengths
        first = lengths.first_prompt / self.batches.trials_per_task
        return first + (lengths.steps - 1) * lengths.added

    @property
    def minibatch_tokens(self) -> float:
        """The tokens of a minibatch, if each shared one counts once."""
        # On average a step repeats half a chunk, and leaves half of its last one empty.
        replies = self.lengths.steps * (self.lengths.reply + self.alignment - 1)
        return self.batches.minibatch_trials * (self.prefilled_tokens + replies)


def typical_reply(limit: int) -> float:
    """Returns the length that a reply is assumed to have. A long limit is seldom reached."""
    return min(limit, math.sqrt(_SHORT_REPLY * limit))
