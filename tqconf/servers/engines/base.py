"""A recipe, and what a serving engine has to say about one. CONTRIBUTING.md shows how to add an engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any, ClassVar, Literal

from tqconf.canaries import Canary
from tqconf.canaries.chat import ChatFormat
from tqconf.canaries.files import canary_meant_by
from tqconf.machine.gpus import GIB, Gpu
from tqconf.servers.api import Counters, Load, ServerInfo, Settings
from tqconf.servers.flags import Flags
from tqconf.servers.process import Command
from tqconf.servers.transport import Transport
from tqconf.spec.cache_types import CacheType, vllm_cache_type
from tqconf.spec.deployment import Limits
from tqconf.spec.models import attention_heads
from tqconf.spec.needs import Need
from tqconf.text.bad_input import BadInput

CANARY_SERVER_BYTES = 4 * GIB  # beside its cache
NOTHING = "(?!)"  # a regular expression that never matches
Remark = tuple[Literal["ok", "warning", "problem"], str]


@dataclass(frozen=True)
class Recipe:
    """How to start a server. Two recipes are equal if they start the same one."""

    name: str = field(compare=False)
    engine: "ServingEngine"
    model: str | Canary
    flags: Flags = field(default_factory=Flags)
    environment: tuple[tuple[str, str], ...] = ()
    launch: tuple[str, ...] = ()  # the words before the model; none for the engine that this Python has installed
    geometry: str | None = field(default=None, compare=False)  # a model of fixtures/models.yaml
    untested: tuple[str, ...] = field(default=(), compare=False)  # what a run on a canary leaves out
    emulated_arch: int | None = None  # of the GPU that it is served without, by a symbolic model

    @property
    def canary(self) -> Canary | None:
        return self.model if isinstance(self.model, Canary) else None

    @property
    def settings(self) -> Settings:
        return self.engine.settings(self)

    @property
    def arguments(self) -> list[str]:
        """The model and the flags, as a report shows them."""
        return [self.canary.name if self.canary else str(self.model), *self.flags.words]

    def with_flags(self, *words: str) -> "Recipe":
        """Add flags, in place of any that have their names."""
        new = Flags.parse(words, self.engine.aliases)
        items = [item for item in self.flags.items if item[0] not in new] + list(new.items)
        return replace(self, flags=Flags(tuple(sorted(items, key=lambda item: item[0]))))

    def with_untested(self, *parts: str) -> "Recipe":
        return replace(self, untested=(*self.untested, *parts))

    def with_limit(self, flag: str, limit: int, unit: str) -> "Recipe":
        """Set a limit that the recipe leaves to its engine, and list what lies beyond it as untested."""
        if given := self.flags.number(flag):
            return self.with_flags(flag, str(given))
        return self.with_flags(flag, str(limit)).with_untested(f"more than {limit:,} {unit}")

    def without_flags(self, pattern: str) -> "Recipe":
        """Drop the flags whose names match a regular expression, with their dotted spellings."""
        items = [item for item in self.flags.items if not re.fullmatch(pattern, item[0].partition(".")[0])]
        return replace(self, flags=Flags(tuple(items)))

    def with_canary(self, canary: Canary, bound_to_model: str, *also_untested: str) -> "Recipe":
        """Put a canary in place of the model, and drop the flags that suit only the real model and its memory."""
        if (named := canary_meant_by(self.model)) and named != canary:
            raise BadInput(f"{self.name} names {named.name}, and {canary.name} cannot take its place")
        kept = self.without_flags(bound_to_model)
        dropped = [name for name in self.flags.names if name not in kept.flags]
        if not self.canary and not self.geometry:
            dropped.append("the model's head geometry")
        elif self.geometry and attention_heads(self.geometry).head_dim != canary.head_dim:
            dropped.append("the model's head size")
        return replace(kept, model=canary, untested=(*self.untested, *dropped, *also_untested))


def gpus_for_numbers(numbers: Sequence[str]) -> int:
    """Return how many GPUs a server has to see, if its flags name GPUs by these numbers."""
    return 1 + max((int(number) for number in numbers if re.fullmatch(r"\d{1,3}", number)), default=0)


@dataclass(frozen=True)
class Workaround:
    """One setting of a recipe, turned down or replaced. `tqconf check` and `isolate` try these."""

    setting: str
    name: str
    gives_up: str
    apply: Callable[[Recipe], Recipe] = field(compare=False)
    leaves: str | None = None  # what remains of the setting

    @property
    def key(self) -> str:
        """Its name in case ids and in --tq-change."""
        return re.sub(r"\W+", "_", self.name).strip("_").lower()


def change_of_cache(recipe: Recipe, kind: CacheType) -> Workaround:
    own = vllm_cache_type(recipe.settings.cache)
    gives_up = "some precision" if own and kind.bits <= own.bits else "some of the cache's room"
    flags = "|".join(recipe.engine.cache_flags)
    return Workaround(
        "cache type", kind.flags, gives_up, lambda r: r.without_flags(flags).with_flags(*kind.flags.split())
    )


@dataclass(frozen=True)
class ServingEngine(ABC):
    """All that differs between engines. The defaults suit a plain server with the OpenAI API."""

    program: ClassVar[str]  # a regular expression for the last word of a launch command
    owned_by: ClassVar[str | None] = None  # what its /v1/models calls it, and so do its faults in fixtures/
    aliases: ClassVar[dict[str, str]] = {}  # the long name of each short flag that is read here
    cache_flags: ClassVar[tuple[str, ...]] = ()  # those that set the cache's type
    mixed_list_flags: ClassVar[tuple[str, ...]] = ()  # those whose values may be numbers and words together
    context_flag: ClassVar[str] = "--max-model-len"
    requests_flag: ClassVar[str] = "--max-num-seqs"
    share_flag: ClassVar[str] = "--gpu-memory-utilization"
    config_flag: ClassVar[str | None] = None  # the one that names a YAML file with more flags
    own_variables: ClassVar[str] = NOTHING  # a regular expression for the variables that change what it does
    variable_flags: ClassVar[dict[str, str]] = {}  # the variables that stand for flags which are read here
    image: ClassVar[str] = NOTHING  # a regular expression for the names of its container images
    server_image: ClassVar[str] = NOTHING  # and one for those whose entry point takes a model as its first word
    installed_launch: ClassVar[tuple[str, ...]] = ()  # the command for the build that is installed here
    # `tqconf check` runs nothing that a file names. These are regular expressions for flags.
    brings_code: ClassVar[str] = (
        NOTHING  # they bring code or machines that take part in serving, so it cannot judge them
    )
    reaches_outside: ClassVar[str] = NOTHING  # they name files or addresses, and change no answer
    reads_files: ClassVar[str] = "--model"  # the server does not start if the file that one of these names is missing
    changes_the_model: ClassVar[str] = NOTHING  # they change what the model computes, and do not fit a canary
    package: ClassVar[str | None] = None  # the Python package that has to be installed for that command
    needs_model: ClassVar[bool] = True  # whether a recipe must name one
    takes_uuids: ClassVar[bool] = True  # in CUDA_VISIBLE_DEVICES, as CUDA itself does
    health_path: ClassVar[str] = "/health"  # answers 200 once the server is ready
    has_completions: ClassVar[bool] = True  # /v1/completions, beside chat
    default_chunk: ClassVar[int] = 512
    default_requests: ClassVar[int] = 0  # that it runs side by side, if a canary's recipe has to say so
    host_bytes: ClassVar[int] = GIB // 2  # an estimate of a server's own memory on the host, for each GPU
    own_symptoms: ClassVar[frozenset[str]] = frozenset()  # ways of failing that are told apart only for this engine
    preempts: ClassVar[bool] = False  # whether requests may outgrow the cache, and then take turns
    penalizes_prompt: ClassVar[bool] = False  # whether its frequency and presence penalties count a prompt's tokens
    eager_drafters: ClassVar[tuple[str, ...]] = ()  # those that guess most of a canary's words, beside the canary's own

    # Recipes

    def is_program(self, word: str) -> bool:
        return re.fullmatch(self.program, word) is not None

    def is_named_by(self, launch: Sequence[str]) -> bool:
        """Tell whether a command that ends with these words is this engine's server for certain."""
        return self.is_program(launch[-1])

    def is_hinted_at(self, launch: Sequence[str], words: Sequence[str]) -> bool:
        """Tell whether a command that names no known program is for this engine."""
        return False

    def is_installed_build(self, launch: Sequence[str]) -> bool:
        """Tell whether the command starts the build in this Python, which the kernel and engine layers reach too."""
        return False

    @abstractmethod
    def settings(self, recipe: Recipe) -> Settings:
        """Return what the recipe's flags mean."""

    @abstractmethod
    def control(self, recipe: Recipe) -> Recipe:
        """Return the recipe with an unquantized cache."""

    @abstractmethod
    def without_speculation(self, recipe: Recipe) -> Recipe: ...

    def on_canary(self, recipe: Recipe) -> Recipe:
        """Return the recipe with a canary in place of its model."""
        raise BadInput(f"{type(self).__name__} cannot serve a canary: give it its real model")

    def features(self, recipe: Recipe | None) -> set[Need]:
        """Return the needs that only some engines meet. A server that someone else started has no recipe."""
        return set()

    def conditions(self, recipe: Recipe) -> dict[str, bool]:
        """Tell which of the conditions that faults name in `only_with` the recipe meets. Leave out the unknown ones."""
        return {}

    def unknown_flags(self, recipe: Recipe) -> list[str]:
        """Return the flags that might set the cache's type, for all that is known of them."""
        return []

    def model_name(self, recipe: Recipe) -> str:
        """Return the name or the path under which the model's config is to be found."""
        return str(recipe.model)

    def unexercised_flags(self, recipe: Recipe) -> list[str]:
        """Return the flags that change how the cache is used, in a way that only the real server shows."""
        return []

    def own_drafter(self, recipe: Recipe) -> str | None:
        """Return the name or the path of the draft model, if its weights are missing from the estimate of memory."""
        return None

    def for_a_trial_load(self, recipe: Recipe) -> Recipe | None:
        """Return the recipe such that it opens its real files on the CPU with little memory, if the engine can."""
        return None

    def asks_for_a_gpu(self, recipe: Recipe) -> bool | None:
        """Tell whether the server is to run on a GPU. None if it takes one where there is one."""
        return None

    def finds_a_gpu(self, make_command: Callable[[], Command]) -> bool:
        """Tell whether the program can use a GPU, if it is one that would serve without one too."""
        return True

    def lint(self, recipe: Recipe) -> Iterator[Remark]:
        """Yield what can be seen to be wrong with the recipe before it boots."""
        yield from ()

    def lint_on(self, recipe: Recipe, gpus: list[Gpu]) -> Iterator[Remark]:
        """Yield what keeps the recipe from running on these GPUs."""
        yield from ()

    def workarounds(self, recipe: Recipe) -> list[Workaround]:
        """Return the settings that can be turned down, beside the cache type and speculation."""
        return []

    def replacements(self, recipe: Recipe) -> list[Workaround]:
        """Return the changes that bring other kernels: another cache type, or another backend."""
        return []

    def ways_to_make_room(self, recipe: Recipe) -> list[Workaround]:
        """Return the changes that leave more memory for the cache, the mildest first."""
        return []

    def with_limits(self, limits: Limits) -> tuple[Workaround, ...]:
        """Return the changes that set these limits."""
        context, requests, percent = limits
        changes = [
            ("context", self.context_flag, context, f"prompts of more than {context:,} tokens"),
            ("batching", self.requests_flag, requests, f"running more than {requests} requests side by side"),
            ("memory", self.share_flag, percent and f"0.{percent:02}", "some of the cache's room"),
        ]
        return tuple(
            Workaround(setting, f"{flag} {value}", gives_up, methodcaller("with_flags", flag, str(value)))
            for setting, flag, value, gives_up in changes
            if value
        )

    def workaround_taken(self, log: str) -> Workaround | None:
        """Return the setting that a server turned down by itself, by the log of its boot, if that costs speed."""
        return None

    def feature_lacked(self, recipe: Recipe, log: str) -> str | None:
        """Return a sentence on what the build lacks, if the log of a failed boot says that it does not know that."""
        return None

    # Launching

    def spreads_over_all_gpus(self, recipe: Recipe) -> bool:
        """Tell whether the flags ask for several GPUs without saying how many."""
        return False

    def on_gpu(self, recipe: Recipe, gpu: Gpu | None) -> Recipe:
        """Return the recipe as it can be served on this machine's GPU. Whatever that changes is listed as untested."""
        return recipe

    def without_a_gpu(self, recipe: Recipe, arch: int) -> Recipe | None:
        """Return a canary's recipe as the installed build serves it with this GPU emulated. None if it cannot."""
        return None

    def canary_bytes(self, recipe: Recipe) -> int:
        """Return the GPU memory that the recipe's server takes with a canary."""
        return CANARY_SERVER_BYTES

    @abstractmethod
    def command(self, recipe: Recipe, host: str, port: int, gpu: Gpu | None) -> Command:
        """Return the command that starts the server, with the variables that it needs beside the recipe's."""

    # Talking to the server

    def is_owner(self, name: str) -> bool:
        """Tell whether a server is this engine's, if its /v1/models says that the model is owned by this name."""
        return name == self.owned_by

    def request_fields(self, *, cached: bool) -> dict[str, Any]:
        """Return the fields that turn a repetition penalty off, and the prefix cache too unless `cached`."""
        return {}

    def fields_offered(self, transport: Transport) -> set[str]:
        """Return the fields that a completion request may have. Those that vLLM has too go by its names."""
        return {"stream", "temperature", "stop"}

    def spell_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a generated request's fields as this engine takes them. A default must not be left to the server."""
        return {name: fields[name] for name in ("max_tokens", "stream", "temperature", "stop")}

    def chat_format(self, recipe: Recipe) -> ChatFormat | None:
        """Return what the recipe's parsers take out of a canary's answer. None if only trying can tell."""
        return None

    def read_load(self, transport: Transport) -> Load | None:
        return None

    def read_info(self, transport: Transport, model: dict[str, Any]) -> ServerInfo | None:
        """Return what the server says of itself, given its entry in /v1/models. None if that is nothing."""
        return None

    def read_counters(self, transport: Transport) -> Counters | None:
        """Return the counters that the server keeps itself, if it does."""
        return None

    def counters_in(self, event: dict[str, Any]) -> Counters | None:
        """Return a request's own counters, if this event of its stream has them."""
        return None

    def accepted_share(self, answer: dict[str, Any]) -> float | None:
        """Return the share of a canary's drafts that were accepted, if a whole answer has that in place of counters."""
        return None
