"""Llama, Qwen2, Qwen3 and Qwen3-MoE as configs of our own model: every layer attends, and a few options differ.

transformers reads the `config.json`, so its defaults and older spellings apply. The parameters have the same names
on our layers as on its own, so checkpoints and adapters are the same on both.
"""

from copy import deepcopy
from functools import cache
from typing import Any

from pydantic import NonNegativeInt, ValidationError

from nextstate.errors import UserError, describe_invalid
from nextstate.model.config import ModelConfig, RopeScaling, Variant
from nextstate.progress import notice

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "tie_word_embeddings", "max_position_embeddings", "rms_norm_eps"),
)
_EXPERT_SIZES = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")


class FamilyConfig(ModelConfig):
    """Apart from `ModelConfig`, whose fields are recipe keys: these families are loaded, never built from scratch."""

    family: str
    options: Variant
    shared_expert_intermediate_size: NonNegativeInt = 0

    @property
    def variant(self) -> Variant:
        return self.options


def family_config(config: dict[str, Any]) -> FamilyConfig | None:
    """Parse a `config.json`. Returns None for another family, or for an option that our layers lack."""
    if (family := config.get("model_type")) not in FAMILIES:
        return None
    from transformers import AutoConfig

    try:
        read = AutoConfig.for_model(**deepcopy(config))
    except Exception as error:  # its validators raise classes of their own
        raise UserError(f"config.json: {' '.join(str(error).split())}") from error
    if option := _missing_option(read):
        _announce(family, option)
        return None
    rope, biased = read.rope_parameters, family != "qwen2" and read.attention_bias
    scaling = None
    if rope["rope_type"] != "default":
        scaling = RopeScaling(*(rope[key] for key in RopeScaling._fields[: 4 if rope["rope_type"] == "llama3" else 1]))
    options = Variant(
        gated=False,
        normed_heads=family.startswith("qwen3"),
        norm_offset=0.0,
        qkv_bias=family == "qwen2" or biased,
        output_bias=biased,
        renormalised=family != "qwen3_moe" or read.norm_topk_prob,
        rope_scaling=scaling,
        padding_token=read.pad_token_id,
    )
    sizes = {key: getattr(read, key) for key in _SIZES + _EXPERT_SIZES * (family == "qwen3_moe")}
    sizes["head_dim"] = getattr(read, "head_dim", None) or read.hidden_size // read.num_attention_heads
    fixed = {"num_experts": 0, "full_attention_interval": 1, "partial_rotary_factor": 1.0}
    try:
        return FamilyConfig(family=family, options=options, rope_theta=rope["rope_theta"], **fixed | sizes)
    except ValidationError as error:
        raise UserError(f"config.json: {describe_invalid(error)}") from None


def _missing_option(read: Any) -> str:
    """The first option of this transformers config that our layers do not implement, or an empty string."""
    rope, layers = read.rope_parameters, getattr(read, "layer_types", None)
    slides = "sliding_attention" in layers if layers else getattr(read, "sliding_window", None)
    lacking = {
        f"rope_type {rope.get('rope_type')}": rope.get("rope_type") not in ("default", "linear", "llama3"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1) != 1,
        f"hidden_act {read.hidden_act}": read.hidden_act not in ("silu", "swish"),
        "sliding_window": slides,
        "mlp_bias": getattr(read, "mlp_bias", False),
        "mlp_only_layers": getattr(read, "mlp_only_layers", None),
        "decoder_sparse_step": getattr(read, "decoder_sparse_step", 1) != 1,
        "per_layer_config": read.to_diff_dict().get("per_layer_config"),
        "quantization_config": getattr(read, "quantization_config", None),
    }
    return next((option for option, used in lacking.items() if used), "")


@cache
def _announce(family: str, option: str) -> None:
    notice(
        f"this {family} model uses {option}, which nextstate's layers lack. It runs on transformers' layers, "
        "without shared prefixes, cached states, drafts or context parallelism"
    )
