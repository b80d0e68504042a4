"""The figures of `experiments/bench_train.py`, side by side."""

from typing import Any

_SIDES = {"ours": "lamer-jax", "baseline": "PyTorch", "rl": "1 attempt"}
# The label, the key, a factor and a format.
_ROWS = [
    ("trials a second", "trials_per_second", 1, ".3f"),
    ("seconds in all", "seconds", 1, ".1f"),
    ("  prefill", "prefill_seconds", 1, ".1f"),
    ("  decode", "decode_seconds", 1, ".1f"),
    ("  update", "update_seconds", 1, ".1f"),
    ("    old log-probabilities", "old_log_probs_seconds", 1, ".1f"),
    ("seconds compiling, apart", "compile_seconds", 1, ".1f"),
    ("episodes", "episodes", 1, ","),
    ("steps", "steps", 1, ","),
    ("prompt tokens", "prompt_tokens", 1, ","),
    ("reply tokens", "reply_tokens", 1, ","),
    ("  mean of a reply", "reply_mean", 1, ".1f"),
    ("  standard deviation", "reply_spread", 1, ".1f"),
    ("tokens processed: rollout", "rollout_tokens", 1, ","),
    ("  update", "update_tokens", 1, ","),
    ("  both, per trained token", "tokens_per_trained_token", 1, ".1f"),
    ("useful lanes in decoding", "useful_lanes", 1, ".0%"),
    ("matmul rate, GFLOP/s", "matmul_rate", 1e-9, ".0f"),
    ("useful GFLOP/s in the update", "update_flops_per_second", 1e-9, ".1f"),
    ("  share of the matmul rate", "update_share_of_matmul", 1, ".0%"),
    ("peak memory, GiB", "peak_bytes", 2**-30, ".2f"),
    ("loss", "loss", 1, ".5f"),
    ("gradient norm", "grad_norm", 1, ".4f"),
]
_OF_THE_BATCH = ("trials", "episodes", "steps", "prompt_tokens", "reply_spread", "update_flops")


def quickest(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the fastest of several runs of one step, with the highest matmul rate of any run."""
    rate = max(run["matmul_rate"] for run in runs)
    return min(runs, key=lambda run: run["seconds"]) | {"matmul_rate": rate}


def speedups(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    """Returns our speedup over the baseline, with and without its old log-probabilities pass."""
    without_old_pass = theirs["seconds"] - theirs["old_log_probs_seconds"]
    return {
        "speedup": theirs["seconds"] / ours["seconds"],
        "speedup_without_old_pass": without_old_pass / ours["seconds"],
    }


def completed(result: dict[str, Any]) -> dict[str, Any]:
    """Returns `result` with the rates and ratios that follow from each side's measurements."""
    ours = result["ours"]
    result = result | {"speedup": None}
    for name in _SIDES.keys() & result.keys():
        side = {key: ours[key] for key in _OF_THE_BATCH} | result[name]
        tokens = side["rollout_tokens"] + side["update_tokens"]
        useful = side["update_flops"] / side["update_seconds"]
        result[name] = side | {
            "trials_per_second": side["trials"] / side["seconds"],
            "seconds_per_episode": side["seconds"] / side["episodes"],
            "reply_mean": side["reply_tokens"] / side["steps"],
            "tokens_per_trained_token": tokens / side["reply_tokens"],
            "update_flops_per_second": useful,
            "update_share_of_matmul": useful / side["matmul_rate"],
        }
    if "baseline" in result:
        result |= speedups(ours, result["baseline"])
    if "rl" in result:
        lamer, rl = (result[side]["seconds_per_episode"] for side in ("ours", "rl"))
        result["episode_time_ratio"] = lamer / rl
    return result


def table(result: dict[str, Any]) -> str:
    """Formats the result of `completed` as a table with a column for each side."""
    ours = result["ours"]
    sides = [side for side in _SIDES if side in result]
    lines = [
        f"{result['case']}: {ours['trials']} trials, {result['layers']} layer(s) of "
        f"{result['model']}, {ours['dtype']} on {ours['platform']}; "
        f"the fastest of {ours['repeats']} run(s)",
        " " * 30 + "".join(f"{_SIDES[side]:>12}" for side in sides),
    ]
    for label, key, factor, form in _ROWS:
        line = f"{label:<30}"
        for side in sides:
            cell = format(result[side][key] * factor, form) if key in result[side] else ""
            line += f"{cell:>12}"
        lines.append(line)
    if "baseline" in result:
        lines.append(
            f"speedup: {result['speedup']:.2f}, and {result['speedup_without_old_pass']:.2f} "
            "without the baseline's pass for old log-probabilities"
        )
    if "rl" in result:
        lines.append(f"time per episode, LaMer over 1 attempt: {result['episode_time_ratio']:.2f}")
    return "\n".join(lines)
