"""Times the WebShop engine: indexing, starting and stepping."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from envs_jax.host.webshop import WebShop, write_catalogue
from lamer_jax.errors import LamerError

_WORDS = 120  # The official 1,000 products have 124 that are searched, on average.
_SAMPLED_GOALS = 256
# The clickables of a page begin with its buttons. The hits or the options follow.
_RESULTS_BUTTONS = 2
_ITEM_BUTTONS = 6
# This runs in a process of its own, so that imports count and the peak is the shop's alone.
_START = """
import re, resource, sys
from envs_jax.host.webshop import WebShop
try:
    shop = WebShop(sys.argv[1], nouns="rule", cache=sys.argv[2])
except ValueError as error:
    sys.exit(str(error))
shop.reset(shop.tasks()[0])
shop.step("search[red lamp]")
if sys.platform == "linux":  # There getrusage would include the parent's peak.
    print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
else:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def measure(source: str | int, seconds: float) -> dict[str, Any]:
    """Returns the times, sizes and memory of indexing, starting and stepping one catalogue.

    `source` is the path of the official files, or a number of products to make up. No files are
    left behind.
    """
    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as scratch:
        data = Path(source if isinstance(source, str) else f"{scratch}/data")
        if isinstance(source, int):
            try:
                write_catalogue(data, source, _WORDS)
            except OSError as error:
                raise LamerError(
                    f"Cannot write to {scratch}: {error}. Set TMPDIR to a writable folder with "
                    "enough free space."
                ) from None
        cache = Path(scratch, "index")
        index_seconds, index_peak = _start(data, cache)
        start_seconds, start_peak = _start(data, cache)
        shop = WebShop(data, nouns="rule", cache=cache)
        return {
            "data": source if isinstance(source, str) else "synthetic",
            "products": len(shop.catalogue),
            "goals": shop.catalogue.goals,
            "index_seconds": index_seconds,
            "index_peak_bytes": index_peak,
            "index_file_bytes": sum(path.stat().st_size for path in cache.iterdir()),
            "start_seconds": start_seconds,
            "start_peak_bytes": start_peak,
            **_search_work(shop),
            "steps_per_second": _steps_per_second(shop, seconds),
        }


def line(row: dict[str, Any]) -> str:
    """Formats the result of `measure`."""
    sizes = {name: value / 2**20 for name, value in row.items() if name.endswith("_bytes")}
    return (
        "webshop, {data}, {products:,} products: {steps_per_second:,.0f} steps a second\n"
        "  a search has {terms:.1f} known terms, and a product {terms_in_a_product:.1f} of those\n"
        "  indexed in {index_seconds:.1f} s with {index_peak_bytes:,.0f} MiB, to a file of "
        "{index_file_bytes:,.0f} MiB; then starts in {start_seconds:.2f} s with "
        "{start_peak_bytes:,.0f} MiB"
    ).format(**row | sizes)


def shop_once(shop: WebShop, task: int, rng: random.Random) -> int:
    """Plays one episode, and returns its number of steps.

    It searches for the task's whole text, opens a random hit, picks the last option and buys.
    """
    shop.reset(task)
    steps = 1
    shop.step(f"search[{shop.goal(task).text}]")
    hits = shop.page.clickables[_RESULTS_BUTTONS:]
    if hits:
        shop.step(f"click[{rng.choice(hits)}]")
        options = shop.page.clickables[_ITEM_BUTTONS:]
        if options:
            shop.step(f"click[{options[-1]}]")
            steps += 1
        shop.step("click[buy now]")
        steps += 2
    return steps


def _search_work(shop: WebShop) -> dict[str, float]:
    """Returns how many known terms a search has, and how many of them a product has.

    Both are means over a sample of goals, and show how much a search has to look at.
    """
    catalogue = shop.catalogue
    rng = random.Random(1)
    goals = [shop.goal(rng.randrange(catalogue.goals)) for _ in range(_SAMPLED_GOALS)]
    counts = []
    for goal in goals:
        for postings, _ in catalogue.matches(goal.text):
            counts.append(len(postings.documents))
    return {
        "terms": len(counts) / _SAMPLED_GOALS,
        "terms_in_a_product": sum(counts) / _SAMPLED_GOALS / len(catalogue),
    }


def _steps_per_second(shop: WebShop, seconds: float) -> float:
    """Plays episodes for `seconds`. Resets take time, but do not count as steps."""
    rng = random.Random(0)
    steps = 0
    start = time.perf_counter()
    while not steps or time.perf_counter() - start < seconds:
        steps += shop_once(shop, rng.randrange(shop.catalogue.goals), rng)
    return steps / (time.perf_counter() - start)


def _start(data: Path, cache: Path) -> tuple[float, int]:
    """Starts a shop in a new process, and returns the seconds taken and the peak memory in bytes.

    The start includes building the index, unless `cache` already has it.
    """
    start = time.perf_counter()
    command = [sys.executable, "-c", _START, str(data), str(cache)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = lines[-1] if lines else "It was killed. Use fewer --products."
        raise LamerError(f"WebShop did not start: {cause}")
    return time.perf_counter() - start, int(done.stdout)
