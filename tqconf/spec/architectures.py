"""Load the table of GPU architectures."""

from dataclasses import dataclass

from tqconf.spec.catalog import load_entries

DEFAULT_ARCH = 120  # what a run without a GPU and without a marker emulates


@dataclass(frozen=True)
class Architecture:
    """One entry of fixtures/architectures.yaml, whose head explains the fields."""

    name: str
    marker: bool = True
    shared_kb: int = 99
    memory_gib: int = 24
    context_gib: float = 0.35
    libraries_gib: float = 0
    native_fp8: bool = True
    over_control: float | None = None
    measured: bool = False


_ARCHITECTURES = load_entries("architectures", Architecture, key="name")
TARGETS = {name: int(name.removeprefix("sm")) for name, entry in _ARCHITECTURES.items() if entry.marker}


def architecture(arch: int) -> Architecture:
    """Return the entry for a compute capability, such as 120."""
    return _ARCHITECTURES.get(f"sm{arch}") or Architecture(f"sm{arch}", marker=False)
