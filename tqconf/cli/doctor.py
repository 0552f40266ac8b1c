"""`tqconf doctor [RECIPE]`"""

import os
import shlex
from argparse import Namespace

from tqconf.deploy.machine_checks import as_text, check_machine
from tqconf.deploy.recipe_checks import check_launch
from tqconf.recipes.hami import check_hami
from tqconf.recipes.launch_files.supplied import as_options
from tqconf.recipes.recipe_files import read_launch
from tqconf.text.bad_input import BadInput


def main(options: Namespace) -> int:
    launch = None
    if options.recipe:
        launch = read_launch(options.recipe, options.service, options.tq_set, command=options.command_line)
    elif options.service or options.tq_set:
        raise BadInput(f"{'--service' if options.service else '--tq-set'} goes with a file")
    gpus, remarks = check_machine()
    remarks += check_hami({**os.environ, **(launch.variables if launch else {})})
    if launch:
        command = ["tqconf", "check", options.recipe, *(["--service", options.service] if options.service else [])]
        found = check_launch(launch, gpus, shlex.join([*command, *as_options(options.tq_set)]))
        remarks += [(level, f"{launch.recipe.name}: {text}") for level, text in found]
    print(as_text(remarks), end="")
    return 1 if any(level == "problem" for level, _ in remarks) else 0
