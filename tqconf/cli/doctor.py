"""`tqconf doctor [RECIPE]`"""

import os
import shlex
from argparse import Namespace

from tqconf.deploy.machine_checks import as_text, check_machine
from tqconf.deploy.recipe_checks import check_launch
from tqconf.recipes.hami import check_hami
from tqconf.recipes.recipe_files import read_launch
from tqconf.text.bad_input import BadInput


def main(options: Namespace) -> int:
    if options.service and not options.recipe:
        raise BadInput("--service goes with a file")
    launch = read_launch(options.recipe, options.service) if options.recipe else None
    gpus, remarks = check_machine()
    remarks += check_hami({**os.environ, **(launch.variables if launch else {})})
    if launch:
        command = ["tqconf", "check", options.recipe, *(["--service", options.service] if options.service else [])]
        found = check_launch(launch, gpus, shlex.join(command))
        remarks += [(level, f"{launch.recipe.name}: {text}") for level, text in found]
    print(as_text(remarks), end="")
    return 1 if any(level == "problem" for level, _ in remarks) else 0
