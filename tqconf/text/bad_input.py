"""The exception for input that the user has to correct. A command prints it, and exits with 2."""


class BadInput(Exception):
    """The message is one line that names the cause, and what to give instead."""
