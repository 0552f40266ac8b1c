"""Where each field of a token's key and value lies in its cache slot. docs/own-kernels.md has the spec."""

from dataclasses import dataclass

FP16_MAX = 65504.0
E4M3_BIAS = 7

PRESETS = {  # name: (key bits, value bits)
    "k8v4": (8, 4),
    "4bit_nc": (4, 4),
    "k3v4_nc": (3, 4),
    "3bit_nc": (3, 3),
}
DEFAULT_PRESET = "4bit_nc"


@dataclass(frozen=True)
class SlotFormat:
    """One KV head of one token: key codes, key norm, value codes, value step, value minimum.

    8-bit keys are floats with no norm. `fp8_bias` is their exponent bias: 7 is e4m3, 15 is e4b15.
    """

    head_size: int
    key_bits: int
    value_bits: int
    fp8_bias: int = E4M3_BIAS

    def __post_init__(self) -> None:
        if self.head_size <= 0 or self.head_size % 8:
            raise ValueError(f"head size {self.head_size} is not a positive multiple of 8")

    @classmethod
    def of(cls, preset: str, head_size: int) -> "SlotFormat":
        if preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(PRESETS)}")
        return cls(head_size, *PRESETS[preset])

    @property
    def fp8_keys(self) -> bool:
        return self.key_bits == 8

    @property
    def norm_at(self) -> int:
        return self.head_size * self.key_bits // 8

    @property
    def values_at(self) -> int:
        return self.norm_at + (0 if self.fp8_keys else 2)

    @property
    def step_at(self) -> int:
        return self.values_at + self.head_size * self.value_bits // 8

    @property
    def minimum_at(self) -> int:
        return self.step_at + 2

    @property
    def size(self) -> int:
        """Bytes in a slot, rounded up to an even number."""
        end = self.minimum_at + 2
        return end + end % 2
