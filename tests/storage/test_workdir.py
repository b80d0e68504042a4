"""A workdir in a bucket, and in a project that has moved."""

import io
import pathlib
import types

import pytest
from etils.epath import backend

from lamer_jax import LamerError, Transcript, load_config
from lamer_jax.storage.workdir import Workdir


@pytest.fixture
def bucket(monkeypatch):
    """Puts objects in memory behind every gs:// path: no folders, no appending, no renaming."""
    objects = {}

    class Upload(io.BytesIO):
        def __exit__(self, *_):
            objects[self.path] = self.getvalue()

    def open_object(path, mode):
        if mode == "wb":
            upload = Upload()
            upload.path = path
            return upload
        assert mode == "rb"
        if path not in objects:
            raise FileNotFoundError(path)
        return io.BytesIO(objects[path])

    def names(path):
        return {key[len(path) + 1 :].split("/")[0] for key in objects if key.startswith(f"{path}/")}

    store = types.SimpleNamespace(
        open=open_object,
        exists=lambda path: path in objects or bool(names(path)),
        isdir=lambda path: bool(names(path)),
        listdir=names,
        glob=lambda pattern: [key for key in objects if key.startswith(pattern.split("*")[0])],
        stat=lambda path: types.SimpleNamespace(length=len(objects[path])),
        remove=objects.pop,
        mkdir=lambda *_, **__: None,
        makedirs=lambda *_, **__: None,
    )
    mine = property(lambda path: store if str(path).startswith("gs://") else backend.os_backend)
    monkeypatch.setattr("etils.epath.gpath._GPath._backend", mine)
    return store, objects


def test_a_bucket_holds_a_workdirs_files(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, (store, objects) = load_config("minesweeper_tiny"), bucket
    run = Workdir("gs://mock/run")
    run.check(config)
    with run.claim(config, {"levels": "a"}):
        for step in range(3):
            run.log({"step": step})
            run.write_trials(step, "train", [Transcript("é", "train", step, 1, 1, ())])
        stamp = run.stamp()
        run.rewind(1)
        assert stamp != run.stamp()
    assert objects["gs://mock/run/metrics.jsonl"] == b'{"step": 0}\n{"step": 1}\n'
    assert len(store.listdir("gs://mock/run/trials")) == 4 and run.transcripts(1)[0].env == "é"
    assert run.config() == load_config("gs://mock/run/config.yaml") == config
    assert str(run.checkpoints) == "gs://mock/run/checkpoints" and not list(tmp_path.iterdir())
    with pytest.raises(LamerError, match="different experiment"):
        run.check(load_config("sokoban_tiny"))
    with pytest.raises(LamerError, match="as a string"):
        Workdir(pathlib.Path("gs://mock/run"))
    store.exists = lambda _: __import__("no_such_library")
    with pytest.raises(LamerError, match="Install the extra `gcs`"):
        Workdir("gs://mock/run")


def test_a_moved_project_finds_its_levels_and_still_checks_them(tmp_path):
    (old := tmp_path / "old" / "data").mkdir(parents=True)
    (old / "my.xsb").write_text("#####\n#@$.#\n#####")
    config = load_config("sokoban_tiny", {"env.levels": old / "my.xsb"})
    with Workdir(tmp_path / "old/runs/a").claim(config, {"levels": "these"}):
        pass
    new = (tmp_path / "old").rename(tmp_path / "new")
    workdir, moved = (
        Workdir(new / "runs/a"),
        load_config("sokoban_tiny", {"env.levels": new / "data/my.xsb"}),
    )
    assert workdir.config() == load_config(new / "runs/a/config.yaml") == moved
    workdir.check_content(moved, {"levels": "these"})
    with pytest.raises(LamerError, match="holds other levels"):
        workdir.check_content(moved, {"levels": "others"})
