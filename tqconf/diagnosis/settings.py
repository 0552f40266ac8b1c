"""Tell from a log which conditions of `fixtures/conditions.yaml` each start of the server met."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise

from tqconf.diagnosis.reading import Piece
from tqconf.spec.models import layer_types, model_named_in

_ARGUMENTS = "non-default args: {"
_CONFIG = "LLM engine (v"
_CONFIG_BYTES, _BANNER_BYTES = 2**13, 2**11

# vLLM's first line lists the arguments that differ from these. Its engine's first line lists most of them again.
_DEFAULTS = {
    "speculative_config": "None",
    "spec_method": "None",
    "spec_model": "None",
    "enforce_eager": "False",
    "optimization_level": "2",
    "cudagraph_mode": "None",
    "async_scheduling": "True",
    "enable_chunked_prefill": "True",
    "enable_prefix_caching": "True",
    "max_num_seqs": "256",
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "kv_cache_dtype_skip_layers": "None",
    "kv_cache_memory_bytes": "None",
    "gpu_memory_utilization": "0.9",
    "language_model_only": "False",
    "attention_backend": "None",
    "attention_config": "None",
}
_NAMES = "|".join([*_DEFAULTS, "model"])
# These patterns are for text without white space. Of <CUDAGraphMode.NONE: 0> they take NONE.
_VALUE = r"""['"]?(?:<\w+\.)?([\w./-]+|[{\[])"""
_SETTING = re.compile(rf"""[,:{{]['"]?({_NAMES})(?:['"]:|=){_VALUE}""")
_METHOD = re.compile(rf"""(?:speculative_config(?:['"]:|=)[^)}}]{{0,300}}?|spec_)method(?:['"]:|=){_VALUE}""")
_STRING_OR_BRACE = re.compile(r"""'[^']*'|"[^"]*"|[{}]""")
_VERSION = re.compile(r"(?:version|engine\(v)(\d{1,3})\.(\d{1,3})\.(\d{1,3})(\.?dev|rc)?")
_GRAPHS_BY_NUMBER = {"0": "NONE", "1": "PIECEWISE"}  # of -O, and of cudagraph_mode
_LOOKUPS = ("ngram", "suffix")

# What a server says later, once it has seen the model and the GPU.
_ANNOUNCED = {
    "setting cudagraph_mode=PIECEWISE": ("cudagraph_mode", "PIECEWISE"),
    "setting cudagraph_mode=NONE": ("cudagraph_mode", "NONE"),
    "Asynchronous scheduling is disabled": ("async_scheduling", "False"),
    "Async scheduling will be disabled": ("async_scheduling", "False"),
    "Async scheduling not supported": ("async_scheduling", "False"),
    "mamba page size": ("hybrid", "True"),
    "Mamba cache": ("hybrid", "True"),
    "set to disabled": ("flash_attention_supported", "False"),
    "speculative implementation 'ngram": ("method", "ngram"),
    "statistics ngram": ("method", "ngram"),
    "speculative implementation 'draft": ("method", "draft"),
    "statistics draft": ("method", "draft"),
}


@dataclass
class LoggedSettings:
    """One start's settings, as vLLM spells them. Those that the log does not show are left out."""

    values: dict[str, str] = field(default_factory=dict)
    version: tuple[int, ...] | None = None
    are_complete: bool = False

    def _is(self, name: str, *values: str) -> bool | None:
        return self.values[name] in values if name in self.values else None

    def _is_not(self, name: str, *values: str) -> bool | None:
        return self.values[name] not in values if name in self.values else None

    def _speculation(self) -> dict[str, bool | None]:
        method = self.values.get("method")
        if method:
            return {"speculation": True, "mtp": method.endswith("mtp"), "drafter": not method.startswith(_LOOKUPS)}
        if self._is("speculative_config", "None") and not self._is_not("spec_model", "None"):
            return dict.fromkeys(("speculation", "mtp", "drafter"), False)
        return {"speculation": True} if "speculative_config" in self.values else {}

    def _graphs(self) -> dict[str, bool | None]:
        mode = self.values.get("cudagraph_mode")
        if self._is("enforce_eager", "True"):
            mode = "NONE"
        elif mode == "None":
            mode = self.values.get("optimization_level", "2").removeprefix("O")
        if mode is None:
            return {}
        mode = _GRAPHS_BY_NUMBER.get(mode, mode.upper())
        return {"graphs": mode != "NONE", "full-graphs": mode not in ("NONE", "PIECEWISE")}

    def _model(self) -> dict[str, bool | None]:
        if self._is("hybrid", "True"):
            return {"hybrid": True}
        known = model_named_in(self.values.get("model", ""))
        return {"hybrid": "recurrent" in layer_types(known).values()} if known else {}

    def conditions(self) -> dict[str, bool]:
        """Tell for each condition whether it is met. Leave out those that the log does not show."""
        met = {
            "eager": self._is("enforce_eager", "True"),
            "async-scheduling": self._is_not("async_scheduling", "False"),
            "unchunked-prefill": self._is("enable_chunked_prefill", "False"),
            "prefix-caching": self._is_not("enable_prefix_caching", "False"),
            "batching": self._is_not("max_num_seqs", "1"),
            "bfloat16": self._is_not("dtype", "float16", "half", "torch.float16"),
            "skipped-layers": self._is_not("kv_cache_dtype_skip_layers", "None"),
            "pinned-cache-size": self._is_not("kv_cache_memory_bytes", "None"),
            "all-gpu-memory": self._is("gpu_memory_utilization", "1", "1.0"),
            "text-only": self._is("language_model_only", "True"),
            "chosen-backend": self._is_not("attention_backend", "None") or self._is_not("attention_config", "None"),
            "no-flash-attention": self._is("flash_attention_supported", "False"),
        }
        met |= self._speculation() | self._graphs() | self._model()
        return {name: is_met for name, is_met in met.items() if is_met is not None}

    def read(self, text: str) -> None:
        """Take the settings of a line. Of two with one name the first counts: a drafter has a `model` too."""
        found = dict(reversed(_SETTING.findall(text)))
        if method := _METHOD.search(text):
            found["method"] = method[1]
        self.values |= {name: value for name, value in found.items() if value != "None" or name not in self.values}

    def read_version(self, text: str) -> None:
        for major, minor, patch, is_early in _VERSION.findall(text)[-1:]:
            self.version = (int(major), int(minor), int(patch) - bool(is_early))


def _whole_dict(text: str) -> str | None:
    """Return the text up to the brace that closes its first, or None if it is cut short."""
    depth = 0
    for found in _STRING_OR_BRACE.finditer(text.replace("\\'", "")):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 0:
            return found.string[: found.end()]
    return None


class SettingsReader:
    def __init__(self) -> None:
        self._starts = [0]
        self._settings = [LoggedSettings()]

    def read(self, piece: Piece) -> None:
        def text(start: int, stop: int) -> str:
            return piece.squeezed[max(start, 0) : stop].decode(errors="replace")

        phrases = (_ARGUMENTS, _CONFIG, *_ANNOUNCED)
        events = sorted((at, phrase) for phrase in phrases for at in piece.offsets(phrase))
        for (at, phrase), (following, _) in pairwise([*events, (len(piece.squeezed), "")]):
            if phrase == _ARGUMENTS:
                line = text(at, following)
                whole = _whole_dict(line)
                self._starts.append(piece.position + at)
                self._settings.append(LoggedSettings(dict(_DEFAULTS) if whole else {}, are_complete=bool(whole)))
                self._settings[-1].read(whole or line[:_CONFIG_BYTES])
                self._settings[-1].read_version(text(at - _BANNER_BYTES, at))
            elif phrase == _CONFIG:
                self._settings[-1].read(text(at, min(at + _CONFIG_BYTES, following)))
                self._settings[-1].read_version(text(at, at + 40))
            else:
                self._settings[-1].values.update([_ANNOUNCED[phrase]])

    def at(self, position: int | None) -> LoggedSettings:
        """Return the settings of the start that wrote this part of the log. None stands for its end."""
        return self._settings[-1 if position is None else bisect_right(self._starts, position) - 1]
