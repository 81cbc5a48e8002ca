"""The one error that users see without a traceback."""


class ClawError(Exception):
    """Something that the user can mend. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
