"""Our errors. Every message names the cause and the next step."""


class CkptscopeError(Exception):
    """The base of everything that ckptscope raises on purpose."""

    # More to copy into a report, such as the traceback from another process.
    details = ""


class UsageError(CkptscopeError):
    """An argument makes no sense, whatever the file holds."""


class Cancelled(CkptscopeError):
    """The job's cancel token was set."""

    def __init__(self, message: str = "Cancelled.") -> None:
        super().__init__(message)


class DestinationExists(CkptscopeError):
    """Saving would replace something, and that was not confirmed."""


class AccessRefused(CkptscopeError):
    """A server would not hand a file over. Some answer so for a file that they lack."""


class Disconnected(CkptscopeError):
    """The process that runs the service has gone."""


class Unreadable(CkptscopeError):
    """A file cannot be read. `code` is the finding that `check` reports for it."""

    def __init__(self, message: str, code: str = "not-a-checkpoint") -> None:
        super().__init__(message)
        self.code = code


def damaged(cause: str) -> Unreadable:
    return Unreadable(f"The file is damaged ({cause}); copy or download it again.", "corrupt")


def cut_short(cause: str) -> Unreadable:
    return Unreadable(f"The file is cut short ({cause}); copy or download it again.", "truncated")


def changed(location: str) -> CkptscopeError:
    return CkptscopeError(f"{location} changed while it was open; wait until it is fully written, then open it again.")


def over_limit(what: str) -> Unreadable:
    return Unreadable(
        f"The file is past a limit ({what}), so it is probably damaged or crafted; get a fresh copy.", "corrupt"
    )


def unexpected(error: BaseException) -> str:
    return (
        f"ckptscope hit a bug ({type(error).__name__}: {str(error)[:200]}); your files are unchanged. Please report it."
    )


def reason(error: OSError) -> str:
    """The system's words for a failure, to go inside a sentence."""
    return (error.strerror or str(error) or type(error).__name__).lower()
