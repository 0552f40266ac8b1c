"""Read and change the flags of `vllm serve` that take JSON, or that have several spellings."""

import json
import re
from typing import Any

from tqconf.servers.engines.base import Recipe
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import parse_json

CACHE, SPECULATION, COMPILATION = "--kv-cache-dtype", "--speculative-config", "--compilation-config"
SKIP_LAYERS = "--kv-cache-dtype-skip-layers"
_SPECULATION_FIELDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
_GRAPHS_BY_LEVEL = {"0": "NONE", "1": "PIECEWISE"}  # of -O, and of cudagraph_mode as a number
_WITHOUT_OPPOSITE = re.compile(
    r"no-.*|disable-log-stats|aggregate-engine-logging|headless|grpc|.*multi-port-.*|hf-token"
)


def switch_off(name: str) -> str | None:
    """Return the flag that turns a setting off, or None if leaving the setting out does that."""
    return None if _WITHOUT_OPPOSITE.fullmatch(name) else f"--no-{name}"


def _json_flag(recipe: Recipe, name: str) -> dict[str, Any]:
    """Return the fields of a flag that takes JSON. As in vLLM, any dotted spellings replace the whole of it."""
    try:
        whole = parse_json(recipe.flags.value(name) or "{}", f"{recipe.name}: {name}")
    except ValueError as error:
        raise BadInput(f"{recipe.name}: {name} is not valid JSON: {error}") from None
    dotted = [item for item in recipe.flags.items if item[0].startswith(f"{name}.")]
    fields = {item[0].partition(".")[2].replace("-", "_"): item[-1] for item in dotted}
    return fields or ({key.replace("-", "_"): value for key, value in whole.items()} if isinstance(whole, dict) else {})


def drafter_fields(recipe: Recipe) -> dict[str, Any]:
    """Return the fields of --speculative-config, with those that have flags of their own."""
    own = {field: value for flag, field in _SPECULATION_FIELDS.items() if (value := recipe.flags.value(flag))}
    return _json_flag(recipe, SPECULATION) | own


def without_drafter(recipe: Recipe) -> Recipe:
    return recipe.without_flags("|".join([SPECULATION, *_SPECULATION_FIELDS]))


def with_drafter(recipe: Recipe, fields: dict[str, Any]) -> Recipe:
    return without_drafter(recipe).with_flags(SPECULATION, json.dumps(fields))


def _optimization_level(recipe: Recipe) -> str:
    spellings = (re.fullmatch(r"(?:-O ?|--optimization-level )(\d)", " ".join(item)) for item in recipe.flags.items)
    return ["2", *(found[1] for found in spellings if found)][-1]


def graph_mode(recipe: Recipe) -> str:
    given = _json_flag(recipe, COMPILATION).get("cudagraph_mode")
    if given is None:
        mode = _GRAPHS_BY_LEVEL.get(_optimization_level(recipe), "FULL_AND_PIECEWISE")
    else:
        mode = (_GRAPHS_BY_LEVEL | {"2": "FULL"}).get(str(given), str(given).upper())
    return "NONE" if recipe.flags.switch("--enforce-eager") else mode


def with_graph_mode(mode: str, recipe: Recipe) -> Recipe:
    is_dotted = any(name.startswith(f"{COMPILATION}.") for name in recipe.flags.names)
    if (whole := recipe.flags.value(COMPILATION)) and not is_dotted:
        return recipe.with_flags(COMPILATION, json.dumps(json.loads(whole) | {"cudagraph_mode": mode}))
    return recipe.with_flags(f"{COMPILATION}.cudagraph_mode={mode}")
