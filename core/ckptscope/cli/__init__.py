"""The command line. Each public module of this package is a command, and exposes it as `command`."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ckptscope.base import system
from ckptscope.base.errors import Cancelled, CkptscopeError, UsageError, raise_if_exhausted, unexpected
from ckptscope.base.resources import guarded
from ckptscope.base.system import STOP_PARSING
from ckptscope.base.text import printable
from ckptscope.cli._failures import report_failure
from ckptscope.cli._streams import prepare_streams


def open_window(files: Sequence[str], python: str | None) -> int:
    try:
        # By name: the core never depends on the window.
        return int(importlib.import_module("ckptscope_gui.app").main(files, python))
    except ImportError as error:
        raise_if_exhausted(error)
        python3 = "python" if system.WINDOWS else "python3"
        raise CkptscopeError(
            f"The window cannot start ({error}); run `{python3} packaging/bootstrap.py app` to see to Qt's "
            "libraries, or use the commands in `ckptscope --help`."
        ) from None


def _dispatch(arguments: list[str]) -> int:
    """A bare `ckptscope [FILE]...` has nothing to parse, and the window opens sooner without click."""
    if arguments == ["serve"]:  # The window waits for this too.
        from ckptscope.service.server import serve_and_exit

        serve_and_exit()
    is_bare = not any(word.isalpha() or word.startswith("-") or "*" in word or "?" in word for word in arguments)
    if is_bare and "_CKPTSCOPE_COMPLETE" not in os.environ:
        return open_window(arguments, None)
    if _is_plain_info(arguments):
        return _info(arguments[1], as_json="--json" in arguments)
    from ckptscope.cli._group import run_command

    return run_command()


def _is_plain_info(arguments: list[str]) -> bool:
    """`info FILE [--json]` has nothing to parse either, and scripts run it on many files."""
    match arguments:
        case ["info", file] | ["info", file, "--json"]:
            return not file.startswith("-") and os.path.exists(file)
    return False


def _info(file: str, *, as_json: bool) -> int:
    gc.disable()  # Before the imports, whose objects all live to the end.
    from ckptscope.cli._listing import print_info

    try:
        print_info(file, alone=False, as_json=as_json)
        sys.stdout.flush()
    except BrokenPipeError:
        # As click does for `| head`: no message, now or when Python flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _run() -> int:
    failure: BaseException
    try:
        with guarded():
            return _dispatch(sys.argv[1:])
    except (KeyboardInterrupt, Cancelled):
        failure = Cancelled("Cancelled; nothing was changed.")
        message = str(failure)
    except CkptscopeError as error:
        failure, message = error, str(error)
    except Exception as error:
        if os.environ.get("CKPTSCOPE_DEBUG"):
            raise
        failure, message = error, f"{unexpected(error)} CKPTSCOPE_DEBUG=1 shows the details."
    report_failure(failure)
    print(f"ckptscope: {printable(message)}", file=sys.stderr)
    return 2 if isinstance(failure, UsageError) else 1


def main() -> NoReturn:
    # As an exception, so that temporary files and workers are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # So is a closed terminal or a dropped ssh connection, except under nohup.
    if (hang_up := getattr(signal, "SIGHUP", None)) and signal.getsignal(hang_up) == signal.SIG_DFL:
        signal.signal(hang_up, signal.default_int_handler)
    prepare_streams()
    if sys.argv[1:2] == [STOP_PARSING]:
        del sys.argv[1]
    sys.exit(_run())
