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
# In a process of its own, so that imports count and the peak is the shop's alone.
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
    """`source` is the official files, or a number of products to make up. Leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as scratch:
        data = Path(source if isinstance(source, str) else f"{scratch}/data")
        if isinstance(source, int):
            try:
                write_catalogue(data, source, _WORDS)
            except OSError as error:
                raise LamerError(f"Cannot write to {scratch}: {error}. Set TMPDIR.") from None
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
            **_spread(shop),
            "steps_per_second": _steps_per_second(shop, seconds),
        }


def line(row: dict[str, Any]) -> str:
    sizes = {name: value / 2**20 for name, value in row.items() if name.endswith("_bytes")}
    return (
        "webshop, {data}, {products:,} products: {steps_per_second:,.0f} steps a second\n"
        "  a search has {terms:.1f} known terms, and a product {terms_in_a_product:.1f} of those\n"
        "  indexed in {index_seconds:.1f} s with {index_peak_bytes:,.0f} MiB, to a file of "
        "{index_file_bytes:,.0f} MiB; then starts in {start_seconds:.2f} s with "
        "{start_peak_bytes:,.0f} MiB"
    ).format(**row | sizes)


def shop_once(shop: WebShop, task: int, rng: random.Random) -> int:
    """Searches for the task's whole text, opens a hit, picks an option and buys. Counts steps."""
    shop.reset(task)
    steps = 1
    shop.step(f"search[{shop.goal(task).text}]")
    if hits := shop.page.clickables[2:]:  # after the two buttons
        shop.step(f"click[{rng.choice(hits)}]")
        for option in shop.page.clickables[6:][-1:]:
            shop.step(f"click[{option}]")
            steps += 1
        shop.step("click[buy now]")
        steps += 2
    return steps


def _spread(shop: WebShop) -> dict[str, float]:
    """How much a search has to look at. Means over some goals."""
    catalogue, rng = shop.catalogue, random.Random(1)
    goals = [shop.goal(rng.randrange(catalogue.goals)) for _ in range(256)]
    counts = [len(found.documents) for goal in goals for found, _ in catalogue.matches(goal.text)]
    return {"terms": len(counts) / 256, "terms_in_a_product": sum(counts) / 256 / len(catalogue)}


def _steps_per_second(shop: WebShop, seconds: float) -> float:
    """Resets take time, and do not count as steps."""
    rng, steps, start = random.Random(0), 0, time.perf_counter()
    while not steps or time.perf_counter() - start < seconds:
        steps += shop_once(shop, rng.randrange(shop.catalogue.goals), rng)
    return steps / (time.perf_counter() - start)


def _start(data: Path, cache: Path) -> tuple[float, int]:
    start = time.perf_counter()
    command = [sys.executable, "-c", _START, str(data), str(cache)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().splitlines()[-1:] or ["It was killed. Use fewer --products."]
        raise LamerError(f"WebShop did not start: {cause[0]}")
    return time.perf_counter() - start, int(done.stdout)
