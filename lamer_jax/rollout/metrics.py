"""What a batch of trials says about the policy. Computed on the host."""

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
_RATE = re.compile(r"(pass|score)@\d+$")
_COUNT = re.compile(".+/trials|failed_trials|trimmed_pages|cut_feedback")


def totals(trials: Trials, attempts: int) -> dict[str, float]:
    """Sums that can be added across batches."""
    turns = trials.live & ~trials.reflection
    wins = won_within(trials, attempts).sum((0, 1))
    summed = {
        "trials": trials.live[..., 0],
        "reward": trials.reward,
        "attempts": trials.attempt.max(-1) + trials.live[..., 0],
        "turns": turns,
        "reflections": trials.reflection,
        "invalid_turns": turns & ~trials.valid,
        "invalid_reflections": trials.reflection & ~trials.valid,
        "turn_surprise": -trials.log_probs.sum(-1) * turns,
        "reply_tokens": trials.reply_length,
        "prompt_tokens": trials.prompt_length,
        "reused_tokens": trials.reused_tokens,
        "lane_passes": trials.lane_passes,
        "truncated_prompts": trials.dropped_tokens > 0,
        "dropped_tokens": trials.dropped_tokens,
        "cut_history": _or_none(trials.cut_history),
        "cut_reply": _or_none(trials.cut_reply),
    } | {f"pass@{k + 1}": count for k, count in enumerate(wins)}
    again = repeated(trials)
    for k in range(1, attempts + 1):
        own = turns & (trials.attempt == k - 1)
        summed |= {f"played@{k}": own.any(-1), f"turns@{k}": own}
        summed |= {f"reward@{k}": trials.reward * own, f"entropy@{k}": trials.entropy * own}
        summed |= {f"repeated_actions@{k}": again & own} if k > 1 else {}
    return {name: float(np.asarray(x).sum(dtype=np.float64)) for name, x in summed.items()}


def _or_none(flags: Any) -> Any:
    """`Trials` that are built by hand may lack a field."""
    return False if flags is None else flags


def repeated(trials: Trials) -> np.ndarray:
    """bool[..., steps]: the turn's action is one that an earlier attempt of its trial has taken."""
    choice, attempt = np.asarray(trials.choice), np.asarray(trials.attempt)
    trial = np.arange(choice.size) // choice.shape[-1]
    _, first, which = np.unique(trial << 32 | choice.ravel(), True, True)
    return (choice != 0) & (attempt > attempt.ravel()[first[which]].reshape(choice.shape))


def named(trials: Trials, names: Mapping[int, str]) -> dict[str, np.ndarray]:
    """An environment's own metrics, each float[..., steps], and NaN for a step without it."""
    hashes, values = np.moveaxis(np.asarray(trials.metrics), -1, 0)
    found = {}
    for number in sorted(set(np.unique(hashes).tolist()) - {0}, key=names.__getitem__):
        value = np.where(here := hashes == number, values.view(np.float32), 0).sum(-1)
        found[OWN + names[number]] = np.where(here.any(-1), value, np.nan)
    return found


def own_totals(metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Sums of what `named` returns."""
    sums = {f"sum:{name}": float(np.nansum(x, dtype=np.float64)) for name, x in metrics.items()}
    return sums | {f"count:{name}": float(np.isfinite(x).sum()) for name, x in metrics.items()}


def host_totals(
    trials: Trials, attempts: int, kinds: Sequence[str], scored: bool
) -> dict[str, float]:
    """More sums, for a text environment."""
    played, wins = trials.live[..., 0], won_within(trials, attempts)
    summed: dict[str, Any] = {"failed_trials": (trials.failed | _or_none(trials.raised)).any(-1)}
    summed |= {"trimmed_pages": trials.trimmed, "cut_feedback": trials.cut_feedback}
    # An attempt's score is that of its last turn.
    turns = trials.live & ~trials.reflection
    last = turns & ((np.roll(trials.attempt, -1, -1) != trials.attempt) | ~np.roll(turns, -1, -1))
    last[..., -1] = turns[..., -1]
    for k in range(attempts if scored else 0):
        best = np.where(last & (trials.attempt <= k), trials.score, -np.inf).max(-1)
        summed[f"score@{k + 1}"] = np.where(played, best, 0)
    for index, kind in enumerate(kinds):
        summed[f"{kind}/trials"] = chosen = played & (trials.kind[..., 0] == index)
        summed |= {f"{kind}/pass@{k + 1}": chosen & wins[..., k] for k in range(attempts)}
    return {name: float(np.asarray(x).sum(dtype=np.float64)) for name, x in summed.items()}


def rollout_tokens(sums: dict[str, float]) -> float:
    """How many tokens went through the model. The last of a reply does not."""
    steps = sums["turns"] + sums["reflections"]
    return sums["prompt_tokens"] - sums["reused_tokens"] + sums["reply_tokens"] - steps


def summarise(sums: dict[str, float]) -> dict[str, float | None]:
    """Turns `totals` into metrics. A mean over nothing is None."""

    def mean(name: str, count: float) -> float | None:
        return sums[name] / count if count else None

    trials, steps = sums["trials"], sums["turns"] + sums["reflections"]
    # Each rate is over the trials of its kind, if it names one.
    rates = {
        n: mean(n, sums["".join(n.rpartition("/")[:2]) + "trials"]) for n in sums if _RATE.search(n)
    }
    counts = {n: int(sums[n]) for n in sums if _COUNT.fullmatch(n)}
    by_attempt = {
        n: mean(n, sums[f"{over}@{n.partition('@')[2]}"])
        for name, over in BY_ATTEMPT.items()
        for n in sums
        if n.startswith(f"{name}@")
    }
    own = {n[4:]: mean(n, sums[f"count:{n[4:]}"]) for n in sums if n.startswith("sum:")}
    return (
        rates
        | counts
        | by_attempt
        | own
        | {
            "reward": mean("reward", trials),
            "trials": int(trials),
            "attempts": mean("attempts", trials),
            "turns": mean("turns", trials),
            "reflections": mean("reflections", trials),
            "invalid_turns": mean("invalid_turns", sums["turns"]),
            "invalid_reflections": mean("invalid_reflections", sums["reflections"]),
            "prompt_tokens": mean("prompt_tokens", steps),
            "reply_tokens": mean("reply_tokens", steps),
            "cache_reuse": mean("reused_tokens", sums["prompt_tokens"]),
            "useful_lanes": mean("reply_tokens", sums["lane_passes"]),
            "truncated_prompts": int(sums["truncated_prompts"]),
            "dropped_tokens": int(sums["dropped_tokens"]),
            "cut_history": int(sums["cut_history"]),
            "cut_replies": mean("cut_reply", steps),
        }
    )


def of_step(
    sums: dict[str, float], learned: dict[str, np.ndarray], rollout: float, update: float
) -> dict[str, float | None]:
    """A training step's metrics, from its `totals`, its update's figures and their seconds."""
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
