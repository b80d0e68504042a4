"""What a run needs of JAX's backends: a CPU beside the accelerator, and patient collectives.

Both are fixed for the whole process when the backends start. XLA reads its limits from `XLA_FLAGS`
alone, and not from a program's compiler options. JAX is imported only for the checks.
"""

import os
import sys
from pathlib import Path

from lamer_jax.errors import LamerError, first_line

# The same for every config, as JAX puts XLA_FLAGS into the keys of its compilation cache.
_WARN_SECONDS, _END_SECONDS = 3_600, 86_400
# The flag that ends a wait, and the one that warns of it. XLA aborts at a name that it does not
# know, and some of these differ from the names of its DebugOptions.
_LIMITS = {
    "xla_cpu_collective_call_terminate_timeout_seconds": (
        "xla_cpu_collective_call_warn_stuck_timeout_seconds"
    ),
    "xla_cpu_collective_timeout_seconds": None,  # between processes
    "xla_gpu_first_collective_call_terminate_timeout_seconds": (
        "xla_gpu_first_collective_call_warn_stuck_timeout_seconds"
    ),
    "xla_gpu_executable_terminate_timeout": "xla_gpu_executable_warn_stuck_timeout",
}

_asked: str | None = None  # the user's platforms, if the CPU was added to them


def add_cpu() -> None:
    """JAX puts a callback's arguments on a CPU device. The first platform stays the default."""
    global _asked
    jax = sys.modules.get("jax")
    asked = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    if not asked or "cpu" in asked.split(",") or _started():
        return
    _asked = asked
    if jax:
        jax.config.update("jax_platforms", f"{asked},cpu")
    else:
        os.environ["JAX_PLATFORMS"] = f"{asked},cpu"


def raise_limits() -> None:
    """Lets devices wait for one that is calling an environment, or whose rollout is longer."""
    if not _started() and (missing := _missing_flags()):
        os.environ["XLA_FLAGS"] = " ".join([_given_flags(), *missing]).strip()


def start() -> None:
    """With a CPU added, JAX would pass over a missing GPU in silence."""
    import jax.extend.backend

    if _asked is None:
        return
    try:
        fault = "it finds no such device" if set(jax.extend.backend.backends()) == {"cpu"} else None
    except RuntimeError as error:
        fault = first_line(error)
    if fault:
        raise LamerError(
            f"JAX_PLATFORMS is {_asked}, but JAX cannot start that: {fault}. Check the driver and "
            "JAX's extra for that platform, or unset JAX_PLATFORMS."
        )


def has_cpu() -> bool:
    import jax.extend.backend

    return "cpu" in jax.extend.backend.backends()


def impatience(platform: str) -> str | None:
    """What to tell the user if the backends started before `raise_limits`."""
    flags = [flag for flag in _missing_flags() if flag.startswith(f"--xla_{platform}_")]
    if not flags:
        return None
    return (
        "JAX was in use before this run, so XLA may end the process if one device waits under a "
        "minute for another. Start the run before anything else uses JAX, or start Python with "
        f'XLA_FLAGS="{" ".join(flags)}".'
    )


def _started() -> bool:
    if "jax" not in sys.modules:
        return False
    from jax._src import xla_bridge  # Every public way to ask would start them.

    return xla_bridge.backends_are_initialized()


def _given_flags() -> str:
    """XLA takes a value that does not start with a dash for the name of a file of flags."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("-"):
        return given
    try:
        return Path(given).read_text()
    except (OSError, ValueError):
        raise LamerError(
            f"XLA_FLAGS is {given!r}, which is no readable file. Start each flag with --."
        ) from None


def _missing_flags() -> list[str]:
    given = {flag.lstrip("-").partition("=")[0] for flag in _given_flags().split()}
    missing = []
    for end, warn in _LIMITS.items():
        # XLA counts towards the end only after the warning, so ours would put off the user's end.
        if end not in given:
            missing.append(f"--{end}={_END_SECONDS}")
            if warn and warn not in given:
                missing.append(f"--{warn}={_WARN_SECONDS}")
    return missing
