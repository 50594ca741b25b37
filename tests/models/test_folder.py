import json
import shutil

import pytest

from oddflow.errors import ModelError
from oddflow.models import folder


@pytest.fixture
def model(trained_model, tmp_path):
    return shutil.copytree(trained_model, tmp_path / "model")


def names(path):
    return sorted(file.name for file in path.iterdir())


def test_a_model_written_again_is_the_same(model, tmp_path):
    card, contents = folder.read(model)
    folder.write(tmp_path / "new" / "copy", contents)
    assert folder.read(tmp_path / "new" / "copy")[0] == card
    assert names(tmp_path / "new" / "copy") == names(model)
    assert {file.suffix for file in model.iterdir()} == {".json", ".onnx", ".safetensors"}


def test_a_write_that_stops_anywhere_leaves_the_old_model(model, monkeypatch):
    card, new, write = folder.read(model)[0], folder.read(folder.STARTER)[1], folder.replace_file
    for allowed in range(5):
        turns = iter(range(allowed))
        monkeypatch.setattr(folder, "replace_file", lambda *a, t=turns: (next(t), write(*a)))
        with pytest.raises(StopIteration):
            folder.write(model, new)
        assert folder.read(model)[0] == card


def test_a_new_model_replaces_the_old_ones_files_and_no_others(model):
    (model / "notes.txt").write_text("mine")
    folder.write(model, folder.read(folder.STARTER)[1])
    assert names(model) == sorted([*names(folder.STARTER), "notes.txt"])


def test_another_programs_manifest_is_never_overwritten(model, tmp_path):
    (tmp_path / "model.json").write_text('{"layers": 3}')
    with pytest.raises(ModelError, match="not an oddflow model"):
        folder.write(tmp_path, folder.read(model)[1])
    assert (tmp_path / "model.json").read_text() == '{"layers": 3}'


@pytest.mark.parametrize("pattern", ["disenmamba-*", "freeup-*.onnx", "neighbours-*", "*.json"])
def test_a_damaged_or_missing_file_is_named(model, pattern):
    (file,) = model.glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ModelError, match=f"{file.name} is damaged"):
        folder.read(model)
    file.unlink()
    with pytest.raises(ModelError, match=file.name):
        folder.read(model)


def test_the_manifest_may_be_saved_by_an_editor_but_not_changed(model):
    path, card = model / "model.json", folder.read(model)[0]
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert folder.read(model)[0] == card
    manifest = json.loads(path.read_bytes())
    path.write_text(json.dumps(manifest | {"trained_on": {}}))
    with pytest.raises(ModelError, match="checksum"):
        folder.read(model)
    path.write_text(json.dumps(manifest | {"format_version": folder.FORMAT_VERSION + 1}))
    with pytest.raises(ModelError, match="newer oddflow"):
        folder.read(model)


def test_the_starter_is_small_and_holds_no_flows():
    card, contents = folder.read(folder.STARTER)
    assert sum(file.stat().st_size for file in folder.STARTER.iterdir()) < 7_000_000
    assert (contents.neighbours, card.calibrated) == (None, False)
