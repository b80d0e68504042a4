"""Flags that several commands share."""

from absl import flags

from lamer_jax.config import Config
from lamer_jax.config.files import presets
from lamer_jax.config.flags import ADDRESS, with_trust
from lamer_jax.config.loading import check_for_evaluation, load_config
from lamer_jax.distributed import cluster
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir

RUN = "The folder of a run. The run's own config is used unless you give --config."


class _StepParser(flags.ArgumentParser):
    """Parses `--step`, which is a whole number or `best`."""

    def parse(self, argument: str) -> int | str:
        return argument if argument == "best" else flags.IntegerParser().parse(argument)


def with_step() -> flags.FlagValues:
    """Returns new flags with `--step` and `--trust-remote-code`, for reading a checkpoint."""
    options = with_trust(flags.FlagValues())
    meaning = "The step of the checkpoint to load, or `best`. The default is the latest checkpoint."
    flags.DEFINE(_StepParser(), "step", None, meaning, options)
    return options


def given_config(options: flags.FlagValues, overrides: dict[str, str]) -> Config:
    """Returns the config that `--config` and the overrides describe.

    Overrides that name an environment need no `--config`. The other settings are then the paper's.
    """
    if not options.config and not _names_environment(overrides):
        raise LamerError(
            "No config is given. Give --config with a YAML file or one of these presets: "
            f"{', '.join(presets())}."
        )
    trusted = "trust_remote_code" in options and options.trust_remote_code
    return load_config(options.config or None, overrides, trusted)


def _names_environment(overrides: dict[str, str]) -> bool:
    return bool(overrides.keys() & {"env.name", "env.entry", "env.grader"})


def config_or_run(
    options: flags.FlagValues, overrides: dict[str, str], credited: bool = False
) -> Config:
    """Returns the config to evaluate with: that of `--config`, or else that of `--workdir`.

    `credited` says whether the trials are kept with their returns and advantages.
    """
    if not (options.config or options.workdir or _names_environment(overrides)):
        raise LamerError("Give --workdir for a run, or --config for a preset or a YAML file.")
    check_for_evaluation(overrides, bool(options.workdir), credited)
    if options.workdir and not options.config:
        return Workdir(options.workdir).config_here(overrides, options.trust_remote_code)
    if options.workdir:
        Workdir(options.workdir).config()  # Raises an error if the folder holds no readable run.
    return given_config(options, overrides)


def join(config: Config, options: flags.FlagValues) -> bool:
    """Joins the cluster that the flags or the config name, and returns whether there is one."""
    address = cluster.Address.parse(*(getattr(options, name) for name in ADDRESS))
    return cluster.join(config.cluster, address)
