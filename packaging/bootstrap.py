#!/usr/bin/env python3
"""Sets up a fresh clone, then does one thing. Needs only Python 3.11 or newer.

python3 packaging/bootstrap.py app [ARGS]     open the window, or run any ckptscope command
python3 packaging/bootstrap.py test [ARGS]    run the tests; ARGS go to pytest
python3 packaging/bootstrap.py lint           run ruff, mypy and import-linter
python3 packaging/bootstrap.py bundle         build dist/ckptscope, which needs no Python
"""

import ctypes
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
CONSTRAINTS = ROOT / "packaging" / "constraints.txt"

# What Qt loads, and the Debian package that has it.
QT_LIBRARIES = {
    "libglib-2.0.so.0": "libglib2.0-0",
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libfontconfig.so.1": "libfontconfig1",
    "libxkbcommon.so.0": "libxkbcommon0",
    "libdbus-1.so.3": "libdbus-1-3",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
}
# Tests that need one of these skip without it.
TEST_PROGRAMS = {
    "g++": "g++",
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "desktop-file-validate": "desktop-file-utils",
}
PROGRAMS = {"test": TEST_PROGRAMS, "bundle": {"objdump": "binutils"}}


def run(*command: object, cwd: Path | None = None) -> None:
    if status := subprocess.run([str(word) for word in command], cwd=cwd).returncode:
        sys.exit(status)


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def missing_packages(task: str) -> list[str]:
    missing = [package for library, package in QT_LIBRARIES.items() if not can_load(library)]
    if not any(Path("/usr/share/fonts").rglob("*.[ot]t[fc]")):
        missing.append("fonts-dejavu-core")
    if not (BIN / "pip").exists() and not importlib.util.find_spec("ensurepip"):
        missing.append("python3-venv")
    if task == "bundle" and sys.base_prefix == "/usr" and not can_load(f"libpython3.{sys.version_info.minor}.so.1.0"):
        missing.append(f"libpython3.{sys.version_info.minor}")
    search = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin"
    return missing + [
        package for name, package in PROGRAMS.get(task, {}).items() if not shutil.which(name, path=search)
    ]


def install_system_packages(task: str) -> None:
    if sys.platform != "linux" or not (packages := missing_packages(task)):
        return
    if not shutil.which("apt-get"):
        print(f"Install your system's equivalents of these Debian packages: {' '.join(packages)}", file=sys.stderr)
        return
    install = [
        "env",
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "install",
        "-y",
        "--no-install-recommends",
        *packages,
    ]
    commands = [["apt-get", "update"], install]
    if os.geteuid():
        commands = [["sudo", *command] for command in commands]
        print(f"Some system packages are missing. This installs them:\n  {' && '.join(map(shlex.join, commands))}")
        if not sys.stdin.isatty() or input("Run it now? [y/N] ").strip().lower() not in ("y", "yes"):
            return
    # One unreachable source fails the update, although the packages may still be there.
    subprocess.run(commands[0])
    run(*commands[1])


def install_environment(extra: str) -> None:
    recipe = (ROOT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes() + bytes(ROOT)
    stamp = VENV / f"installed-{extra or 'app'}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists():
        return
    print("Setting up .venv; the first time takes a few minutes.", file=sys.stderr)
    if not shutil.which("pip", path=BIN):
        run(sys.executable, "-m", "venv", VENV)
    run(
        BIN / "python",
        "-m",
        "pip",
        "install",
        "--quiet",
        "-c",
        CONSTRAINTS,
        "-e",
        f".[{extra}]" if extra else ".",
        cwd=ROOT,
    )
    run(BIN / "python", "-m", "compileall", "-q", "core", "gui", "resources", cwd=ROOT)
    stamp.touch()


def main(task: str = "", *args: str) -> None:
    if task not in ("app", "test", "lint", "bundle"):
        sys.exit(__doc__)
    if tuple(sys.version_info) < (3, 11):
        sys.exit("ckptscope needs Python 3.11 or newer; run this script with one.")
    install_system_packages(task)
    install_environment("" if task == "app" else task)
    if task == "app":
        run(BIN / "ckptscope", *args)
    elif task == "test":
        run(BIN / "python", "-P", "-m", "pytest", "-n", "auto", "--maxprocesses=4", *args, cwd=ROOT)
    elif task == "lint":
        for tool, *options in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]):
            run(BIN / tool, *options, cwd=ROOT)
    else:
        run(BIN / "pyinstaller", "--noconfirm", "--log-level=WARN", "packaging/ckptscope.spec", cwd=ROOT)
        print(f"Built {ROOT / 'dist' / 'ckptscope'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
