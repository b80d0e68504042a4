"""`lamer eval`: scores a model, a served model or a scripted player."""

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
from lamer_jax.config.comparing import essentials
from lamer_jax.config.flags import ADDRESS, parse_with_config
from lamer_jax.errors import LamerError
from lamer_jax.view.headline import has_score

_FLAGS = {
    "workdir": RUN,
    "out": "A new Parquet file in which to save every trial.",
    "player": "The name of a scripted player to evaluate instead of a model, such as RandomPlayer.",
    "log": (
        "The folder for the trials and metrics of a served model or a scripted player. For a "
        "served model, the default is a folder in evals/."
    ),
}
_SERVER_FLAGS = {
    "endpoint": (
        "The URL of an OpenAI-compatible server that writes the replies instead of the built-in "
        "sampler, such as http://localhost:8000/v1."
    ),
    "served_model": "The name of the model on the server at --endpoint.",
    "request": (
        "A JSON object with fields to add to each request to the server. A field whose value is "
        "null is removed from the request."
    ),
}
_MAX_NAME_LENGTH = 60  # how much of the end of a served model's name its log folder keeps


def run(args: Sequence[str]) -> None:
    """Runs `lamer eval` with the arguments that follow the command's name."""
    options = with_step()
    meaning = (
        "When an evaluation resumes, reuse the replies stored in --log without checking that the "
        "server still gives the same ones."
    )
    flags.DEFINE_bool("same_policy", False, meaning, flag_values=options)
    overrides = parse_with_config(args, options, **_FLAGS, **_SERVER_FLAGS, **ADDRESS)
    config = config_or_run(options, overrides, credited=options.out is not None)
    scripted = options.player is not None
    has_server_flag = any(getattr(options, name) is not None for name in _SERVER_FLAGS)
    served = has_server_flag or options.same_policy or (options.log is not None and not scripted)
    if scripted and served:
        raise LamerError(
            "--player cannot be combined with the flags for a server. Give --player or --endpoint, "
            "but not both."
        )
    if scripted or served:
        evaluate = _evaluate_served if served else _evaluate_scripted
        with console.output_diverted():
            row = evaluate(config, options)
        print(json.dumps(row))
        if not has_score(row):
            raise LamerError(
                "There is no score, because some replies are missing. Run the same command again "
                "to request them."
            )
        return
    join(config, options)
    with console.output_diverted():
        row = lamer_jax.evaluate(config, options.workdir, options.step, out=options.out)
    from lamer_jax.distributed import hosts

    hosts.show(json.dumps(row))


def _evaluate_scripted(config: Config, options: flags.FlagValues) -> dict[str, Any]:
    """Returns the metrics of the scripted player that `--player` names."""
    if options.step is not None:
        raise LamerError("A scripted player has no checkpoints. Give --player or --step.")
    return lamer_jax.evaluate(config, player=options.player, log=options.log, out=options.out)


def _evaluate_served(config: Config, options: flags.FlagValues) -> dict[str, Any]:
    """Returns the metrics of the model that is served at `--endpoint`."""
    if not options.endpoint or not options.served_model:
        raise LamerError(
            "Give both --endpoint, the URL of the server, and --served-model, the name of the "
            "model on that server."
        )
    try:
        request = {**json.loads(options.request or "{}")}
    except (ValueError, TypeError):
        raise LamerError("""--request takes a JSON object, like '{"top_k": null}'.""") from None
    policy = lamer_jax.Endpoint(options.endpoint, options.served_model, request)
    log = options.log or _default_log_folder(options.served_model, request, config)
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


def _default_log_folder(served_model: str, request: dict[str, Any], config: Config) -> str:
    """Returns a folder in evals/ that is the same whenever the same evaluation is repeated."""
    identity = json.dumps([served_model, request, essentials(config)], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()
    name = "-".join(re.findall(r"[A-Za-z0-9]+", served_model))
    return f"evals/{name[-_MAX_NAME_LENGTH:]}-{digest[:8]}"
