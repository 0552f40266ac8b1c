"""Find the shape of a deployment's model. No other model's shape ever takes its place."""

import filecmp
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from tqconf.canaries import Canary, Kind
from tqconf.canaries.files import canary_meant_by
from tqconf.outcomes.errors import describe
from tqconf.paths import CACHE
from tqconf.recipes.checkpoint import weights_in, weights_of_gguf
from tqconf.recipes.launch_files.config_file import locate
from tqconf.recipes.launch_files.launch import Launch
from tqconf.spec.deployment import WeightBytes
from tqconf.spec.models import model_config, model_named_in, published_config, text_config
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import parse_json, read_text

HUB_SECONDS = 10
_KINDS: dict[str, Kind] = {r"qwen3_?(5|next).*": "hybrid", r"gemma4.*": "gemma4", r"nemotron_h.*": "nemotron-h"}
# Keys of a config.json or of a GGUF's header that make attention other than the dense canary's.
_NOT_PLAIN = re.compile(r"sliding_window|attn_logit_softcapping|kv_lora_rank|(mamba|linear|conv|ssm|shortconv)[_.].*")
_BITS_BY_WORD = {
    r"(int|fp|q)[2-5]|w4a\d+|4bit": 4,
    r"(int|fp|q)[68]|w8a\d+|8bit": 8,
    r"awq|gptq|auto.?round|bnb|bitsandbytes": 4,
}


@dataclass(frozen=True)
class DeployedModel:
    config: dict[str, Any]  # as Hugging Face has it
    source: str  # in words
    weight_bits: int
    is_own: bool = False  # whether the config is from the model's own files
    weights: WeightBytes | None = None  # if their sizes are at hand
    files: Path | None = None  # its GGUF or its folder, if the weights are on this machine

    @property
    def head_dim(self) -> int:
        text = text_config(self.config)
        return int(text.get("global_head_dim") or text.get("head_dim") or text["hidden_size"] // self._heads)

    @property
    def _heads(self) -> int:
        return int(text_config(self.config)["num_attention_heads"])

    @property
    def kv_heads(self) -> int:
        text = text_config(self.config)
        return int(text.get("num_global_key_value_heads") or text.get("num_key_value_heads") or self._heads)

    @property
    def attention_layers(self) -> int:
        text = text_config(self.config)
        if kinds := text.get("layer_types"):
            return sum(kind != "linear_attention" for kind in kinds)
        return int(text.get("num_hidden_layers", 0) // text.get("full_attention_interval", 1))

    @property
    def canary(self) -> Canary:
        """The canary of the model's family, with its heads. A canary's heads come in pairs."""
        kinds = (kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, self.config["model_type"]))
        factor = 1 + self._heads % 2
        return Canary(next(kinds, "dense"), factor * self._heads, factor * self.kv_heads)

    def unlike(self, canary: Canary) -> list[str]:
        """Return what the model's attention has, and the canary's lacks."""
        text = text_config(self.config)
        unused = ["sliding_window"] if text.get("use_sliding_window") is False else []
        own = [key for key in text if text[key] and _NOT_PLAIN.fullmatch(key) and key not in unused]
        head_size = [f"heads of {self.head_dim}"] if self.head_dim != canary.head_dim else []
        return head_size + (own if canary.kind == "dense" else [])


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = parse_json(read_text(path), str(path))
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise BadInput(f"{path} is no model's config, since it has no model_type")
    if not isinstance(text := text_config(config), dict):
        raise BadInput(f"{path} is no model's config, since its text_config is no object")
    for part in (config, text):
        part.pop("auto_map", None)  # code that the checkpoint brings
    return config


def _read_gguf(path: Path) -> dict[str, Any]:
    """Return what a GGUF's header says of its attention, under Hugging Face's names."""
    from gguf import GGUFReader

    try:
        fields = GGUFReader(path).fields
        kind = fields["general.architecture"].contents()
        own = {name[len(kind) + 1 :]: one.contents() for name, one in fields.items() if name.startswith(f"{kind}.")}
    except Exception as error:
        raise BadInput(f"{path} is not a GGUF file that can be read: {describe(error)}") from None
    text = {name.removeprefix("attention."): value for name, value in own.items()}
    counts = {name: max(value) if isinstance(value, list) and value else value for name, value in text.items()}
    names = {"head_count": "num_attention_heads", "head_count_kv": "num_key_value_heads", "key_length": "head_dim"}
    names |= {"embedding_length": "hidden_size", "block_count": "num_hidden_layers"}
    names["context_length"] = "max_position_embeddings"
    return {names.get(name, name): value for name, value in counts.items()} | {"model_type": kind}


def _from_the_hub(name: str, launch: Launch) -> Path | None:
    """Find a repository's config.json in Hugging Face's cache, or else download it, if the Hub can be reached."""
    revision = launch.recipe.flags.value("--revision")
    home = launch.variables.get("HF_HOME")
    cache = None if launch.image else launch.variables.get("HF_HUB_CACHE") or (home and f"{home}/hub")
    with suppress(OSError, ValueError, httpx.HTTPError):  # ValueError: it is a path, and no repository's name
        if isinstance(cached := try_to_load_from_cache(name, "config.json", cache, revision), str):
            return Path(cached)
        # The download would try for half a minute where there is no network.
        found = get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=HUB_SECONDS)
        return Path(hf_hub_download(name, "config.json", revision=found.commit_hash, cache_dir=CACHE / "hub"))
    return None


def _config_file(name: str, launch: Launch, given: Path | None) -> Path | None:
    is_gguf = name.lower().endswith(".gguf")
    own = locate(launch.path, launch.server, name if is_gguf else f"{name}/config.json")
    if not isinstance(own, Path):
        return given or (None if is_gguf or not name else _from_the_hub(name, launch))
    if given and not filecmp.cmp(own, given, shallow=False):
        raise BadInput(f"the model's own {own} is here, and {given} differs from it: drop --tq-model-config")
    return own


def _weights_beside(config: Path, name: str) -> tuple[WeightBytes | None, Path | None]:
    """Return the size of the weights that go with a config, and where they are on this machine."""
    if config.suffix.lower() == ".gguf":
        return weights_of_gguf(config), config
    if config.is_relative_to(CACHE / "hub"):  # it was downloaded into a folder that is named after its commit
        return weights_in(name, revision=config.parent.name), None
    weights = weights_in(config.parent)
    return weights, config.parent if weights else None


def _bits_named_in(text: str) -> int:
    return next((bits for word, bits in _BITS_BY_WORD.items() if re.search(word, text, re.IGNORECASE)), 16)


def _weight_bits(config: dict[str, Any], flag: str) -> int:
    quantization = str(config.get("quantization_config") or text_config(config).get("quantization_config") or "")
    stated = re.search(r"'(?:num_)?bits': (\d+)", quantization)
    return int(stated[1]) if stated else _bits_named_in(f"{quantization} {flag}")


def _has_attention_heads(config: dict[str, Any]) -> bool:
    text = text_config(config)
    sizes = text.get("num_attention_heads"), text.get("head_dim") or text.get("hidden_size")
    counts = *sizes, text.get("num_key_value_heads") or 1
    return all(isinstance(count, int) and 0 < count <= 2**16 for count in counts)


def find_model(launch: Launch, config_file: Path | None) -> DeployedModel | None:
    """Return the model from the user's config.json, its own files, the Hub or the suite's table, if any has it."""
    recipe = launch.recipe
    name = recipe.engine.model_name(recipe)
    flag = recipe.flags.value("--quantization") or ""
    if canary := canary_meant_by(recipe.model):
        config = model_config(canary.family.stands_for)
        text = text_config(config)
        text.update(num_attention_heads=canary.heads, num_key_value_heads=canary.kv_heads)
        if "num_global_key_value_heads" in text:  # the other count is then that of the sliding layers
            text.update(
                num_global_key_value_heads=canary.kv_heads, num_key_value_heads=canary.kv_heads_of(text["head_dim"])
            )
        return DeployedModel(config, f"{canary.name}, which the suite writes", weight_bits=16)
    if config_file and config_file.is_dir():
        config_file /= "config.json"
    if path := _config_file(name, launch, config_file):
        config = _read_gguf(path) if path.suffix.lower() == ".gguf" else _read_config(path)
        if not _has_attention_heads(config):
            raise BadInput(f"{path} does not give the number and the size of the model's attention heads")
        source, (weights, files) = f"{name}, with the shape in {path}", _weights_beside(path, name)
        return DeployedModel(config, source, _weight_bits(config, flag), is_own=True, weights=weights, files=files)
    entry = recipe.geometry or model_named_in(name)
    if entry and (published := published_config(entry)):
        bits = _bits_named_in(f"{Path(name).name} {flag}")
        return DeployedModel(published, f"{name}, with the shape of {entry} in the suite's table", bits)
    return None
