"""`lamer study`: checks its flags, before JAX is imported."""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from lamer_jax.cli.options import given_config, join
from lamer_jax.config import METHODS
from lamer_jax.config.files import load_by_method
from lamer_jax.config.flags import ADDRESS, HelpWanted, parse_with_config
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir
from lamer_jax.studies.catalogue import STUDIES

_FLAGS = {
    "out": "A folder; by default studies/ and the config's name.",
    "seeds": "Such as 0,1,2, in place of the study's own.",
    "methods": "Such as lamer,gigpo, in place of the study's own.",
    "tuned": "A file of settings for each method, as the study tune writes it.",
}


def run(args: Sequence[str]) -> None:
    name, options = next(iter(args), ""), flags.FlagValues()
    if name not in STUDIES and not {"--help", "-h"} & set(args):
        raise LamerError(f"Name a study first. Choose from {', '.join(STUDIES)}.")
    flags.DEFINE_bool("list", False, "Only say what is left.", flag_values=options)
    try:
        overrides = parse_with_config(args[name in STUDIES :], options, **_FLAGS, **ADDRESS)
    except HelpWanted as flags_help:
        raise HelpWanted(f"lamer study {'|'.join(STUDIES)}\n{flags_help}") from None
    study = STUDIES[name]
    for key in overrides.keys() & {"seed", "method"}:
        raise LamerError(f"A study sets {key} itself. Use --{key}s.")
    config = given_config(options, overrides)
    if config.method != "lamer":
        raise LamerError(f"{options.config} sets method. Remove that, and use --methods.")
    if not config.eval.every:
        raise LamerError("A study compares evaluations. Set eval.every above 0.")
    if config.eval.memory != "own":
        raise LamerError("The study memory sets eval.memory itself. Remove that key.")

    seeds = _items("seeds", options.seeds) or list(map(str, study.seeds))
    if not all(seed.isascii() and seed.isdecimal() and len(seed) <= 10 for seed in seeds):
        raise LamerError(f"--seeds={options.seeds} is not a list of seeds. Write it like 0,1,2.")
    methods = _items("methods", options.methods) or study.methods
    if unknown := [method for method in methods if method not in METHODS]:
        raise LamerError(f"Unknown method {unknown[0]!r}. Choose from {', '.join(METHODS)}.")
    if study.lamer_only and list(methods) != ["lamer"]:
        raise LamerError(f"The study {name} varies lamer alone. Remove --methods.")
    if options.tuned and name == "tune":
        raise LamerError("The study tune starts from the config's settings. Remove --tuned.")
    tuned = load_by_method(options.tuned) if options.tuned else {}
    out = Workdir(options.out or Path("studies", Path(options.config).stem)).path
    if out.exists() and (not out.is_dir() or (out / "config.yaml").exists()):
        raise LamerError(f"{out} is a file or a run's workdir. Give --out a folder for studies.")

    join(config, options)
    from lamer_jax.studies.plan import Setup
    from lamer_jax.studies.runner import run_study

    setup = Setup(options.config, overrides, tuned, str(out))
    run_study(name, setup, methods, list(dict.fromkeys(map(int, seeds))), options.list)


def _items(flag: str, text: str | None) -> list[str]:
    items = [item.strip() for item in (text or "").split(",") if item.strip()]
    if text is not None and not items:
        raise LamerError(f"--{flag} is empty. List some with commas between them, or remove it.")
    return list(dict.fromkeys(items))
