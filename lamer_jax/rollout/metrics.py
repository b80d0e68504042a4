"""Computes the policy's metrics from a batch of trials, on the host."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lamer_jax.rollout.trials import Trials, won_within

OWN = "env_"  # before the name of an environment's own metric
# What each metric of one attempt is a mean over.
BY_ATTEMPT = {
    "turns": "played",
    "reward": "played",
    "entropy": "turns",
    "repeated_actions": "turns",
}
_RATE = re.compile(r"(pass|success|return|score)@\d+$")
_COUNT = re.compile(".+/trials|failed_trials|trimmed_pages|cut_feedback|distinct_reflections")


def totals(trials: Trials, attempts: int, has_wins: bool = True) -> dict[str, float]:
    """Returns the sums behind the metrics, which can be added across batches.

    The exception is `distinct_reflections`. Work that trials have shared is counted once.
    """
    turns = trials.live & ~trials.reflection
    sampled = trials.live & ~trials.is_copy
    remarks = trials.reflection & trials.valid
    summed = {
        "trials": trials.live[..., 0],
        "reward": trials.reward,
        "attempts": trials.attempt.max(-1) + trials.live[..., 0],
        "turns": turns,
        "reflections": trials.reflection,
        "invalid_turns": turns & ~trials.valid,
        "invalid_reflections": trials.reflection & ~trials.valid,
        "empty_reflections": remarks & (trials.remark_length == 0),
        "cut_reflections": trials.reflection & (trials.cut_reply | trials.cut_history),
        "remark_tokens": trials.remark_length,
        "distinct_reflections": len(distinct_remarks(trials)),
        "turn_surprise": -trials.log_probs.sum(-1) * turns,
        "sampled_steps": sampled,
        "reply_tokens": trials.reply_length * sampled,
        "prompt_tokens": trials.prompt_length * sampled,
        "reused_tokens": trials.reused_tokens * sampled,
        "lane_passes": trials.lane_passes * sampled,
        "truncated_prompts": (trials.dropped_tokens > 0) & sampled,
        "dropped_tokens": trials.dropped_tokens * sampled,
        "cut_history": trials.cut_history & sampled,
        "cut_reply": trials.cut_reply & sampled,
    }
    summed |= _headline(trials, attempts, has_wins)
    if has_wins:
        for k in range(1, attempts + 1):
            summed[f"success@{k}"] = trials.won & (trials.attempt == k - 1)
    is_repeat = repeated(trials)
    for k in range(1, attempts + 1):
        in_attempt = turns & (trials.attempt == k - 1)
        summed[f"played@{k}"] = in_attempt.any(-1)
        summed[f"turns@{k}"] = in_attempt
        summed[f"reward@{k}"] = trials.reward * in_attempt
        summed[f"entropy@{k}"] = trials.entropy * in_attempt
        if k > 1:
            summed[f"repeated_actions@{k}"] = is_repeat & in_attempt
    return {name: float(np.asarray(x).sum(dtype=np.float64)) for name, x in summed.items()}


def _headline(trials: Trials, attempts: int, has_wins: bool) -> dict[str, Any]:
    """Returns each trial's pass@k, or without wins its return@k. Each is [tasks, trials]."""
    if has_wins:
        wins = won_within(trials, attempts)
        return {f"pass@{k + 1}": wins[..., k] for k in range(attempts)}
    return {
        f"return@{k + 1}": (trials.reward * (trials.attempt == k)).sum(-1) for k in range(attempts)
    }


def distinct_remarks(trials: Trials) -> set[int]:
    """Returns a hash of each different remark that is not blank."""
    return set(np.unique(trials.remark_hash).tolist()) - {0}


def repeated(trials: Trials) -> np.ndarray:
    """Returns whether an earlier attempt of its trial took each turn's action, bool[..., steps]."""
    choice, attempt = np.asarray(trials.choice), np.asarray(trials.attempt)
    trial = np.arange(choice.size) // choice.shape[-1]
    trial_and_choice = trial << 32 | choice.ravel()
    _, first, inverse = np.unique(trial_and_choice, return_index=True, return_inverse=True)
    first_attempt = attempt.ravel()[first[inverse]].reshape(choice.shape)
    return (choice != 0) & (attempt > first_attempt)


def named(trials: Trials, names: Mapping[int, str]) -> dict[str, np.ndarray]:
    """Returns an environment's own metrics, each float[..., steps] and NaN where a step has none.

    `names` gives the name of each hash in `trials.metrics`.
    """
    hashes, values = np.moveaxis(np.asarray(trials.metrics), -1, 0)
    name_hashes = set(np.unique(hashes).tolist()) - {0}
    metrics = {}
    for name_hash in sorted(name_hashes, key=names.__getitem__):
        in_slot = hashes == name_hash
        value = np.where(in_slot, values.view(np.float32), 0).sum(-1)
        metrics[OWN + names[name_hash]] = np.where(in_slot.any(-1), value, np.nan)
    return metrics


def own_totals(metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Returns the sum and the count of each metric that `named` returns."""
    sums = {f"sum:{name}": float(np.nansum(x, dtype=np.float64)) for name, x in metrics.items()}
    return sums | {f"count:{name}": float(np.isfinite(x).sum()) for name, x in metrics.items()}


def host_totals(
    trials: Trials,
    attempts: int,
    kinds: Sequence[str],
    scored: bool,
    has_wins: bool = True,
    keeps_task: bool = True,
) -> dict[str, float]:
    """Returns the sums that a text environment has in addition to `totals`.

    Unless a trial `keeps_task`, only its first attempt counts for the kind of its task.
    """
    played = trials.live[..., 0]
    summed: dict[str, Any] = {
        "failed_trials": (trials.failed | trials.raised).any(-1),
        "trimmed_pages": trials.trimmed,
        "cut_feedback": trials.cut_feedback,
    }
    # An attempt's score is that of its last turn.
    turns = trials.live & ~trials.reflection
    attempt_changes = np.roll(trials.attempt, -1, axis=-1) != trials.attempt
    turn_follows = np.roll(turns, -1, axis=-1)
    last = turns & (attempt_changes | ~turn_follows)
    last[..., -1] = turns[..., -1]
    if scored:
        for k in range(attempts):
            best = np.where(last & (trials.attempt <= k), trials.score, -np.inf).max(-1)
            summed[f"score@{k + 1}"] = np.where(played, best, 0)
    for index, kind in enumerate(kinds):
        of_kind = played & (trials.kind[..., 0] == index)
        summed[f"{kind}/trials"] = of_kind
        for name, values in _headline(trials, attempts if keeps_task else 1, has_wins).items():
            summed[f"{kind}/{name}"] = of_kind * values
    return {name: float(np.asarray(x).sum(dtype=np.float64)) for name, x in summed.items()}


def rollout_tokens(sums: dict[str, float]) -> float:
    """Returns how many tokens went through the model. A reply's last token does not."""
    prefilled = sums["prompt_tokens"] - sums["reused_tokens"]
    return prefilled + sums["reply_tokens"] - sums["sampled_steps"]


def summarise(sums: dict[str, float]) -> dict[str, float | None]:
    """Turns `totals` into metrics. A mean over nothing is None."""

    def mean(name: str, count: float) -> float | None:
        return sums[name] / count if count else None

    metrics: dict[str, float | None] = {}
    for name in sums:
        if _RATE.search(name):
            # A rate is over the trials of its kind, if it names one.
            kind, slash, _ = name.rpartition("/")
            metrics[name] = mean(name, sums[f"{kind}{slash}trials"])
    for name in sums:
        if _COUNT.fullmatch(name):
            metrics[name] = int(sums[name])
    for metric, denominator in BY_ATTEMPT.items():
        for name in sums:
            if name.startswith(f"{metric}@"):
                attempt = name.removeprefix(f"{metric}@")
                metrics[name] = mean(name, sums[f"{denominator}@{attempt}"])
    for name in sums:
        if name.startswith("sum:"):
            metric = name.removeprefix("sum:")
            metrics[metric] = mean(name, sums[f"count:{metric}"])

    trials = sums["trials"]
    steps = sums["sampled_steps"]
    return metrics | {
        "reward": mean("reward", trials),
        "trials": int(trials),
        "attempts": mean("attempts", trials),
        "turns": mean("turns", trials),
        "reflections": mean("reflections", trials),
        "invalid_turns": mean("invalid_turns", sums["turns"]),
        "invalid_reflections": mean("invalid_reflections", sums["reflections"]),
        "empty_reflections": mean("empty_reflections", sums["reflections"]),
        "cut_reflections": mean("cut_reflections", sums["reflections"]),
        "remark_tokens": mean("remark_tokens", sums["reflections"]),
        "prompt_tokens": mean("prompt_tokens", steps),
        "reply_tokens": mean("reply_tokens", steps),
        "cache_reuse": mean("reused_tokens", sums["prompt_tokens"]),
        "useful_lanes": mean("reply_tokens", sums["lane_passes"]),
        "truncated_prompts": int(sums["truncated_prompts"]),
        "dropped_tokens": int(sums["dropped_tokens"]),
        "cut_history": int(sums["cut_history"]),
        "cut_replies": mean("cut_reply", steps),
    }


def of_step(
    sums: dict[str, float], learned: dict[str, np.ndarray], rollout: float, update: float
) -> dict[str, float | None]:
    """Returns a training step's metrics.

    `sums` are its `totals`, and `learned` holds its update's metrics. `rollout` and `update` are
    the seconds that each took.
    """
    figures = {name: value.item() for name, value in learned.items()}
    tokens = rollout_tokens(sums) + figures["update_tokens"]
    trained = figures.pop("kept_tokens", sums["reply_tokens"])
    row = figures | summarise(sums)
    row["tokens_per_trained_token"] = tokens / trained if trained else None
    row["turn_entropy"] = sums["turn_surprise"] / sums["turns"] if sums["turns"] else None
    return {f"train/{name}": value for name, value in row.items()} | {
        "time/rollout": rollout,
        "time/update": update,
        "time/trials_per_second": sums["trials"] / (rollout + update),
        "time/update_flops_per_second": figures["update_flops"] / update,
    }
