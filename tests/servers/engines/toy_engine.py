"""An engine that the suite does not know, as its one new file. Its program is a wrapper with flags of its own."""

from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.servers.api import Settings
from tqconf.servers.engines.base import ServingEngine
from tqconf.servers.process import Command


class Toy(ServingEngine):
    program = r".*toy-server"
    health_path = "/v1/health"

    def settings(self, recipe):
        return Settings(recipe.flags.value("--kv"), speculation=None, drafts=0, context=300, chunk=self.default_chunk)

    def control(self, recipe):
        return recipe.without_flags("--kv")

    def without_speculation(self, recipe):
        return recipe

    def on_canary(self, recipe):
        return recipe.with_canary(CANARIES["dense"], bound_to_model="--lora")

    def command(self, recipe, host, port, gpu):
        model = cached_canary(recipe.canary, gguf=True) / GGUF
        return Command([*recipe.launch, str(model), recipe.settings.cache or "f16", host, str(port)])
