"""Models on the bus."""

import io
import zipfile

import pytest

from oddflow.errors import ModelError
from oddflow.models import folder
from oddflow.service.bus.archive import Parcel
from oddflow.service.bus.choice import SETTING, Choice, newest_choice
from oddflow.service.bus.registry import Catalogue
from tests.service.processes import wait_until


@pytest.fixture(scope="module")
def parcel(trained_model):
    return Parcel.read(trained_model)


def test_a_model_crosses_the_bus_and_is_an_ordinary_folder_again(bus, parcel, tmp_path):
    Catalogue(bus).keep([parcel])
    Catalogue(bus).fetch(parcel.card.id).write(tmp_path)
    assert folder.read(tmp_path)[0] == parcel.card


def test_other_files_in_the_folder_stay_behind(parcel, tmp_path):
    parcel.write(tmp_path)
    for name in ("notes.txt", "freeup-00000000.onnx"):
        (tmp_path / name).write_text("private")
    assert Parcel.read(tmp_path).data == parcel.data


def test_asking_often_reads_the_bus_seldom(bus, parcel):
    reads, read = [], bus.setting
    bus.setting = lambda name: reads.append(name) or read(name)
    catalogue, model = Catalogue(bus), parcel.card.id
    assert not any(catalogue.contents(name) for name in [model, "no ID"] * 500)
    assert len(reads) < 20
    Catalogue(bus).keep([parcel])
    contents = wait_until(lambda: catalogue.contents(model))
    reads.clear()
    assert catalogue.contents(model) is contents and not reads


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
        lambda data: Parcel.read(folder.STARTER).data,
    ],
)
def test_a_damaged_copy_is_refused_and_a_good_one_takes_its_place(bus, parcel, spoil):
    holder, reader, model = Catalogue(bus), Catalogue(bus), parcel.card.id
    holder.keep([parcel])
    bus.set_setting(f"model:{model}", spoil(parcel.data))
    with pytest.raises(ModelError, match=model):
        reader.fetch(model)
    holder.keep([parcel])
    assert reader.fetch(model).card == parcel.card


def test_only_what_nobody_needs_is_deleted(make_bus, parcel):
    bus = make_bus(lease=0.05)
    catalogue, starter = Catalogue(bus), Parcel.read(folder.STARTER)
    catalogue.keep([parcel, starter])
    catalogue.sweep([parcel.card.id])
    assert catalogue.fetch(starter.card.id)
    wait_until(lambda: catalogue.sweep([parcel.card.id]) or not catalogue.fetch(starter.card.id))
    assert catalogue.fetch(parcel.card.id)


def test_a_choice_whose_name_is_no_id_is_replaced(bus):
    bus.set_setting(SETTING, b'{"changed_ns": 9, "current": {"id": "../x", "source": "given"}}')
    assert newest_choice(bus, Choice(changed_ns=1)) == newest_choice(bus, None)
    assert newest_choice(bus, None).changed_ns == 1
