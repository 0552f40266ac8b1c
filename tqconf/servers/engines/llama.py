"""llama.cpp's `llama-server` and its forks."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, Literal

from tqconf.canaries import CANARIES, Canary, family_named_in
from tqconf.canaries.files import (
    ASSISTANT,
    DFLASH,
    DRAFTER,
    FORKS_DFLASH,
    GGUF,
    GGUF_WITH_MTP,
    cached_canary,
    canary_meant_by,
)
from tqconf.machine.environment import USER_ENVIRONMENT
from tqconf.machine.gpus import Gpu
from tqconf.servers.api import Counters, Load, ServerInfo, Settings
from tqconf.servers.containers import starts_container
from tqconf.servers.engines.base import Recipe, Remark, ServingEngine, gpus_for_numbers
from tqconf.servers.flags import Flags
from tqconf.servers.process import Command
from tqconf.servers.transport import Transport
from tqconf.spec.models import attention_heads
from tqconf.spec.needs import Need

KEYS, VALUES, DRAFT_MODEL = "--cache-type-k", "--cache-type-v", "--model-draft"
BOTH = "--cache-type"  # buun's fork sets the type of keys and values with this
MTP_HEAD = "--mtp-head"  # Atomic's fork has this name for --model-draft, and suggests it for Gemma 4's assistant
UNQUANTIZED = (None, "f32", "f16", "bf16")
_BOUND_TO_MODEL = (
    r"--(mmproj.*|lora.*|chat-template.*|reasoning.*|rope-.*|yarn-.*|override-.*|alias)"
    r"|--(hf-repo.*|hf-file|spec-draft-hf|model-url|docker-repo)|-(hf[rfd]*|mu|dr)"  # these fetch another model
)
_DRAFT_BLOCK = "--draft-block-size"  # only Atomic's earlier builds have this
_MOST_DRAFTS = ("--spec-draft-n-max", "--draft-max", "--draft-n", "--draft")
_SAME_FLAG = [  # as forks and releases spell it
    _MOST_DRAFTS,
    ("--spec-draft-n-min", "--draft-min", "--draft-n-min"),
    ("--spec-draft-ctx-size", "--ctx-size-draft"),
    ("--spec-draft-p-min", "--draft-p-min"),
]
_SAME_AS_IN_VLLM = (
    *("stream", "temperature", "top_k", "top_p", "min_p", "seed", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "stop", "logprobs"),
)
_NGRAM_SETTING = re.compile(r"--spec-ngram-(?:[a-z0-9-]+-)?(size-n|size-m|min-hits)")


class LlamaServerApi:
    """What llama-server adds to the OpenAI API. Other servers have copied it."""

    def request_fields(self, *, cached: bool) -> dict[str, Any]:
        return {"repeat_penalty": 1} | ({} if cached else {"cache_prompt": False})

    def read_info(self, transport: Transport, model: dict[str, Any]) -> ServerInfo | None:
        props = transport.optional_json("/props")
        context = props.get("default_generation_settings", {}).get("n_ctx")
        slots = props.get("total_slots")
        capacity = context * slots if context and slots else None
        info = ServerInfo(model["id"], context, capacity=capacity, version=props.get("build_info"), slots=slots)
        info = replace(info, slots_may_share=slots != 1)
        return info if props else None

    def counters_in(self, event: dict[str, Any]) -> Counters | None:
        if not (timings := event.get("timings")):
            return None
        return Counters(timings.get("draft_n", 0), timings.get("draft_n_accepted", 0), timings.get("cache_n", 0))


class LlamaServer(LlamaServerApi, ServingEngine):
    program = r".*llama-server"
    owned_by = "llamacpp"
    aliases: ClassVar = {
        "-m": "--model",
        "-md": DRAFT_MODEL,
        "--spec-draft-model": DRAFT_MODEL,
        "-ctk": KEYS,
        "-ctv": VALUES,
        "-ct": BOTH,
        "-c": "--ctx-size",
        "-ub": "--ubatch-size",
        "-fa": "--flash-attn",
    }
    cache_flags = (KEYS, VALUES, BOTH)
    context_flag, requests_flag = "--ctx-size", "--parallel"
    own_variables = r"LLAMA_ARG_.*"
    variable_flags: ClassVar = {
        "LLAMA_ARG_MODEL": "--model",
        "LLAMA_ARG_MODEL_DRAFT": DRAFT_MODEL,
        "LLAMA_ARG_SPEC_DRAFT_MODEL": DRAFT_MODEL,
        "LLAMA_ARG_SPEC_TYPE": "--spec-type",
        "LLAMA_ARG_CACHE_TYPE_K": KEYS,
        "LLAMA_ARG_CACHE_TYPE_V": VALUES,
        "LLAMA_ARG_CTX_SIZE": "--ctx-size",
        "LLAMA_ARG_UBATCH": "--ubatch-size",
        "LLAMA_ARG_FLASH_ATTN": "--flash-attn",
        "LLAMA_ARG_TENSOR_SPLIT": "--tensor-split",
        "LLAMA_ARG_SPLIT_MODE": "--split-mode",
        "LLAMA_ARG_MAIN_GPU": "--main-gpu",
        "LLAMA_ARG_DEVICE": "--device",
    }
    image = r"llama[-._]?(server|cpp)"
    brings_code = r"--(rpc|models-(dir|preset))"
    reaches_outside = r"--(hf-.*|.*-url|docker-repo|log-file|.*-cache-(dynamic|static)|path|ssl-.*|models-.*)|-hf.*"
    reads_files = r"--(model(-draft)?|mmproj|lora|(chat-template|grammar|api-key)-file|slot-save-path|ssl-.*-file)|-mm"
    changes_the_model = r"--(lora.*|rope-.*|yarn-.*|override-kv)"
    installed_launch = ("llama-server",)
    needs_model = False  # it can download one, with -hf
    own_symptoms = frozenset({"last-step-lost"})
    penalizes_prompt = True
    eager_drafters = ("draft_model",)

    def is_hinted_at(self, launch: Sequence[str], words: Sequence[str]) -> bool:
        files = [] if "serve" in launch else [word for word in words if word.endswith(".gguf")]
        return any(re.search(rf"{self.image}|\.gguf$", word) for word in [*launch, *files])

    def settings(self, recipe: Recipe) -> Settings:
        flags = recipe.flags
        speculation = "+".join(sorted(_drafters(flags))) or None
        return Settings(
            # The values come first, since their type is what a canary can measure.
            cache=next(
                (name for name in (_type_of(flags, VALUES), _type_of(flags, KEYS)) if name not in UNQUANTIZED), None
            ),
            speculation=speculation,
            drafts=(flags.number("--spec-draft-n-max") or flags.number("--draft-max") or 16) if speculation else 0,
            context=flags.number("--ctx-size"),
            chunk=flags.number("--ubatch-size") or self.default_chunk,
            gpus=_gpu_count(flags),
            caches_prefixes="--no-cache-prompt" not in flags,
        )

    def control(self, recipe: Recipe) -> Recipe:
        return recipe.without_flags("|".join(self.cache_flags))

    def without_speculation(self, recipe: Recipe) -> Recipe:
        return recipe.without_flags(r".*(draft|dflash).*|--spec-.*|--mtp-head.*|-ct[kv]d")

    def on_canary(self, recipe: Recipe) -> Recipe:
        """Use the canary that suits the recipe. Speculation is dropped if that canary has no such drafter."""
        canary = canary_meant_by(recipe.model) or _canary_for(recipe)
        recipe = recipe.with_limit("--ctx-size", 4096, "tokens of context")
        drafters = _drafters(recipe.flags)
        if not drafters <= {"ngram", "draft_model", *canary.family.drafters}:
            return self.without_speculation(recipe).with_canary(canary, _BOUND_TO_MODEL, "speculation")
        needs_a_file = "dflash" in drafters or ("mtp" in drafters and canary.kind == "gemma4")
        if recipe.flags.value(DRAFT_MODEL) or (needs_a_file and MTP_HEAD not in recipe.flags):
            recipe = recipe.with_flags(DRAFT_MODEL, _drafter_file(canary, recipe.flags))
        return recipe.with_canary(canary, _BOUND_TO_MODEL)

    def features(self, recipe: Recipe | None) -> set[Need]:
        if recipe is None:
            return {Need.SLOTS}
        met = {
            Need.SLOTS: True,
            Need.SLOT_FILES: self._launches_directly(recipe) or starts_container(recipe.launch),
            Need.CACHE_REUSE: recipe.flags.number("--cache-reuse") is not None,
            Need.CONTEXT_SHIFT: "--context-shift" in recipe.flags,
        }
        return {need for need in met if met[need]}

    def unknown_flags(self, recipe: Recipe) -> list[str]:
        help_text = self._installed_help(recipe)
        known = _offered(help_text) or {*self.aliases.values(), "--host", "--port"}
        return [name for name in respelled(recipe, help_text).flags.names if name not in known]

    def model_name(self, recipe: Recipe) -> str:
        downloaded = (recipe.flags.value(name) for name in ("--hf-repo", "-hf", "-hfr", "--model-url", "-mu"))
        return str(recipe.model) or next(filter(None, downloaded), "").rsplit(":", 1)[0]

    def for_a_trial_load(self, recipe: Recipe) -> Recipe | None:
        """The weights are only mapped, so this takes about as long as reading the file."""
        if not os.path.isfile(str(recipe.model)):
            return None
        placing = r"--(device.*|.*-device|override-tensor.*|tensor-split|split-mode|main-gpu|no-mmap|mlock)"
        placing += r"|-(devd?|otd?|ts|sm|mg)"
        sparing = [flag for flag in ("--no-warmup", "--no-repack") if flag in _offered(self._installed_help(recipe))]
        return recipe.without_flags(f"{placing}|{self.reaches_outside}").with_flags("--ctx-size", "512", *sparing)

    def asks_for_a_gpu(self, recipe: Recipe) -> bool | None:
        variables = USER_ENVIRONMENT | dict(recipe.environment)
        layers = [item[-1] for item in recipe.flags.items if item[0] in ("-ngl", "--gpu-layers", "--n-gpu-layers")]
        layers = layers or list(filter(None, [variables.get("LLAMA_ARG_N_GPU_LAYERS")]))
        device = recipe.flags.value("--device") or recipe.flags.value("-dev")
        if layers[-1:] == ["0"] or device == "none":
            return False
        placing = ("--tensor-split", "-ts", "--split-mode", "-sm", "--main-gpu", "-mg", "--n-cpu-moe", "-ncmoe")
        names_gpus = dict(recipe.environment).get("CUDA_VISIBLE_DEVICES") or "--gpus" in " ".join(recipe.launch)
        return True if layers or device or names_gpus or any(name in recipe.flags for name in placing) else None

    def finds_a_gpu(self, make_command: Callable[[], Command]) -> bool:
        command = make_command()
        variables = {
            name: value for name, value in (USER_ENVIRONMENT | dict(command.variables)).items() if value is not None
        }
        listing = _output([*command.words, "--list-devices"], variables)
        if command.cleanup:
            _output(command.cleanup, variables)
        return listing is not None and re.search(r"(?m)^\s+(CUDA|Vulkan|ROCm)\d+:", listing) is not None

    def lint(self, recipe: Recipe) -> Iterator[Remark]:
        if recipe.flags.value("--flash-attn") == "off" and _type_of(recipe.flags, VALUES) not in UNQUANTIZED:
            yield "problem", "a quantized value cache needs --flash-attn on"
        if not (offered := _offered(self._installed_help(recipe))):
            yield "warning", "its flags and cache types are not checked: that takes its llama-server on your PATH"
            return
        if unknown := self.unknown_flags(recipe):
            spelt = [
                " or ".join([*(short for short in self.aliases if self.aliases[short] == name), name])
                for name in unknown
            ]
            yield "problem", f"the installed llama-server has no {', '.join(spelt)}: it may be a fork's"
        for flag in self.cache_flags:
            types = _allowed_values(offered.get(flag, ""))
            if types and (given := recipe.flags.value(flag)) and given not in types:
                yield "problem", f"the installed llama-server has no {flag} {given}: it offers {', '.join(types)}"

    def _installed_help(self, recipe: Recipe) -> str:
        """Return the program's --help if it is the one on the user's own PATH. A file can make no other one run."""
        if not self._launches_directly(recipe):
            return ""
        installed = shutil.which(os.path.basename(recipe.launch[0]))
        is_same = installed and os.path.realpath(installed) == os.path.realpath(shutil.which(recipe.launch[0]) or "")
        return _help(installed, ()) if installed and is_same else ""

    def spreads_over_all_gpus(self, recipe: Recipe) -> bool:
        says_how_many = any(name in recipe.flags for name in ("--tensor-split", "-ts", "--device", "-dev"))
        mode = recipe.flags.value("--split-mode") or recipe.flags.value("-sm")
        return mode not in (None, "none") and not says_how_many

    def command(self, recipe: Recipe, host: str, port: int, gpu: Gpu | None) -> Command:
        recipe = recipe.without_flags("--api-prefix")  # which would move the paths that the suite asks
        cleanup = []
        if self._launches_directly(recipe):
            slots = tempfile.mkdtemp(prefix="tqconf-slots-")
            cleanup = ["rm", "-rf", slots]
            recipe = respelled(recipe, _help(recipe.launch[0], recipe.environment))
            recipe = recipe.with_flags("--slot-save-path", slots)
        elif starts_container(recipe.launch):
            recipe = recipe.with_flags("--slot-save-path", "/tmp")
        folder, path = None, recipe.model
        if canary := recipe.canary:
            folder = cached_canary(canary, gguf=True)
            has_mtp_head = canary.kind == "hybrid" and "mtp" in _drafters(recipe.flags)
            path = str(folder / (GGUF_WITH_MTP if has_mtp_head else GGUF))
            for flag in filter(recipe.flags.value, (DRAFT_MODEL, MTP_HEAD)):
                recipe = recipe.with_flags(flag, str(folder / _drafter_file(canary, recipe.flags)))
        model = ["--model", str(path)] if path else []
        words = [*recipe.launch, *model, *recipe.flags.words, "--host", host, "--port", str(port)]
        return Command(words, {"LLAMA_API_KEY": None}, cleanup, reads=folder)  # on loopback, it needs no key

    def fields_offered(self, transport: Transport) -> set[str]:
        """It publishes no schema, but it lists the defaults of its sampler."""
        defaults = transport.optional_json("/props").get("default_generation_settings", {}).get("params", {})
        own = set(defaults) - {"repeat_penalty", "repeat_last_n", "grammar", "ignore_eos"}  # that bans the token
        return {*own, *_SAME_AS_IN_VLLM, "repetition_penalty", "structured_outputs"}

    def spell_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        spelled = {name: fields[name] for name in ("max_tokens", *_SAME_AS_IN_VLLM) if fields[name] is not None}
        if allowed := fields["structured_outputs"]:
            places = (" | ".join(f'"{word}"' for word in words) for words in allowed)
            spelled["grammar"] = "root ::= " + " ".join(f'" "? ({place})' for place in places)
        if fields["top_p"] < 1 or fields["min_p"]:  # only these depend on the order, and this one is vLLM's
            spelled["samplers"] = ["penalties", "temperature", "min_p", "top_k", "top_p"]
        return spelled | {"repeat_penalty": fields["repetition_penalty"], "repeat_last_n": 64}

    def read_load(self, transport: Transport) -> Load | None:
        with suppress(ValueError, LookupError, TypeError):
            if response := transport.optional("/slots"):
                return Load(sum(slot["is_processing"] for slot in response.json()))
        return None

    def _launches_directly(self, recipe: Recipe) -> bool:
        """Tell whether no wrapper is used. One might ignore `--help`, or run where this machine's folders are not."""
        return len(recipe.launch) == 1 and self.is_program(recipe.launch[0])

    @staticmethod
    def slot_count(transport: Transport) -> int:
        """Return how many requests the server serves at once."""
        return int(transport.optional_json("/props").get("total_slots", 1))

    @staticmethod
    def first_slot(transport: Transport, action: Literal["save", "restore"]) -> dict[str, Any]:
        """Save the first slot's cache to a file, or restore it from there."""
        return transport.request(f"/slots/0?action={action}", {"filename": "tqconf.bin"})


@cache
def _help(program: str, variables: tuple[tuple[str, str], ...]) -> str:
    return _output([program, "--help"], USER_ENVIRONMENT | dict(variables)) or ""


def _output(words: Sequence[str], variables: dict[str, str]) -> str | None:
    """Return what a command prints, or None if it does not succeed."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(words, capture_output=True, text=True, env=variables, timeout=60, check=True).stdout
    return None


def _spec_types(flags: Flags) -> list[str]:
    """Return the values of --spec-type as they are spelt. A build may take several, in one flag or in more."""
    given = [" ".join(item[1:]) for item in flags.items if item[0] == "--spec-type"]
    if "--spec-dflash-default" in flags:
        given.append("dflash")
    return ",".join(given).split(",")


def _drafters(flags: Flags) -> set[str]:
    """Return the kinds of speculation that are on."""
    kinds = {kind.removeprefix("draft-") for kind in _spec_types(flags)} - {"", "none"}
    kinds = {"ngram" if kind.startswith("ngram") else "mtp" if kind == "nextn" else kind for kind in kinds}
    if flags.value(MTP_HEAD) and not kinds:
        kinds.add("mtp")
    if flags.value(DRAFT_MODEL) and (not kinds or "simple" in kinds):
        kinds.add("draft_model")
    return kinds - {"simple"}


def _drafter_file(canary: Canary, flags: Flags) -> str:
    """Return the canary's file for --model-draft. How a build spells DFlash tells which format of it that reads."""
    if "dflash" in _drafters(flags):
        return DFLASH if "draft-dflash" in _spec_types(flags) else FORKS_DFLASH
    if "mtp" in _drafters(flags):
        return ASSISTANT if canary.kind == "gemma4" else GGUF_WITH_MTP
    return DRAFTER


def _canary_for(recipe: Recipe) -> Canary:
    """Return the canary of a real model's family, with its heads. A model that is not known is told by its drafter."""
    if recipe.geometry and (like := Canary.like(recipe.geometry)).kind != "dense":
        return like
    if not recipe.geometry and (named := family_named_in(" ".join(recipe.arguments))):
        return CANARIES[named]
    has_own_drafter = _drafters(recipe.flags) & {"mtp", "dflash"}
    canary = CANARIES["gemma4" if MTP_HEAD in recipe.flags else "hybrid" if has_own_drafter else "dense"]
    return Canary(canary.kind, *attention_heads(recipe.geometry)[:2]) if recipe.geometry else canary


def _type_of(flags: Flags, name: str) -> str | None:
    """Return the type of the keys or of the values, from the last flag that sets it."""
    return next((" ".join(item[1:]) for item in reversed(flags.items) if item[0] in (name, BOTH)), None)


def _gpu_count(flags: Flags) -> int:
    """Return how many GPUs the flags need: one for each share of a split, and all up to the last that they name."""
    shares = re.findall(r"[^,/]+", flags.value("--tensor-split") or flags.value("-ts") or "")
    numbers = re.findall(r"(?:[ ,=]CUDA|--main-gpu |-mg )(\d+)\b", " ".join(flags.words))
    return max(len(shares), gpus_for_numbers(numbers))


def _allowed_values(entry: str) -> list[str]:
    found = re.search(r"allowed values: ((?:[\w.-]+,\s+)*[\w.-]+)", entry)
    return re.findall(r"[\w.-]+", found[1]) if found else []


def _offered(help_text: str) -> dict[str, str]:
    """Return the entry of a `--help` for each spelling of each flag."""
    offered: dict[str, str] = {}
    for entry in re.split(r"\n(?=-)", help_text):
        if (head := re.match(r"(-[\w-]+,? *)+", entry)) and "has been removed" not in entry:
            offered |= dict.fromkeys(re.findall(r"-[\w-]+", head[0]), entry)
    return offered


def respelled(recipe: Recipe, help_text: str) -> Recipe:
    """Spell a recipe's flags as this `--help` does. One that it has under no name stays, for the server to refuse."""
    offered = _offered(help_text)
    spec_types = re.findall(r"[\w-]+", offered.get("--spec-type", ""))

    def respell(name: str, *values: str) -> tuple[str, ...]:
        names = next((same for same in _SAME_FLAG if name in same), ())
        if ngram := _NGRAM_SETTING.fullmatch(name):
            names = (f"--spec-{recipe.flags.value('--spec-type')}-{ngram[1]}", f"--spec-ngram-{ngram[1]}")
        if name == "--spec-type" and values:
            spellings = values[0], f"draft-{values[0]}", values[0].removeprefix("draft-")
            values = (next((kind for kind in spellings if kind in spec_types), values[0]), *values[1:])
        return next((one for one in (name, *names) if one in offered), name), *values

    block = recipe.flags.number(_DRAFT_BLOCK)
    if block and offered and _DRAFT_BLOCK not in offered:  # a block is the last token and its drafts
        recipe = recipe.without_flags("|".join([_DRAFT_BLOCK, *_MOST_DRAFTS])).with_flags(
            _MOST_DRAFTS[0], str(block - 1)
        )
    if recipe.settings.speculation == "draft_model" and offered:  # some builds must be told to use it; others cannot be
        told = "draft-simple" in spec_types
        recipe = recipe.with_flags("--spec-type", "draft-simple") if told else recipe.without_flags("--spec-type")
    return replace(recipe, flags=Flags(tuple(respell(*item) for item in recipe.flags.items)))
