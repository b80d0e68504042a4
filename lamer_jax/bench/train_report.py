"""The lines of `lamer bench train`. Each function takes the result so far."""

from typing import Any

Result = dict[str, Any]


def line(label: str, *texts: str) -> str:
    return f"{label:<22}" + f"\n{'':<22}".join(texts)


def heading(result: Result) -> str:
    machine, rank = result["machine"], result["lora_rank"]
    trained = f"LoRA of rank {rank}" if rank else "all weights"
    if result["lora_is_forced"]:
        trained += ", as full training would take too much memory"
    lines = [
        line(
            "model",
            "{model}, {layers} of {all_layers} layers, random weights, {dtype}".format(**result),
        ),
        line("device", "{device}, {cores} CPU core(s), JAX {versions[jax]}".format(**machine)),
        line("attention", result["attention"]),
        line("trained", f"{trained}; {'with' if result['remat'] else 'no'} remat"),
    ]
    if result["overrides"]:
        lines.append(line("settings", *(f"{k}={v}" for k, v in result["overrides"].items())))
    if result["platform"] == "cpu":
        lines.append(line("workload", "a CPU's, which is far smaller than an accelerator's"))
    return "\n".join(lines)


def check(result: Result) -> str:
    """The latest."""
    name, row = [*result["checks"].items()][-1]
    value = "not finite" if row["value"] is None else f"{row['value']:.1e}"
    return line(name, f"{'ok' if row['ok'] else 'FAILED'}: {value}, limit {row['limit']:g}")


def compiling(result: Result) -> str:
    figures = result["compile"]
    each = ", ".join(f"{name}: {seconds:.0f}" for name, seconds in figures["programs"].items())
    return line("compiling", f"{figures['seconds']:.0f} s, side by side", each)


def step(result: Result) -> str:
    ours, peak = result["step"], result["flops"]
    times = "{seconds:.2f} s: rollout {rollout_seconds:.2f}, update {update_seconds:.2f}"
    work = (
        "{trials} trials on {lanes} lanes, {steps:,} replies, {prompt_tokens:,} prompt and "
        "{reply_tokens:,} reply tokens"
    )
    rate = (
        f"{ours['update_flops_per_second'] / 1e12:.3g} useful TFLOP/s, "
        f"{ours['update_share_of_peak']:.0%} of {peak['per_second'] / 1e12:.3g} ({peak['source']})"
    )
    holder = "this process" if result["platform"] == "cpu" else "the device"
    held = f"{ours['peak_bytes'] / 2**30:.1f} GiB in {holder}, up to the step's end"
    lines = line("step", times.format(**ours), work.format(**ours)), line("update", rate)
    return "\n".join([*lines, line("peak memory", held)])


def decoding(result: Result) -> str:
    """The latest row."""
    row, peak = result["decoding"][-1], result["bandwidth"]
    text = line(
        f"  {row['lanes']} lanes",
        f"{row['tokens_per_second']:,.0f} tokens/s, {row['share_of_bandwidth']:.0%} of "
        f"{peak['per_second'] / 1e9:,.0f} GB/s ({peak['source']})",
    )
    if len(result["decoding"]) > 1:
        return text
    work = "{passes} tokens after a prompt of {prompt_tokens:,}, with no LoRA or mask".format(**row)
    return f"{line('decoding', work)}\n{text}"


def prefill(result: Result) -> str:
    text = (
        "{tokens_per_second:,.0f} tokens/s: {lanes} prompts of {prompt_tokens:,}, in passes of "
        "{rows} x {row_tokens}, with no LoRA"
    )
    return line("prefill", text.format(**result["prefill"]))


def baseline(result: Result) -> str:
    if (theirs := result["baseline"]) is None:
        return line("PyTorch step", f"not run: {result['no_baseline']}")
    rollout = theirs["prefill_seconds"] + theirs["decode_seconds"]
    times = (
        f"{theirs['seconds']:.2f} s: rollout {rollout:.2f}, update {theirs['update_seconds']:.2f}, "
        f"of which old log-probabilities {theirs['old_log_probs_seconds']:.2f}"
    )
    about = (
        f"a host loop in torch {theirs['torch']}, not vLLM; "
        f"peak memory {theirs['peak_bytes'] / 2**30:.1f} GiB"
    )
    ratios = "{speedup:.2f}, and {speedup_without_old_pass:.2f} without that pass".format(**result)
    return f"{line('PyTorch step', times, about)}\n{line('speedup', ratios)}"
