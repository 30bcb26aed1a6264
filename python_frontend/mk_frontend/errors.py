"""Errors that end the server, and their wording."""


class StartupError(Exception):
    """The server cannot start. The message is one sentence that names the cause."""


def one_sentence(error: Exception, what_failed: str) -> str:
    if isinstance(error, StartupError):
        return str(error)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{what_failed} ({type(error).__name__}: {first_line.rstrip('.')})."
