"""The sizes of a Transformer, once every setting has been chosen."""

from dataclasses import dataclass, fields
from typing import Self

from lmp.config.schema import ModelSettings


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    ffn_width: int
    context: int
    dropout: float
    tied: bool
    qk_norm: bool
    rope_base: float
    norm_eps: float

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        values = {field.name: getattr(settings, field.name) for field in fields(cls)}
        if unset := [name for name, value in values.items() if value is None]:
            raise ValueError(f"These model settings have no value yet: {', '.join(unset)}")
        return cls(**values)

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.kv_heads
