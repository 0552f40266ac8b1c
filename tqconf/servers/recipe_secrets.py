"""Hide the secrets that a recipe holds."""

import re
import shlex

from tqconf.servers.engines.base import Recipe
from tqconf.text.redaction import remember

_LAUNCH_VARIABLE = re.compile(r"(?:--env=|-e=?)?(?P<name>[\w.-]+)=(?P<value>.*)", re.DOTALL)


def remember_secrets(recipe: Recipe) -> None:
    """Hide from now on the secrets of a recipe's variables, launch command, model and flags."""
    remember(dict(recipe.environment))
    remember({"launch": shlex.join(recipe.launch), "model": str(recipe.model)})
    for word in recipe.launch:  # NAME=value, alone or as the value of docker's option, may hold spaces
        if variable := _LAUNCH_VARIABLE.fullmatch(word):
            remember({variable["name"]: variable["value"]})
    for name, *values in recipe.flags.items:
        for value in values:
            remember({name: value})
