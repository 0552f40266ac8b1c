"""The user's environment variables."""

import os

from tqconf.text.tuning import is_tuning

USER_ENVIRONMENT = dict(os.environ)  # from before this process chose its device; servers start with these


def tuning_variables() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if is_tuning(name)}
