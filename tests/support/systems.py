"""Marks for tests that need what only some systems have, and Windows' rules for open files on the others."""

import ctypes
import errno
import os
import sys
import tempfile

import psutil
import pytest

from ckptscope.base import system

ON_WINDOWS = sys.platform == "win32"
UNDER_WINE = ON_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink(folder, link := os.path.join(folder, "link"))
        except OSError:
            return False
        return os.path.islink(link)


def not_on_windows(reason):
    return pytest.mark.skipif(ON_WINDOWS, reason=reason)


needs_windows = pytest.mark.skipif(not ON_WINDOWS, reason="asks Windows itself")
needs_memory_figures = pytest.mark.skipif(UNDER_WINE, reason="Wine gives no true figures of memory or reads")
needs_a_shell = not_on_windows("the stand-in program is a shell script")
needs_limits = not_on_windows("Windows has no setrlimit")
needs_links = pytest.mark.skipif(not _can_link(), reason="this account cannot make symbolic links")


def _open_paths():
    return {file.path for file in psutil.Process().open_files()}


def _refusing_open_files(rename):
    def refusing(old, new):
        for path in _open_paths():
            if any(f"{path}/".startswith(f"{os.path.realpath(name)}/") for name in (old, new)):
                raise PermissionError(errno.EACCES, "Access is denied")
        rename(old, new)

    return refusing


def act_as_windows(monkeypatch):
    """Takes Windows' branches, and refuses to rename what this process has open. On Windows it does nothing."""
    if ON_WINDOWS:
        return
    for name, value in (("WINDOWS", True), ("POSIX", False), ("LINUX", False), ("MACOS", False)):
        monkeypatch.setattr(system, name, value)
    monkeypatch.setattr(system, "is_in_use", lambda path: path in _open_paths())
    monkeypatch.setattr(os, "rename", _refusing_open_files(os.rename))
    monkeypatch.setattr(os, "replace", _refusing_open_files(os.replace))


def is_worker(process):
    """A forked worker has its parent's command line, which names the parent's own parent."""
    try:
        words = process.cmdline()
        if words[-2:-1] == ["--fork-for"]:
            return str(process.ppid()) != words[-1]
        return bool(words) and words[-1].endswith("start.py")
    except psutil.Error:
        return False


def workers():
    return list(filter(is_worker, psutil.Process().children(recursive=True)))
