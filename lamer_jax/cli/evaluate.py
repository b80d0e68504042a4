"""`lamer eval`: whose turns are scored."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from absl import flags

import lamer_jax
from lamer_jax import console
from lamer_jax.cli.options import RUN, config_or_run, join, with_step
from lamer_jax.config import Config
from lamer_jax.config.flags import ADDRESS, parse_with_config
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import essentials

_SERVER = {
    "endpoint": "An OpenAI-compatible server, in place of our sampler: http://localhost:8000/v1.",
    "served_model": "The model's name there.",
    "request": "JSON fields to add to each request; null removes one.",
    "log": "A folder for its replies, trials and metrics. By default one in evals/.",
}


def run(args: Sequence[str]) -> None:
    options, player = with_step(), "A scripted player, in place of a model."
    same = "Use the replies in --log without checking that the server repeats them."
    flags.DEFINE_bool("same_policy", False, same, flag_values=options)
    own = {"workdir": RUN, "out": "A new Parquet file for all trials.", "player": player}
    overrides = parse_with_config(args, options, **own, **_SERVER, **ADDRESS)
    config = config_or_run(options, overrides, credited=options.out is not None)
    served = any(getattr(options, name) is not None for name in _SERVER)
    if options.player is not None and served:
        raise LamerError("Give --player or --endpoint.")
    if options.player is not None or served:
        with console.output_diverted():
            row = (_served if served else _scripted)(config, options)
        print(json.dumps(row))
        if row["eval/pass@1"] is None:
            raise LamerError("There is no score. The same command asks for the missing replies.")
        return
    join(config, options)
    with console.output_diverted():
        row = lamer_jax.evaluate(config, options.workdir, options.step, out=options.out)
    from lamer_jax.distributed import hosts

    hosts.show(json.dumps(row))


def _scripted(config: Config, options: flags.FlagValues) -> dict[str, Any]:
    if options.step is not None:
        raise LamerError("A scripted player has no checkpoints. Give --player or --step.")
    if options.out is not None:
        raise LamerError("A scripted player's steps are not recorded. Give --player or --out.")
    from lamer_jax.tools.scripted import evaluate_player

    return evaluate_player(config, options.player)


def _served(config: Config, options: flags.FlagValues) -> dict[str, Any]:
    if not options.endpoint or not options.served_model:
        raise LamerError("Give both --endpoint, a URL, and --served-model, the name there.")
    try:
        request = {**json.loads(options.request or "{}")}
    except (ValueError, TypeError):
        raise LamerError("""--request takes a JSON object, like '{"top_k": null}'.""") from None
    policy = lamer_jax.Endpoint(options.endpoint, options.served_model, request)
    what = json.dumps([options.served_model, request, essentials(config)], sort_keys=True)
    name = "-".join(re.findall(r"[A-Za-z0-9]+", options.served_model))[-60:]
    log = options.log or f"evals/{name}-{hashlib.sha256(what.encode()).hexdigest()[:8]}"
    console.say(f"Replies, trials and metrics go to {log}.")
    return lamer_jax.evaluate(
        config,
        options.workdir,
        options.step,
        policy=policy,
        log=log,
        out=options.out,
        same_policy=options.same_policy,
    )
