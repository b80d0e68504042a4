"""The shape of a decoder."""

import dataclasses

# The kinds of layer, by their names in a config's `layer_types`. `kinds.py` has their code.
FULL_ATTENTION = "full_attention"
LINEAR_ATTENTION = "linear_attention"


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretching of the low rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Lora:
    """Trains W + scale B A in place of each matrix W of the layers, and freezes all the rest."""

    rank: int
    scale: float


@dataclasses.dataclass(frozen=True)
class LinearShape:
    """The shape of a layer of linear attention. A key head may serve several value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int = 4  # the width of the convolution

    @property
    def channels(self) -> int:
        """How many numbers a token's queries, keys and values have together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def chunk(self) -> int:
        """How many tokens are computed at once. Longer chunks than a head is wide gain little."""
        return 64 if self.key_size >= 64 else 16


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything in which the supported models differ.

    `heads`, `kv_heads` and `head_size` are those of the layers of full attention.
    """

    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    pattern: tuple[str, ...] = (FULL_ATTENTION,)  # the kinds of the layers, which then repeat
    linear: LinearShape | None = None
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # a norm scales by this plus its weight; 1 in Qwen3.5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    rope_fraction: float = 1.0  # the part of each head that RoPE turns
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3 and Qwen3.5
    gated_attention: bool = False  # Qwen3.5
    tied: bool = False
    max_positions: int | None = None
    lora: Lora | None = None
    value_head: bool = False  # for PPO
    adapter_rank: int = 0  # of frozen factors that are kept apart: see `Linear`

    @property
    def layer_kinds(self) -> list[str]:
        """The kind of each layer, from the first to the last."""
        return [self.pattern[index % len(self.pattern)] for index in range(self.layers)]

    @property
    def period(self) -> int:
        """The number of layers after which their kinds repeat."""
        return min(len(self.pattern), self.layers)

    def shortened(self, layers: int) -> "Architecture":
        """Returns the model cut to `layers`, rounded up so that every kind of layer is kept."""
        whole_periods = layers + -layers % self.period
        return dataclasses.replace(self, layers=min(whole_periods, self.layers))


def as_qwen3_5(arch: Architecture, linear: LinearShape, period: int = 4) -> Architecture:
    """Returns `arch` in Qwen3.5's form, where only one layer in `period` has full attention."""
    return dataclasses.replace(
        arch,
        pattern=(*[LINEAR_ATTENTION] * (period - 1), FULL_ATTENTION),
        linear=linear,
        norm_offset=1.0,
        rope_fraction=0.25,
        qk_norm=True,
        gated_attention=True,
    )
