"""Turn a recipe into the command that starts its server on this machine, and say how many such servers fit."""

import os
import secrets
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tqconf.canaries.files import DRAFTER, cached_canary
from tqconf.cards import GIB, Card
from tqconf.outcomes import HarnessError
from tqconf.recipes.llama import DRAFT_MODEL, LlamaRecipe
from tqconf.recipes.recipe import Recipe, starts_container
from tqconf.recipes.vllm import VllmRecipe
from tqconf.serving.llama_flags import fitted
from tqconf.serving.process import HOST, Command
from tqconf.subjects import USER_ENVIRONMENT

SERVER_BYTES = 4 * GIB  # of a canary's server, beside its cache
SPARE_BYTES = 4 * GIB  # with less than this available, a machine with unified memory is about to freeze


@dataclass(frozen=True)
class Launcher:
    card: Card | None

    @property
    def boots_side_by_side(self) -> bool:
        return not (self.card and self.card.unified)

    def capacity(self, recipe: Recipe) -> int:
        """A real model takes the card for itself. A canary's server and its control always go together."""
        if self.card is None:
            return 2
        if not recipe.canary:
            return 1
        self.card.require_free(2 * self._bytes(recipe))
        return max(2, min(self.card.free_now() // self._bytes(recipe), len(os.sched_getaffinity(0)) // 2))

    def command(self, recipe: Recipe, port: int) -> Command:
        folder = cached_canary(recipe.canary, gguf=isinstance(recipe, LlamaRecipe)) if recipe.canary else None
        variables = dict(recipe.environment)
        recipe.remember_secrets()
        if folder and self.card and isinstance(recipe, VllmRecipe):  # only the check for free memory reads this
            recipe = recipe.with_flags(f"--gpu-memory-utilization={self._bytes(recipe) / self.card.total_bytes:.3f}")
        launch, cleanup = list(recipe.launch), list[str]()
        if launch and shutil.which(launch[0], path=variables.get("PATH")) is None:
            raise HarnessError(f"{recipe.name} launches {launch[0]}, which is not an installed program")
        if isinstance(recipe, LlamaRecipe):
            recipe, cleanup = _with_files(fitted(recipe), folder)
        words = [*recipe.model_words(folder), *recipe.words, "--host", HOST, "--port", str(port)]
        if self.card is None:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        elif getattr(recipe, "cards", 1) == 1 and "CUDA_VISIBLE_DEVICES" not in variables:
            variables |= self.card.environment()
        if not launch:  # with this search path, `import vllm` finds there what it finds here
            launch = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
            variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        elif starts_container(launch):
            launch, cleanup = _in_container(launch, [name for name, _ in recipe.environment], folder)
        if isinstance(recipe, VllmRecipe) and launch[-1] != "serve":
            words.insert(0, "--model")
        environment = {"VLLM_NO_USAGE_STATS": "1", **USER_ENVIRONMENT, **variables}
        for key in ("VLLM_API_KEY", "LLAMA_API_KEY"):  # the server listens on loopback only
            environment.pop(key, None)
        spare = SPARE_BYTES if self.card and self.card.unified else 0
        return Command([*launch, *words], environment, cleanup, spare)

    @staticmethod
    def _bytes(recipe: Recipe) -> int:
        return SERVER_BYTES + (recipe.number("--kv-cache-memory-bytes") or 0)


def _with_files(recipe: LlamaRecipe, canary: Path | None) -> tuple[LlamaRecipe, list[str]]:
    """With the canary's draft model and a folder for saved slots, and the command that removes that."""
    if canary and recipe.value(DRAFT_MODEL):
        recipe = recipe.with_flags(DRAFT_MODEL, str(canary / DRAFTER))
    if recipe.launches_directly:
        slots = tempfile.mkdtemp(prefix="tqconf-slots-")
        return recipe.with_flags("--slot-save-path", slots), ["rm", "-rf", slots]
    return recipe.with_flags("--slot-save-path", "/tmp") if starts_container(recipe.launch) else recipe, []


def _in_container(launch: list[str], variables: list[str], canary: Path | None) -> tuple[list[str], list[str]]:
    """A container is no child of its client, so it gets a name to be removed by. It shares the host's loopback."""
    if "run" not in launch:
        raise HarnessError(f"the suite can start and stop a container only with `{launch[0]} run`")
    name, split = f"tqconf-{secrets.token_hex(4)}", launch.index("run") + 1
    ours = ["--name", name, "--network", "host", *(word for variable in variables for word in ("--env", variable))]
    ours += ["--volume", f"{canary}:{canary}:ro"] if canary else []
    theirs, words = [], iter(launch[split:])
    for word in words:
        if word in ("--name", "--network", "--net", "--restart"):
            next(words, None)
        elif word.partition("=")[0] not in ("--name", "--network", "--net", "--restart", "-d", "--detach", "-it", "-t"):
            theirs.append(word)
    return [*launch[:split], *ours, *theirs], [launch[0], "rm", "--force", name]
