"""Sets up JAX's backends for a run: a CPU beside the accelerator, and long collective timeouts.

Both are fixed for the whole process when the backends start. XLA reads its limits from `XLA_FLAGS`
alone, and not from a program's compiler options. JAX is imported only for the checks.
"""

import os
import sys
from pathlib import Path

from lamer_jax.errors import LamerError, first_line

# No config changes these, because JAX puts XLA_FLAGS into the keys of its compilation cache.
_WARN_SECONDS = 3_600
_END_SECONDS = 86_400
# Maps each flag that ends a wait to the one that warns of it. XLA aborts at a name that it does not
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

_user_platforms: str | None = None  # the user's platforms, if the CPU was added to them


def add_cpu() -> None:
    """Adds the CPU to the platforms that the user has chosen, unless JAX has started.

    JAX puts a callback's arguments on a CPU device. The first platform stays the default.
    """
    global _user_platforms
    jax = sys.modules.get("jax")
    platforms = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    if not platforms or "cpu" in platforms.split(",") or _started():
        return
    _user_platforms = platforms
    if jax:
        jax.config.update("jax_platforms", f"{platforms},cpu")
    else:
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"


def raise_limits() -> None:
    """Raises XLA's collective timeouts in `XLA_FLAGS`, unless JAX has started.

    Devices have to wait for one that is calling an environment, or whose rollout is longer.
    """
    if _started():
        return
    missing = _missing_flags()
    if missing:
        os.environ["XLA_FLAGS"] = " ".join([_given_flags(), *missing]).strip()


def start() -> None:
    """Starts the backends if `add_cpu` added a CPU, and raises if the user's platform is missing.

    With a CPU added, JAX would silently pass over a missing GPU.
    """
    import jax.extend.backend

    if _user_platforms is None:
        return
    try:
        only_cpu = set(jax.extend.backend.backends()) == {"cpu"}
        cause = "it finds no such device" if only_cpu else None
    except RuntimeError as error:
        cause = first_line(error)
    if cause:
        raise LamerError(
            f"JAX_PLATFORMS is {_user_platforms}, but JAX cannot start that: {cause}. Check that "
            "the driver and JAX's package for that platform are installed, or unset JAX_PLATFORMS."
        )


def has_cpu() -> bool:
    """Returns whether JAX has a CPU backend. Asking starts the backends."""
    import jax.extend.backend

    return "cpu" in jax.extend.backend.backends()


def impatience(platform: str) -> str | None:
    """Returns a warning if the backends started before `raise_limits` could act, or else None."""
    flags = [flag for flag in _missing_flags() if flag.startswith(f"--xla_{platform}_")]
    if not flags:
        return None
    return (
        "JAX was in use before this run, so XLA's timeouts could not be raised. XLA may now end "
        "the process when one device has waited for another, even for less than a minute. Start "
        "the run before anything else uses JAX, or start Python with "
        f'XLA_FLAGS="{" ".join(flags)}".'
    )


def _started() -> bool:
    """Returns whether JAX's backends have started, without starting them."""
    if "jax" not in sys.modules:
        return False
    from jax._src import xla_bridge  # Every public way to ask would start them.

    return xla_bridge.backends_are_initialized()


def _given_flags() -> str:
    """Returns the flags that `XLA_FLAGS` gives.

    XLA takes a value that does not start with a dash for the name of a file of flags.
    """
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("-"):
        return given
    try:
        return Path(given).read_text()
    except (OSError, ValueError):
        raise LamerError(
            f"XLA_FLAGS is {given!r}, which XLA takes for a file name, but no such file can be "
            "read. Start each flag with --."
        ) from None


def _missing_flags() -> list[str]:
    """Returns the timeout flags that have to be added to `XLA_FLAGS`."""
    given = {flag.lstrip("-").partition("=")[0] for flag in _given_flags().split()}
    missing = []
    for end, warn in _LIMITS.items():
        # XLA counts towards the end only after the warning, so ours would put off the user's end.
        if end not in given:
            missing.append(f"--{end}={_END_SECONDS}")
            if warn and warn not in given:
                missing.append(f"--{warn}={_WARN_SECONDS}")
    return missing
