import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from unittest import mock

import pytest
import torch

import ckptscope
from ckptscope.base import system
from ckptscope.base.errors import DestinationExists
from ckptscope.saving.remap import remap
from support import files, systems, troubles


@pytest.fixture(params=["windows"] if systems.ON_WINDOWS else ["linux", "macos", "windows"])
def platform(request, monkeypatch):
    """Takes the fallbacks that other systems use."""
    monkeypatch.setattr(system, "LINUX", request.param == "linux" and system.LINUX)
    if request.param == "windows":
        systems.act_as_windows(monkeypatch)


@pytest.fixture(params=[ckptscope.remap, ckptscope.export])
def save(request, platform):
    return request.param


@pytest.fixture
def source(tmp_path):
    return files.save(files.big_weights(2), tmp_path / "source.pth", "cuda:0")


@pytest.fixture
def untouched(tmp_path, source):
    """An existing destination. Afterwards, the folder must be exactly as it was."""
    destination = files.write(tmp_path / "old.pth", b"precious")
    yield destination
    assert destination.read_bytes() == b"precious"
    assert sorted(os.listdir(tmp_path)) == ["old.pth", "source.pth"]


def midway(action):
    return lambda progress: action() if progress.label.startswith("Writing") else None


def test_nothing_is_replaced_unasked(save, source, untouched):
    for destination in (untouched, source):
        with pytest.raises(DestinationExists):
            save(source, destination, to="cpu")


def test_a_name_taken_meanwhile_is_not_replaced(save, source, tmp_path):
    with pytest.raises(DestinationExists):
        save(source, tmp_path / "new", to="cpu", progress=midway(lambda: files.write(tmp_path / "new", b"theirs")))
    assert (tmp_path / "new").read_bytes() == b"theirs"


@systems.not_on_windows("files there have no modes")
def test_in_place_keeps_the_mode_and_the_link(save, source, tmp_path):
    source.chmod(0o640)
    (link := tmp_path / "link").symlink_to(source)
    save(link, link, to="cpu", force=True)
    files.assert_same(torch.load(source), files.big_weights(2))
    assert (stat.S_IMODE(source.stat().st_mode), link.is_symlink(), len(os.listdir(tmp_path))) == (0o640, True, 2)


def test_cancel(save, source, untouched):
    token = ckptscope.CancelToken()
    with pytest.raises(ckptscope.Cancelled):
        save(source, untouched, to="cpu", force=True, progress=midway(token.cancel), cancel=token)


@pytest.mark.parametrize("change", [lambda path: os.utime(path, (1, 1)), lambda path: os.truncate(path, 5000)])
def test_a_source_that_changes(save, source, untouched, change):
    with pytest.raises(ckptscope.CkptscopeError, match="changed"):
        save(source, untouched, to="cpu", force=True, progress=midway(lambda: change(source)))


def test_too_little_room_is_noticed_first(save, source, untouched):
    with (
        mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=1000)),
        pytest.raises(ckptscope.CkptscopeError, match="1000 B free"),
    ):
        save(source, untouched, to="cpu", force=True)


@pytest.mark.parametrize(("call", "code"), [("write", errno.ENOSPC), ("fsync", errno.EIO), ("replace", errno.EROFS)])
def test_a_failing_disk(save, source, untouched, call, code):
    with (
        mock.patch.object(os, call, side_effect=OSError(code, os.strerror(code))),
        pytest.raises(ckptscope.CkptscopeError, match=os.strerror(code).lower()),
    ):
        save(source, untouched, to="cpu", force=True)


def test_a_copy_that_fails_its_check_is_not_kept(source, untouched):
    with (
        mock.patch("ckptscope.saving.retagging.retag", lambda document, *_: [document.data]),
        pytest.raises(ckptscope.CkptscopeError, match="failed its check"),
    ):
        ckptscope.remap(source, untouched, to="cpu", force=True)


@pytest.mark.parametrize("name", ["absent/out.pth", ".", "/dev/null"])
def test_destinations_that_cannot_be_files(source, untouched, tmp_path, name):
    with pytest.raises(ckptscope.CkptscopeError, match=r"Cannot write|folder or a device"):
        ckptscope.remap(source, tmp_path / name, to="cpu", force=True)


@pytest.mark.skipif(not system.LINUX, reason="elsewhere a temporary file remains")
def test_kill_9(source, untouched):
    code = (
        "import os, sys, ckptscope\n"
        "ckptscope.remap(*sys.argv[1:], to='cpu', force=True, progress=lambda p: p.done and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", code, source, untouched]).returncode == -signal.SIGKILL


def test_a_sharded_folder_is_replaced_whole(platform, tmp_path):
    folder = files.sharded(tmp_path / "model", files.weights(), tag="cuda:0")
    ckptscope.remap(folder, folder, to="cpu", force=True)
    assert {tag for shard in folder.glob("*.bin") for tag in files.tags_of(shard)} == {"cpu"}
    assert os.listdir(tmp_path) == ["model"]


def test_the_loader_has_fallbacks(platform, source):
    system.evict(str(source))
    files.assert_same(ckptscope.load(source, "cpu"), files.big_weights(2))


@pytest.mark.parametrize("when", ["before", "midway"])
def test_a_newer_checkpoint_under_the_same_name_is_never_replaced(source, tmp_path, when):
    def trainer_saves():
        os.replace(files.write(tmp_path / "partial", b"epoch 2"), source)

    with ckptscope.open(source) as checkpoint, pytest.raises(ckptscope.CkptscopeError, match="changed while"):
        if when == "before":
            trainer_saves()
        remap(checkpoint, source, "cpu", None, ckptscope.Job(midway(trainer_saves)), force=True)
    assert source.read_bytes() == b"epoch 2"


def test_a_destination_that_is_rewritten_meanwhile_is_kept(save, source, tmp_path):
    destination = files.write(tmp_path / "old", b"old")
    with pytest.raises(ckptscope.CkptscopeError, match="meanwhile"):
        save(source, destination, to="cpu", force=True, progress=midway(lambda: destination.write_bytes(b"theirs")))
    assert destination.read_bytes() == b"theirs"


def test_an_unpacked_source_that_changes(tmp_path):
    folder = troubles.unpacked(tmp_path / "folder")
    with pytest.raises(ckptscope.CkptscopeError, match="changed while"):
        ckptscope.remap(folder, tmp_path / "out", "cpu", progress=midway(lambda: os.utime(folder / "data/0", (1, 1))))


def test_a_copy_in_doubt_does_not_replace_its_original(tmp_path):
    path = files.save({"w": torch.tensor([1e6])}, tmp_path / "f")
    with pytest.raises(ckptscope.CkptscopeError, match=r"Overflow.*original was kept"):
        ckptscope.export(path, path, dtype="float16", force=True)
    assert torch.load(path)["w"].item() == 1e6


def test_a_damaged_pickle_does_not_get_a_fresh_crc_in_silence(save, tmp_path):
    path = files.write(tmp_path / "f", files.to_bytes({"epoch": torch.ones(1)}, "cuda:0").replace(b"epoch", b"epocH"))
    (note,) = save(path, tmp_path / "out", to="cpu").notes
    assert (note.is_warning, note.keys) == (True, ("data.pkl",))
