"""The benchmarks' baseline: a training step as a host loop, in PyTorch and `transformers`.

It plays the steps that our side has recorded. It samples each token, and then goes on with the
recorded one, so both sides meet the same prompts and replies. Games, tokenizing, masks and
advantages cost it nothing.
"""

import collections
import contextlib
import json
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from lamer_jax.bench.step_report import quickest
from lamer_jax.bench.torch_matmul import use_fastest
from lamer_jax.bench.torch_model import load_model
from lamer_jax.config import Config
from lamer_jax.config.loading import load_config
from lamer_jax.model.architecture import Architecture

_MAX_PADDING = 0.1  # as a share of a batch's width, for each of its sequences


class Step(NamedTuple):
    """One recorded turn or reflection. Each tensor has one dimension, along its tokens."""

    tokens: torch.Tensor  # the prompt and the reply, less its last token
    reply: torch.Tensor
    mask: torch.Tensor  # for each token of the reply, its row of the masks
    recorded: torch.Tensor  # the log-probabilities that our sampler had
    advantage: float

    @property
    def prompt_length(self) -> int:
        """The number of tokens in the prompt."""
        return len(self.tokens) - len(self.reply) + 1


class RowCache:
    """A KV cache with a row for each trial, written in place. `transformers` calls `update`."""

    def __init__(self, model: Any, rows: int, length: int, dtype: torch.dtype) -> None:
        size = model.model.layers[0].self_attn.head_dim
        shape = (model.config.num_hidden_layers, 2, rows, model.config.num_key_value_heads)
        self.data = torch.zeros((*shape, length, size), dtype=dtype, device=model.device)

    def aim(self, rows: slice | list[int], positions: torch.Tensor) -> torch.Tensor:
        """Sets where the next pass's tokens go: into `rows`, at int[rows, tokens] `positions`.

        Returns their attention mask, bool[rows, 1, tokens, filled].
        """
        self.rows = rows
        self.positions = positions
        self.filled = int(positions.max()) + 1
        return torch.arange(self.filled, device=positions.device) <= positions[:, None, :, None]

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple:
        """Stores a layer's keys and values, [rows, kv_heads, tokens, head_size], as `aim` has set.

        Returns all keys and values of those rows, each [rows, kv_heads, filled, head_size].
        """
        rows = torch.arange(self.data.shape[2], device=keys.device)[self.rows, None]
        for part, new in zip(self.data[layer], (keys, values), strict=True):
            part[rows, :, self.positions] = new.transpose(1, 2).to(part.dtype)
        return tuple(part[:, :, : self.filled][self.rows] for part in self.data[layer])


def _grouped_attention(
    _: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, **__: Any
) -> tuple[torch.Tensor, None]:
    """Computes attention with the query heads of each group folded into the token axis.

    Given a mask, the stock attention would copy the cache for each head of a group.
    """
    mask = mask.repeat(1, 1, q.shape[1] // k.shape[1], 1)
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    out = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask)
    return out.reshape(q.shape).transpose(1, 2), None


def batches(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Yields batches of indices into `lengths`, longest first, that need little padding.

    A padded batch holds at most `most_tokens`, unless one sequence alone is longer. Sequences of
    length zero are left out.
    """
    batch: list[int] = []
    for i in sorted(np.flatnonzero(lengths).tolist(), key=lambda i: -lengths[i]):
        width = lengths[batch[0]] if batch else 0
        if lengths[i] < width * (1 - _MAX_PADDING) or (len(batch) + 1) * width > most_tokens:
            yield batch
            batch = []
        batch.append(i)
    if batch:
        yield batch


class Baseline:
    """A PyTorch model that replays and learns from recorded trials, and counts in `figures`."""

    def __init__(
        self, config: Config, shape: Architecture | None, masks: np.ndarray, device: str, ours: dict
    ) -> None:
        """Loads the model, with random weights if there is a `shape`, or else from `model.name`.

        `masks` has a row of packed bits for each set of allowed tokens. The dtype and the sizes of
        the update come from the figures of our side, `ours`.
        """
        self.config = config
        self.device = device
        self.dtype = getattr(torch, ours["dtype"])
        self.microbatch_tokens = ours["microbatch_tokens"]
        self.remat = ours["remat"]
        transformers.AttentionInterface.register("grouped", _grouped_attention)
        self.model = load_model(config.model, shape, device, self.dtype)
        self.matmul_rate = use_fastest(self.model, self.dtype)
        allowed = np.unpackbits(masks, axis=-1, count=self.model.config.vocab_size)
        self.banned = torch.tensor(allowed == 0, device=device)
        self.figures: dict[str, float] = collections.defaultdict(int)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds the block's time, until the device has finished, to the figure for `phase`."""
        start = time.perf_counter()
        yield
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.figures[f"{phase}_seconds"] += time.perf_counter() - start

    def precision(self) -> contextlib.AbstractContextManager:
        """Returns a context that autocasts to the compute dtype, unless that is float32."""
        return torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32)

    def policy(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Returns the masked log-probabilities, [tokens, vocab], for `hidden`, [tokens, width].

        `mask` is int[tokens], and names each token's row of the masks.
        """
        logits = self.model.lm_head(hidden).float() / self.config.sampling.temperature
        return logits.masked_fill_(self.banned[mask], -1e30).log_softmax(-1)

    @torch.no_grad()
    def roll_out(self, trials: list[list[Step]]) -> None:
        """Replays the trials.

        All trials take their next step together, and each turn waits for its longest reply.
        """
        self.model.eval().set_attn_implementation("grouped")
        longest = max(len(step.tokens) for trial in trials for step in trial)
        cache = RowCache(self.model, len(trials), 2 * longest, self.dtype)
        playing = list(range(len(trials)))
        for turn in range(max(map(len, trials))):
            with self.timed("prefill"), self.precision():
                # Replies that end first come last, so those that go on are always the first rows.
                rows = [row for row, i in enumerate(playing) if turn < len(trials[i])]
                rows.sort(key=lambda row: -len(trials[playing[row]][turn].reply))
                playing = [playing[row] for row in rows]
                cache.data[:, :, : len(rows), :, :longest] = cache.data[:, :, rows, :, :longest]
                steps = [trials[i][turn] for i in playing]
                before = [trials[i][turn - 1].tokens if turn else None for i in playing]
                self.prefill(cache, steps, before)
            with self.timed("decode"), self.precision():
                self.decode(cache, steps)

    def prefill(self, cache: RowCache, steps: list[Step], before: list) -> None:
        """Fills each row of the cache with its step's prompt, less the last token.

        `before` has the tokens of each row's previous step, or None. A row keeps the prefix that it
        has cached, and equal prompts are computed once.
        """
        first_rows: dict[tuple, int] = {}  # the first row that has each prompt
        starts = []  # how many of its prompt's tokens each row has cached
        lacking = []  # how many tokens each row has to compute
        sources = []  # the row that computes each row's prompt
        for row, (step, previous) in enumerate(zip(steps, before, strict=True)):
            prompt = step.tokens[: step.prompt_length - 1].tolist()
            cached = [] if previous is None else previous.tolist()
            starts.append(_common_prefix_length(prompt, cached))
            sources.append(first_rows.setdefault(tuple(prompt), row))
            lacking.append(len(prompt) - starts[row] if sources[row] == row else 0)
        for rows in batches(lacking, self.microbatch_tokens):
            tokens = _padded([steps[r].tokens[starts[r] : starts[r] + lacking[r]] for r in rows])
            self.extend(cache, rows, tokens, [starts[row] for row in rows])
        for row, source in enumerate(sources):
            if source != row:
                cache.data[:, :, row] = cache.data[:, :, source]
        self.figures["rollout_tokens"] += sum(lacking)

    def decode(self, cache: RowCache, steps: list[Step]) -> None:
        """Decodes the replies of `steps`, which must be sorted with the longest reply first.

        Each pass samples a token, for its cost, and then goes on with the recorded one.
        """
        inputs = _padded([step.tokens[step.prompt_length - 1 :] for step in steps])
        reply = _padded([step.reply for step in steps])
        mask = _padded([step.mask for step in steps])
        recorded = _padded([step.recorded for step in steps])
        for index in range(reply.shape[1]):
            starts = [s.prompt_length - 1 + index for s in steps if index < len(s.reply)]
            rows = slice(len(starts))
            hidden = self.extend(cache, rows, inputs[rows, index, None], starts)
            log_probs = self.policy(hidden[:, 0], mask[rows, index])
            shares = log_probs.exp().cumsum(-1)  # Several times faster than torch.multinomial.
            torch.searchsorted(shares, torch.rand_like(shares[:, :1])).cpu()
            gap = log_probs.gather(1, reply[rows, index, None])[:, 0] - recorded[rows, index]
            self.figures["summed_gap"] += gap.abs().sum().item()
            self.figures["rollout_tokens"] += len(starts)
            self.figures["reply_tokens"] += len(starts)
        self.figures["lane_passes"] += reply.numel()

    def extend(
        self, cache: RowCache, rows: slice | list[int], tokens: torch.Tensor, starts: list[int]
    ) -> torch.Tensor:
        """Runs int[rows, tokens] `tokens` through the model, and caches them from `starts` on.

        Returns the last hidden states, [rows, tokens, width].
        """
        positions = (torch.tensor(starts)[:, None] + torch.arange(tokens.shape[1])).to(self.device)
        mask = cache.aim(rows, positions)
        return self.model.model(tokens, mask, positions, cache).last_hidden_state

    def reply_policy(self, steps: list[Step]) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs each step as a sequence of its own, and returns the policy at all reply tokens.

        The results are the log-probabilities of the whole vocabulary, [reply tokens, vocab], and
        those of the recorded tokens, [reply tokens].
        """
        with self.precision():
            tokens = _padded([step.tokens for step in steps])
            hidden = self.model.model(tokens, use_cache=False).last_hidden_state
            at_replies = [
                h[s.prompt_length - 1 : len(s.tokens)] for h, s in zip(hidden, steps, strict=True)
            ]
            log_probs = self.policy(torch.cat(at_replies), torch.cat([s.mask for s in steps]))
        self.figures["update_tokens"] += sum(len(step.tokens) for step in steps)
        return log_probs, log_probs.gather(1, torch.cat([s.reply for s in steps])[:, None])[:, 0]

    def warm_up(self, step: Step) -> None:
        """Reads the weights from the disk and loads the kernels. No weight changes."""
        self.roll_out([[step]])
        self.model.set_attn_implementation("sdpa")
        self.summed_loss([step], step.recorded).backward()
        self.model.zero_grad()
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.figures.clear()

    def update(self, trials: list[list[Step]]) -> None:
        """Computes the old log-probabilities, and then takes an AdamW step for each minibatch."""
        train, optim = self.config.train, self.config.optim
        self.model.train().set_attn_implementation("sdpa")
        if self.remat:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        adamw = torch.optim.AdamW(
            weights, optim.learning_rate, weight_decay=optim.weight_decay, fused=True
        )
        minibatches = []
        for first in range(0, len(trials), train.minibatch_trials):
            steps = [s for trial in trials[first : first + train.minibatch_trials] for s in trial]
            cuts = batches([len(step.tokens) for step in steps], self.microbatch_tokens)
            minibatches.append([[steps[i] for i in cut] for cut in cuts])
        with torch.no_grad(), self.timed("old_log_probs"):
            olds = []
            for minibatch in minibatches:
                olds.append([self.reply_policy(steps)[1] for steps in minibatch])
        for minibatch, old in zip(minibatches, olds, strict=True):
            for steps, old_log_probs in zip(minibatch, old, strict=True):
                loss = self.summed_loss(steps, old_log_probs) / sum(map(len, old))
                loss.backward()
                self.figures["loss"] += loss.item() / len(minibatches)
            norm = torch.nn.utils.clip_grad_norm_(weights, optim.max_grad_norm)
            self.figures["grad_norm"] += norm.item() / len(minibatches)
            adamw.step()
            adamw.zero_grad()

    def summed_loss(self, steps: list[Step], old: torch.Tensor) -> torch.Tensor:
        """Returns the dual-clip PPO loss less the entropy bonus, summed over the reply tokens.

        `old` has the old log-probabilities, [reply tokens].
        """
        config = self.config.loss
        log_probs, new = self.reply_policy(steps)
        advantage = torch.cat([torch.full_like(step.recorded, step.advantage) for step in steps])
        ratio = (new - old).exp()
        clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        gain = torch.where(advantage < 0, torch.maximum(gain, config.dual_clip * advantage), gain)
        return config.entropy_bonus * (log_probs.exp() * log_probs).sum() - gain.sum()


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))


def _padded(rows: list) -> torch.Tensor:
    """Stacks tensors of different lengths into [rows, longest], padded with zeros."""
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def read_trials(arrays: dict[str, np.ndarray], device: str) -> list[list[Step]]:
    """Returns the steps of each trial, from the arrays that `step.write_steps` has saved."""
    trials: list[list[Step]] = [[] for _ in arrays["tokens"]]
    for at in zip(*np.nonzero(arrays["reply_length"]), strict=True):
        prompt = arrays["prompt_length"][at]
        reply = arrays["reply_length"][at]
        tokens, mask, recorded = (
            torch.tensor(arrays[name][at], device=device)
            for name in ("tokens", "mask", "log_probs")
        )
        tokens = tokens[: prompt + reply].long()
        advantage = float(arrays["advantage"][at])
        step = Step(tokens[:-1], tokens[prompt:], mask[:reply], recorded[:reply], advantage)
        trials[at[0]].append(step)
    return trials


def time_step(config: Config, arrays: dict[str, np.ndarray], device: str, ours: dict) -> dict:
    """Times one rollout and one update on a newly loaded model, and returns the figures."""
    shape = Architecture(**ours["shape"]) if "shape" in ours else None
    baseline = Baseline(config, shape, arrays["masks"], device, ours)
    trials = read_trials(arrays, device)
    figures = baseline.figures
    baseline.warm_up(trials[0][0])
    baseline.roll_out(trials)
    with baseline.timed("update"):
        baseline.update(trials)
    return {
        "seconds": sum(figures[f"{phase}_seconds"] for phase in ("prefill", "decode", "update")),
        "matmul_rate": baseline.matmul_rate,
        "useful_lanes": figures["reply_tokens"] / figures.pop("lane_passes"),
        "gap_to_ours": figures.pop("summed_gap") / figures["reply_tokens"],
    } | figures


def measure(folder: Path) -> dict[str, Any]:
    """Returns the figures of the fastest run of the step that is recorded in `folder`.

    If PyTorch cannot use our side's device, the result has only the reason, under `unable`.
    """
    config = load_config(folder / "config.yaml")
    arrays = dict(np.load(folder / "steps.npz"))
    ours = json.loads((folder / "ours.json").read_text())
    device = "cpu" if ours["platform"] == "cpu" else "cuda"
    if device == "cuda":
        if ours["platform"] != "gpu" or not torch.cuda.is_available():
            return {
                "unable": f"torch {torch.__version__} cannot use this {ours['platform'].upper()}"
            }
        # cuDNN builds a plan for each new shape, and here nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    runs = [time_step(config, arrays, device, ours) for _ in range(ours["repeats"])]
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # macOS counts bytes, and Linux KiB.
        resident *= 1024
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
    return quickest(runs) | {"peak_bytes": peak, "torch": torch.__version__}


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    work = Path(sys.argv[1])
    (work / "baseline.json").write_text(json.dumps(measure(work)))
