"""Exceptions with user-facing messages."""


class RankmixError(Exception):
    """An error that the user can fix. The message is one line that names the item and the remedy."""


class SlideError(RankmixError):
    """An error confined to one slide; processing of the others continues."""


class DisplayUnavailableError(RankmixError):
    """No display is available for the viewer. Commands without a window are unaffected."""


class Cancelled(Exception):
    """Raised by a progress callback to stop a job. Finished outputs are kept."""


def format_error(error: BaseException) -> str:
    """Return a single-line, user-facing message for `error`."""
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        return f"{prefix}{error.strerror}. Check the path, its permissions and the free disk space, then try again."
    message = " ".join(str(error).split())
    return message if isinstance(error, RankmixError) else f"{type(error).__name__}: {message}"
