"""The exceptions of worker tasks. This module is importable even if TensorFlow is broken, and on Python 2.7."""


class InvalidInputError(Exception):
    """The user's input is invalid. The message is displayed unchanged, so it must include the remedy."""


class CheckFailedError(Exception):
    """TensorFlow returned an incorrect result."""


class CheckSkipped(Exception):
    """The check does not apply to this TensorFlow version or build."""


def get_error_text(error):  # type: (Exception) -> str
    """Return the message of `error`. For TensorFlow's OpError, that omits the traceback of the op's creation."""
    return str(getattr(error, "message", None) or error).strip()
