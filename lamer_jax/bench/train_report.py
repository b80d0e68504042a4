"""Formats the output of `lamer bench train`, part by part, from the result so far."""

from typing import Any

from lamer_jax.bench.comparison import OURS
from lamer_jax.bench.train_cases import CASES

Result = dict[str, Any]
# The label of each figure that is compared, and its unit.
_COMPARED = {
    "step_seconds": ("a step, s", 1),
    "first_step_seconds": ("to the first step, s", 1),
    "two_steps_seconds": ("to the second step, s", 1),
    "peak_bytes": ("peak memory, GiB", 2**30),
}


def line(label: str, *texts: str) -> str:
    """Returns `label` with `texts` in a column beside it, one on each line."""
    return f"{label:<22}" + f"\n{'':<22}".join(texts)


def heading(result: Result) -> str:
    """Formats the model, the device and the settings that are measured."""
    machine = result["machine"]
    rank = result["lora_rank"]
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
    """Formats the latest check: whether it passed, its value and its limit."""
    name, row = [*result["checks"].items()][-1]
    value = "not finite" if row["value"] is None else f"{row['value']:.1e}"
    return line(name, f"{'ok' if row['ok'] else 'FAILED'}: {value}, limit {row['limit']:g}")


def compiling(result: Result) -> str:
    """Formats the time spent compiling, in all and for each program."""
    figures = result["compile"]
    programs = ", ".join(f"{name}: {seconds:.0f}" for name, seconds in figures["programs"].items())
    return line("compiling", f"{figures['seconds']:.0f} s, side by side", programs)


def step(result: Result) -> str:
    """Formats the training step's times, work, FLOP/s and peak memory."""
    ours = result["step"]
    peak = result["flops"]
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
    lines = [
        line("step", times.format(**ours), work.format(**ours)),
        line("update", rate),
        line("peak memory", held),
    ]
    return "\n".join(lines)


def decoding(result: Result) -> str:
    """Formats the latest measurement of decoding, under a heading if it is the first."""
    row = result["decoding"][-1]
    peak = result["bandwidth"]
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
    """Formats the rate of prefill and the work that it was measured on."""
    text = (
        "{tokens_per_second:,.0f} tokens/s: {lanes} prompts of {prompt_tokens:,}, in passes of "
        "{rows} x {row_tokens}, with no LoRA"
    )
    return line("prefill", text.format(**result["prefill"]))


def comparison(case: Result) -> str:
    """Formats a case as a table with a column for each side. The counts cover all steps."""
    sides = case["sides"]
    about = "{model}, {layers} layers, {dtype}, LoRA rank {lora_rank}, {trials} trials a step"
    lines = [
        "",
        line(case["case"], f"{CASES[case['case']]}, {case['size']}", about.format(**case)),
        line("device", "{device}, {cores} CPU core(s)".format(**case["machine"])),
    ]
    if case["overrides"]:
        settings = ", ".join(f"{key}={value}" for key, value in case["overrides"].items())
        lines.append(line("settings", settings))

    def add_row(label: str, cells: list[str]) -> None:
        lines.append(line(label, "".join(f"{cell:<18}" for cell in cells)).rstrip())

    add_row("", list(sides))
    for key, (label, unit) in _COMPARED.items():
        cells = []
        for side in sides.values():
            ratio = f" ({side['ratios'][key]:.2f}x)" if "ratios" in side else ""
            cells.append(f"{side[key] / unit:.1f}{ratio}")
        add_row(label, cells)
    for key in ("replies", "prompt_tokens", "reply_tokens", "updates"):
        totals = [sum(step[key] for step in side["steps"]) for side in sides.values()]
        add_row(key.replace("_", " "), [f"{total:,}" for total in totals])
    add_row("trained weights", [f"{side['trained_weights']:,}" for side in sides.values()])
    peers = [name for name in sides if name != OURS]
    if peers:
        best = min(peers, key=lambda name: sides[name]["step_seconds"])
        ratio = sides[best]["ratios"]["step_seconds"]
        lines.append(line("fastest peer", f"{best}, whose step takes {ratio:.2f} times ours"))
    compiling = sum(step["compile_seconds"] for step in sides[OURS]["steps"][1:])
    if compiling >= 0.1:
        text = f"our later steps include {compiling:.1f} s of compiling; try more --steps"
        lines.append(line("note", text))
    return "\n".join(lines)
