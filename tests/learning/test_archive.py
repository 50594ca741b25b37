"""Models on the bus."""

import io
import zipfile

import pytest

from oddflow.errors import ModelError
from oddflow.models import folder
from oddflow.service.bus.archive import Archive, Archives
from oddflow.service.bus.control import SETTING, Control, ControlReader


@pytest.fixture(scope="module")
def packed_model(trained_model):
    return Archive.read(trained_model)


def test_a_model_crosses_the_bus_and_is_an_ordinary_folder_again(bus, packed_model, tmp_path):
    Archives(bus).keep([packed_model])
    Archives(bus).fetch(packed_model.card.id).write(tmp_path)
    assert folder.read(tmp_path)[0] == packed_model.card


def test_other_files_in_the_folder_stay_behind(packed_model, tmp_path):
    packed_model.write(tmp_path)
    for name in ("notes.txt", "freeup-00000000.onnx"):
        (tmp_path / name).write_text("private")
    assert Archive.read(tmp_path).data == packed_model.data


def with_member(data, name, **options):
    packed = io.BytesIO(data)
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr(name, bytes(1000), **options)
    return packed.getvalue()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes(100) + data[5100:],
        lambda data: with_member(data, "../a-00000000.onnx"),
        lambda data: with_member(data, "a-00000000.onnx", compress_type=zipfile.ZIP_DEFLATED),
        lambda data: Archive.read(folder.STARTER).data,
    ],
)
def test_a_damaged_copy_is_refused_and_a_good_one_takes_its_place(bus, packed_model, spoil):
    holder, reader, model = Archives(bus), Archives(bus), packed_model.card.id
    holder.keep([packed_model])
    bus.set_setting(f"model:{model}", spoil(packed_model.data))
    with pytest.raises(ModelError, match=model):
        reader.fetch(model)
    holder.keep([packed_model])
    assert reader.fetch(model).card == packed_model.card


def test_a_model_that_is_no_longer_kept_is_deleted_unless_it_is_spared(bus, packed_model):
    archives, starter = Archives(bus), Archive.read(folder.STARTER)
    archives.keep([packed_model, starter])
    archives.keep([packed_model], spare=[starter.card.id])
    assert archives.fetch(starter.card.id)
    archives.keep([packed_model])
    assert archives.contents(packed_model.card.id) and not archives.contents(starter.card.id)


def test_a_record_that_is_lost_or_names_no_model_id_leaves_the_last_one(bus):
    reader, good = ControlReader(bus), Control(sampled_share=0.5)
    bad = b'{"models": {"current": {"id": "../x", "source": "given"}}}'
    for text in (good.model_dump_json().encode(), None, bad):
        bus.set_setting(SETTING, text)
        assert reader.read() == good
