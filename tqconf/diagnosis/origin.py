"""Tell which engine wrote a log, and with which cache type."""

import re
from collections import deque
from dataclasses import dataclass
from itertools import islice

from tqconf.diagnosis.reading import Piece

MOST_SETTINGS = 10_000


@dataclass(frozen=True)
class Engine:
    name: str  # as in the `engine` of a fault
    title: str
    marks: tuple[str, ...]  # what only its log has
    commands: tuple[str, ...] = ()  # these also stand in scripts and in prose, so they count only beside a failure
    logger: re.Pattern[bytes] | None = None  # the start of its lines, without white space
    borrows_from: str | None = None  # an engine whose marks its log also has, but whose flags it does not take


# fmt: off
_VLLM = (
    "non-default args:", "LLM engine (v", "vLLM API server", "Starting vLLM", "Automatically detected platform",
    "Resolved architecture:", "Loading weights took", "Avg generation throughput", "EngineCore",
    "vllm/v1/", "/vllm/engine/", "/vllm/entrypoints/", "-packages/vllm/", "-packages\\vllm\\",
    "VllmWorker", "vllm serve: error", "vllm: error",
)
_LLAMA = (
    "llama_model_load", "llama_init_from_model:", "llama_context:", "llama_kv_cache", "llama_server:", "load_tensors:",
    "system_info: n_threads", "server is listening on", "srv load_model:", "update_slots:", "launch_slot_:",
    "ggml_cuda_", "ggml_metal_", "ggml_vulkan:", "ggml_backend_", "GGML_ASSERT(", "libggml", "ggml/src/", "ggml\\src\\",
    "error while handling argument", "error: invalid argument:", "srv operator():",
    "created context checkpoint", "restored context checkpoint", "id_slot=",
)
_LUCEBOX = ("[server] loading tokenizer", "[server] listening on", "[backend_factory]", "[target] target loaded")
# What only TurboQuant's code in vLLM leaves in a log.
_TRACES = (
    "turboquant_attn", "triton_turboquant", "Using TURBOQUANT",
    "TurboQuant is not yet", "TurboQuant KV cache is", "Unknown TurboQuant",
)
# fmt: on
_VLLM_LOGGER = re.compile(rb"[A-Z]{4}\d\d-\d{4}:\d\d:\d\d\[?[\w./]{1,99}\.py:\d+\]")
_LLAMA_LOGGER = re.compile(rb"\d\.\d\d\.\d{3}\.\d{3}[DIWE][a-z]")
ENGINES = (
    Engine("vllm", "vLLM", _VLLM, commands=("vllm serve", "vllm.entrypoints", "vllm-openai"), logger=_VLLM_LOGGER),
    Engine("llamacpp", "llama.cpp", _LLAMA, commands=("llama-server",), logger=_LLAMA_LOGGER),
    Engine("lucebox", "Lucebox", _LUCEBOX, commands=("dflash_server",), borrows_from="llamacpp"),
    # These two are known only so that they do not get the advice for another.
    Engine(
        "ollama",
        "Ollama",
        ("level=INFO source=", "level=ERROR source=", "llama runner process"),
        borrows_from="llamacpp",
    ),
    Engine("sglang", "SGLang", ("sglang/srt/", "server_args=ServerArgs(", "#running-req:"), borrows_from="vllm"),
)
_SETTINGS = {  # by the phrase that starts each, without white space
    "kv_cache_dtype": re.compile(rb"""kv_cache_dtype(?:=['"]?|['"]:['"])(turboquant_\w+?|[a-z\d_]+)['",)]"""),
    "Using turboquant": re.compile(rb"Using(\w{1,30}?)datatypetostore"),
    "K (": re.compile(rb"K\((\w{1,20})\):[\d.]+MiB,V\((\w{1,20})\)"),
    "cache_type_k": re.compile(rb"cache_type_k=([a-z\d_]{1,20})\[server\].{0,3}cache_type_v=([a-z\d_]{1,20})\["),
}
_TURBOQUANT = re.compile(r"turbo|tbq|tq3")


@dataclass(frozen=True)
class Cache:
    type: str | None = None  # "KEYS/VALUES" if the two differ
    turboquant: bool | None = None  # None if the log does not show it

    def conditions(self) -> dict[str, bool]:
        met = {} if self.turboquant is None else {"turboquant": self.turboquant}
        if self.type:
            met |= {"8-bit-keys": self.type.endswith("k8v4"), "two-cache-types": "/" in self.type}
        return met


class OriginReader:
    def __init__(self) -> None:
        self._marked: dict[Engine, int] = {}  # by the position of the first mark
        self._named: list[Engine] = []
        self._settings: deque[tuple[int, str | None]] = deque(maxlen=MOST_SETTINGS)  # None for one of `_TRACES`

    def read(self, piece: Piece) -> None:
        # The first marks decide. Later ones may be in a prompt.
        for engine in () if self._marked else ENGINES:
            offsets = [at for mark in engine.marks for at in islice(piece.offsets(mark), 1)]
            if engine.logger and (logged := engine.logger.search(piece.squeezed, 0, 2**16)):
                offsets.append(logged.start())
            if offsets:
                self._marked[engine] = min(offsets)
            if any(True for command in engine.commands for _ in piece.offsets(command)):
                self._named.append(engine)
        for phrase, pattern in _SETTINGS.items():
            for at in piece.offsets(phrase):
                if found := pattern.match(piece.squeezed, at, at + 100):
                    self._settings.append((piece.position + at, b"/".join(dict.fromkeys(found.groups())).decode()))
        for trace in _TRACES:
            self._settings.extend((piece.position + at, None) for at in piece.offsets(trace))

    def engine(self, *, failed: bool) -> Engine | None:
        if not self._marked:
            return self._named[0] if failed and self._named else None
        first = min(self._marked, key=lambda engine: self._marked[engine])
        wrappers = [engine for engine in self._marked if engine.borrows_from == first.name]
        return wrappers[0] if wrappers else first

    def cache(self, run: range) -> Cache:
        """Return the cache of the server that wrote this part of the log. Some layers may have other types."""
        seen = [name for position, name in self._settings if position in run]
        types = [name for name in seen if name]
        if turboquant := [name for name in types if _TURBOQUANT.search(name)]:
            return Cache(turboquant[0], turboquant=True)
        if None in seen:
            return Cache(turboquant=True)
        return Cache(types[0], turboquant=False) if types else Cache()
