"""Start the engine of each built-in server with no GPU: python -m tests.servers.planned_boots [SERVER...]

The build's own parser reads the server's real command, and its planner gets the memory that the command allows.
A line is printed for each server, with its name and how many of its longest requests fit, or why it does not start.
A DFlash drafter's own class is also given the canary's weights, and has to take every one and lack none.
"""

import sys

from safetensors.torch import load_file

from tqconf.canaries.files import WEIGHTS
from tqconf.e2e.built_in import built_in_servers
from tqconf.outcomes.errors import describe
from tqconf.spec.target import Target
from tqconf.subjects import load_subject


def load_drafter(model, folder):
    loaded = model.load_weights(load_file(f"{folder}/{WEIGHTS}").items())
    lacking = dict(model.named_parameters()).keys() - loaded - {"embed_tokens.weight", "mask_embedding"}
    assert not lacking, lacking


def requests_that_fit(recipe):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    from tqconf.subjects.vllm import dry_worker, planner, server_flags

    words = recipe.engine.command(recipe, "127.0.0.1", 1, None).words
    given = server_flags._parser().parse_args(words[words.index("serve") + 1 :])
    vars(given).update(planner._DRY, model=given.model_tag)
    config = EngineArgs.from_cli_args(given).create_engine_config(UsageContext.OPENAI_API_SERVER)
    dry_worker.PLANNED_BYTES = recipe.flags.number("--kv-cache-memory-bytes")
    with dry_worker.UntouchedMemory(), set_current_vllm_config(config):
        core = EngineCore(config, UniProcExecutor, False)
    if recipe.settings.speculation == "dflash":
        drafter = core.model_executor.driver_worker.model_runner.speculator.model
        load_drafter(drafter.model, config.speculative_config.model)
    return get_max_concurrency_for_kv_cache_config(config, core.scheduler.kv_cache_config)


if __name__ == "__main__":
    names = sys.argv[1:]  # before the subject replaces them with a server's
    load_subject(Target("vllm", 120, None))
    servers = [server for server in built_in_servers(real=True) if server.name in names or not names]
    recipes = [spec.recipe for server in servers for spec in (server, server.control)]
    for recipe in {(recipe.canary, *recipe.flags.words): recipe for recipe in recipes}.values():
        try:
            print(f"starts: {recipe.name}: {requests_that_fit(recipe):.1f}", flush=True)
        except Exception as error:
            print(f"does not start: {recipe.name}: {describe(error)}", flush=True)
