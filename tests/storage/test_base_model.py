"""A run stays with the base model and the chat template that it was trained with."""

import json
import shutil

import pytest

from lamer_jax import LamerError, Run, export, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.model import files
from lamer_jax.runtime.startup import digests
from lamer_jax.storage import base_model
from lamer_jax.storage.workdir import Workdir
from tests.helpers.small_model import TEMPLATE, english_config


def test_a_model_that_is_gone_is_not_mistaken_for_a_folder_of_its_name(small_folder, tmp_path):
    folder = shutil.copytree(small_folder, tmp_path / "disk" / "mine")
    config, workdir = english_config(folder), Workdir(tmp_path / "runs" / "mine")
    (folder / "model.safetensors").unlink()  # A run that has trained all weights can do without.
    with workdir.claim(config, digests(assemble(config))):
        shutil.rmtree(folder)
    (tmp_path / "mine").mkdir()
    assert workdir.config() == config


def test_a_run_stays_with_its_commit_on_the_hub(small_folder, tmp_path, monkeypatch):
    commits = {name: shutil.copytree(small_folder, tmp_path / name) for name in ("old", "new")}
    (commits["new"] / "chat_template.jinja").write_text(f"NEW {TEMPLATE}")
    main_branch = ["old"]

    def hub(name, revision, allow_patterns):
        return commits[revision]

    def one_file(name, file, revision):
        return commits[revision or main_branch[0]] / file

    monkeypatch.setattr(files.huggingface_hub, "hf_hub_download", one_file)
    monkeypatch.setattr(files.huggingface_hub, "snapshot_download", hub)
    config, workdir = english_config("someone/model"), Workdir(tmp_path / "run")
    first = assemble(config)
    with workdir.claim(config, digests(first)):
        workdir.keep_base_model(first.model.source.files.small())
    main_branch[0] = "new"
    assert workdir.changed(digests(assemble(config))) == {"revision", "tokenizer"}
    with base_model.kept(workdir, config.model) as kept:
        assert kept.weights() == [commits["old"] / "model.safetensors"]
        assert not workdir.changed(digests(assemble(config, files=kept)))
    pinned = assemble(english_config("someone/model", {"model.revision": "old"}))
    assert digests(pinned) == workdir.digests() and workdir.digests()["revision"] == "old"
    workdir.check_content(pinned.config, digests(pinned))
    with pytest.raises(LamerError, match=r"model\.revision is old there, not new"):
        workdir.check_content(english_config("someone/model", {"model.revision": "new"}), {})
    with pytest.raises(LamerError, match="no effect on the folder"):
        assemble(english_config(small_folder, {"model.revision": "old"}))


@pytest.mark.slow
def test_a_run_and_its_export_keep_the_template_of_training(small_folder, tmp_path, capsys):
    folder = shutil.copytree(small_folder, tmp_path / "model")
    settings = {"train.steps": 1, "eval.tasks": 2, "trial.attempts": 1, "trial.turns": 1}
    train(english_config(folder, settings), tmp_path / "run", progress=False)
    (folder / "chat_template.jinja").write_text(f"NEW {TEMPLATE}")
    with Run.load(tmp_path / "run", progress=False) as run:
        assert run.play().steps[0].prompt.startswith("<|im_start|>user")
    assert "chat template in" in capsys.readouterr().err
    shutil.rmtree(folder)
    export(tmp_path / "run", tmp_path / "out")
    assert not any(b"NEW" in path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert (
        json.loads((tmp_path / "out/tokenizer_config.json").read_text())["chat_template"]
        == TEMPLATE
    )
