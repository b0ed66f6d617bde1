"""An open checkpoint is in nobody's way, though Windows renames nothing over an open file."""

import json
import os
import stat
import threading
import time

import pytest
import torch

import ckptscope
from ckptscope.base import system
from ckptscope.base.jobs import Job
from ckptscope.model import pretrained
from ckptscope.runs import scalars
from ckptscope.saving import renames
from ckptscope.service import requests
from ckptscope.service.local import LocalService
from ckptscope.storage.sources import FileSource, lies_in
from support import files, systems, troubles

NEWER = {"w": torch.ones(3)}
TRAINERS = {
    "renames over it": lambda path: os.replace(files.save(NEWER, path.with_name("partial")), path),
    "overwrites it": lambda path: torch.save(NEWER, path),
    "renames it": lambda path: os.rename(path, path.with_name("older.pth")),
    "deletes it": os.unlink,
}


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    systems.act_as_windows(monkeypatch)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(renames, "_WAITS", (0,))


@pytest.fixture
def last(tmp_path):
    return files.save(files.weights(), tmp_path / "last.pth", "cuda:0")


@pytest.fixture
def shards(tmp_path):
    return files.sharded(tmp_path / "model", files.weights(), tag="cuda:0")


@pytest.fixture(params=[ckptscope.remap, ckptscope.export])
def save(request):
    return request.param


def read_all(checkpoint):
    return [checkpoint[tensor.name].numpy() for tensor in checkpoint.tensors]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_is_not_stopped_and_its_change_is_noticed(last, trainer):
    with ckptscope.open(last) as checkpoint:
        read_all(checkpoint)
        TRAINERS[trainer](last)
        with pytest.raises(ckptscope.CkptscopeError) as caught:
            read_all(checkpoint)
    assert caught.value.code == "changed"


def test_nor_by_a_file_in_the_service(last):
    service = LocalService()
    handle = service.call(requests.Open(str(last)), Job()).handle
    service.call(requests.Remap(handle, str(last.with_name("copy.pth")), "cpu"), Job())
    TRAINERS["renames over it"](last)
    files.assert_same(torch.load(last), NEWER)


def test_nor_while_a_copy_is_being_written(save, tmp_path):
    last, replaced = files.save(files.big_weights(2), tmp_path / "last.pth", "cuda:0"), []

    def trainer(progress):
        if progress.label.startswith("Writing") and progress.done and not replaced:
            TRAINERS["renames over it"](last)
            replaced.append(last)

    with pytest.raises(ckptscope.CkptscopeError, match="changed while"):
        save(last, tmp_path / "copy.pth", to="cpu", progress=trainer)
    assert os.listdir(tmp_path) == ["last.pth"]


@systems.needs_windows
@pytest.mark.parametrize("trainer", ["overwrites it", "renames it", "deletes it"])
def test_nor_in_the_middle_of_a_read(last, trainer):
    before, source = last.read_bytes(), FileSource(str(last))
    with source.held():
        TRAINERS[trainer](last)
    assert not last.exists() or last.read_bytes() != before


@pytest.mark.parametrize("read", [scalars.of_trainer_state, pretrained._read_config])
def test_nor_while_the_json_beside_a_checkpoint_is_parsed(tmp_path, monkeypatch, read):
    path, parse = files.write(tmp_path / "state.json", b'{"global_step": 3}'), json.loads

    def parse_while_saving(text, **options):
        os.replace(files.write(tmp_path / "partial", b"{}"), path)
        return parse(text, **options)

    monkeypatch.setattr(json, "loads", parse_while_saving)
    assert read(str(path))["global_step"] == 3
    assert path.read_bytes() == b"{}"


@pytest.mark.parametrize("make", [troubles.unpacked, lambda folder: files.sharded(folder, files.weights())])
def test_an_open_folder_can_be_moved(tmp_path, make):
    folder = make(tmp_path / "folder")
    with ckptscope.open(folder) as checkpoint:
        read_all(checkpoint)
        os.rename(folder, tmp_path / "moved")
    assert not folder.exists()


def test_a_file_is_saved_in_place_while_it_is_open(save, last):
    with ckptscope.open(last) as checkpoint, ckptscope.open(last) as in_another_tab:
        read_all(in_another_tab)
        save(checkpoint, last, to="cpu", force=True)
    files.assert_same(torch.load(last), files.weights())
    assert os.listdir(last.parent) == ["last.pth"]


def test_a_folder_is_saved_in_place_while_it_is_open(shards):
    (shards / "config.json").chmod(stat.S_IREAD)
    with ckptscope.open(shards) as checkpoint:
        read_all(checkpoint)
        ckptscope.remap(checkpoint, shards, "cpu", force=True, verify=True)
    assert set(files.devices_of(shards).values()) == {"cpu"}
    assert os.listdir(shards.parent) == ["model"]


def test_a_thread_that_keeps_reading_gives_way(save, last):
    source, reading, codes = FileSource(str(last)), threading.Event(), []

    def scan():
        try:
            while True:
                with source.held():
                    reading.set()
                    time.sleep(0.05)
        except ckptscope.CkptscopeError as error:
            codes.append(error.code)

    (scanner := threading.Thread(target=scan, daemon=True)).start()
    reading.wait()
    save(last, last, to="cpu", force=True)
    scanner.join()
    assert codes == ["changed"]


def test_a_file_that_another_program_holds_is_named(save, last, impatient):
    before = last.read_bytes()
    with open(last, "rb"), pytest.raises(ckptscope.CkptscopeError, match=r"Another program has .*last\.pth") as caught:
        save(last, last, to="cpu", force=True)
    assert caught.value.code == "in-use"
    assert last.read_bytes() == before
    assert os.listdir(last.parent) == ["last.pth"]


def test_a_held_file_in_a_folder_is_named(shards, impatient, monkeypatch):
    rename = os.rename

    def as_ntfs_does(old, new):
        # Wine moves a folder whatever is open inside it.
        if os.path.samefile(old, shards):
            raise PermissionError("Access is denied")
        rename(old, new)

    monkeypatch.setattr(os, "rename", as_ntfs_does)
    with open(shards / "config.json"), pytest.raises(ckptscope.CkptscopeError, match=r"has .*config\.json open"):
        ckptscope.remap(shards, shards, "cpu", force=True)
    assert set(files.devices_of(shards).values()) == {"cuda:0"}
    assert os.listdir(shards.parent) == ["model"]


def test_a_passing_holder_is_waited_for(last, monkeypatch):
    with open(last, "rb") as scanner:
        monkeypatch.setattr(time, "sleep", lambda seconds: scanner.close())
        ckptscope.remap(last, last, "cpu", force=True)
    assert set(files.tags_of(last)) == {"cpu"}


def test_what_a_holder_writes_during_the_wait_is_kept(last, monkeypatch):
    with open(last, "ab") as trainer:

        def finish(seconds):
            trainer.write(b"epoch 2")
            trainer.close()

        monkeypatch.setattr(time, "sleep", finish)
        with pytest.raises(ckptscope.CkptscopeError, match="meanwhile"):
            ckptscope.remap(last, last, "cpu", force=True)
    assert last.read_bytes().endswith(b"epoch 2")


def test_a_lack_of_rights_is_not_blamed_on_a_program(last, impatient, monkeypatch):
    def refuse(old, new):
        raise PermissionError("Access is denied")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(ckptscope.CkptscopeError, match=r"Cannot write .*access is denied"):
        ckptscope.remap(last, last, "cpu", force=True)


def test_a_read_only_file_is_called_so(last):
    last.chmod(stat.S_IREAD)
    with pytest.raises(ckptscope.CkptscopeError, match="read-only"):
        ckptscope.remap(last, last, "cpu", force=True)


@pytest.mark.parametrize("name", ["last.pth:cpu", "model-cuda:0.pth", "what?.pth"])
def test_a_name_that_windows_cannot_have_is_refused(last, name):
    with pytest.raises(ckptscope.UsageError, match="cannot have"):
        ckptscope.remap(last, os.path.join(last.parent, name), "cpu")


def test_a_read_starts_where_it_is_told_and_stops_at_the_end(tmp_path):
    fd, buffer = system.open_for_reading(str(files.write(tmp_path / "重み", b"ab\r\n\x1acd"))), bytearray(8)
    counts = [system.read_into(fd, offset, memoryview(buffer)) for offset in (2, 7, 1 << 32)]
    os.close(fd)
    assert counts == [5, 0, 0]
    assert buffer[:5] == b"\r\n\x1acd"


def test_a_file_lies_in_its_drive(last):
    assert lies_in(str(last), last.anchor)
    assert not lies_in(str(last), str(last.with_name("last")))
