"""Launch files for the tests: the samples of tests/launch/, and texts that are saved on the spot."""

import shlex

from tests.support import ROOT
from tqconf.recipes.recipe_files import read_launch

SAMPLES = ROOT / "tests" / "launch"
MTP = '{"method":"mtp","num_speculative_tokens":3}'


def read(folder, text, service=None):
    (folder / "mine").write_text(text)
    return read_launch(str(folder / "mine"), service)


def command(launch):
    """Return the model and the flags, as one would type them."""
    return shlex.join(launch.recipe.arguments)
