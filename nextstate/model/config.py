"""A model's shape under the names of Qwen3.5's `config.json`, the released shapes, and the recipe's `[model]`."""

import math
from typing import Any, Literal, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, ValidationError, model_validator

from nextstate.errors import UserError, describe_invalid
from nextstate.settings import Settings

MODEL_TYPES = {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
_MOE_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")


class RopeScaling(NamedTuple):
    """Rotary frequencies are divided by `factor`: all of them or, given the other three, Llama 3's low ones."""

    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None


class Variant(NamedTuple):
    """The options in which the families in `families.py` differ. The defaults are Qwen3.5's."""

    gated: bool = True
    """A sigmoid gate on attention's output."""
    normed_heads: bool = True
    """An RMS norm on each query and key."""
    norm_offset: float = 1.0
    """A norm scales by its weight plus this."""
    qkv_bias: bool = False
    output_bias: bool = False
    renormalised: bool = True
    """The weights of a token's chosen experts sum to one."""
    rope_scaling: RopeScaling | None = None
    padding_token: int | None = None
    """As in transformers, looking this token up gives its embedding no gradient."""


class ModelConfig(Settings):
    """The defaults are those of Qwen3.5-35B-A3B."""

    vocab_size: PositiveInt = 248_320
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    full_attention_interval: PositiveInt = 4
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt = 2
    head_dim: PositiveInt = 256
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    num_experts: NonNegativeInt = 256
    """0 gives the dense variant, whose MLP is `intermediate_size` wide."""
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    intermediate_size: PositiveInt = 6144
    tie_word_embeddings: bool = False
    max_position_embeddings: PositiveInt = 262_144
    rope_theta: PositiveFloat = 1e7
    partial_rotary_factor: PositiveFloat = 0.25
    rms_norm_eps: PositiveFloat = 1e-6
    initializer_range: PositiveFloat = 0.02

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than num_experts")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError("head_dim x partial_rotary_factor must be an even number, at most head_dim")
        return self

    @property
    def states_context(self) -> bool:
        """If not, a model from scratch records `data.max_tokens` as its context."""
        return "max_position_embeddings" in self.model_fields_set

    @property
    def variant(self) -> Variant:
        return Variant()

    @property
    def recurs(self) -> bool:
        """Whether any layer is a Gated DeltaNet."""
        return not all(map(self.attends, range(self.num_hidden_layers)))

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def attends(self, layer: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0

    def for_tokens(self, tokens: int) -> Self:
        """This config with a vocabulary of at least `tokens`, rounded up to 64 for matrix kernels and even shards."""
        return self.model_copy(update={"vocab_size": -(-tokens // 64) * 64})

    def active(self, shapes: dict[str, tuple[int, ...]]) -> int:
        """Of the parameters with these shapes, how many one token uses."""
        return sum(
            math.prod(shape) // self.num_experts * self.num_experts_per_tok if ".experts." in name else math.prod(shape)
            for name, shape in shapes.items()
        )

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> Self:
        """Read a `config.json`, flat or with the text model under `text_config`."""
        text = config.get("text_config", config)
        rope = text.get("rope_parameters") or {}
        for key, value, supported in [
            ("rope_type", rope.get("rope_type", "default"), "default"),
            ("hidden_act", text.get("hidden_act", "silu"), "silu"),
            ("attention_bias", text.get("attention_bias", False), False),
            ("quantization_config", "quantization_config" in config or None, None),
        ]:
            if value != supported:
                raise UserError(f"config.json: this {key} is not supported; use the unmodified bf16 checkpoint")
        values = {key: value for key, value in (text | rope).items() if key in cls.model_fields}
        values["tie_word_embeddings"] = bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings")))
        if "moe" not in config["model_type"]:
            values["num_experts"] = 0
        try:
            return cls(**values)
        except ValidationError as error:
            raise UserError(f"config.json: {describe_invalid(error)}") from None

    def to_hugging_face(self) -> dict[str, Any]:
        unused = ("intermediate_size",) if self.num_experts else _MOE_KEYS
        layers = range(self.num_hidden_layers)
        # SGLang reads the interval and ignores `layer_types`, so the two must agree wherever an interval can.
        intervals = (self.full_attention_interval, *range(1, self.num_hidden_layers + 2))
        fitting = (
            each for each in intervals if all(self.attends(layer) == ((layer + 1) % each == 0) for layer in layers)
        )
        return self.model_dump(exclude={*unused, "rope_theta"}) | {
            "full_attention_interval": next(fitting, self.full_attention_interval),
            "architectures": ["Qwen3_5MoeForCausalLM" if self.num_experts else "Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_moe_text" if self.num_experts else "qwen3_5_text",
            "hidden_act": "silu",
            "dtype": "float32",
            "layer_types": ["full_attention" if self.attends(layer) else "linear_attention" for layer in layers],
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": self.rope_theta,
                "partial_rotary_factor": self.partial_rotary_factor,
            },
        }


# The released checkpoints that shipped recipes name, so that `plan` needs no download.
_35B = ModelConfig()
_397B = ModelConfig(
    hidden_size=4096,
    num_hidden_layers=60,
    num_attention_heads=32,
    linear_num_value_heads=64,
    num_experts=512,
    num_experts_per_tok=10,
    moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024,
)
_DENSE = ModelConfig(
    hidden_size=1024,
    num_hidden_layers=24,
    num_attention_heads=8,
    linear_num_value_heads=16,
    num_experts=0,
    intermediate_size=3584,
    tie_word_embeddings=True,
)

RELEASED = {
    "Qwen/Qwen3.5-35B-A3B-Base": _35B,
    "Qwen/Qwen3.5-35B-A3B": _35B,
    "Qwen/Qwen-AgentWorld-35B-A3B": _35B,
    "Qwen/Qwen3.5-397B-A17B": _397B,
    "Qwen/Qwen3.5-0.8B-Base": _DENSE,
}


class ModelSettings(Settings):
    init: str = ""
    """A Hugging Face folder, a hub id, a run folder or a checkpoint to start from. Empty starts from scratch."""
    shape: ModelConfig = ModelConfig()
    """For a model from scratch, under the names of Qwen3.5's `config.json`. The tokenizer decides `vocab_size`."""
    copying: bool = False
    """Start a model from scratch with weights that already copy from the context. `init` overrides it."""
    force_echo: bool = False
    """Where training turns echo the line that was entered, open answers with that line instead of predicting it."""
    lora_rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank, on the linear layers and on every expert. 0 trains all weights."""
    lora_alpha: PositiveFloat = 32
    """An adapter's output is scaled by `lora_alpha / lora_rank`."""

    @model_validator(mode="after")
    def _lora_needs_a_base(self) -> Self:
        if self.lora_rank and not self.init:
            raise ValueError("lora_rank needs a pretrained model to adapt; set model.init")
        return self
