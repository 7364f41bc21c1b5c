"""A model's shape and weights in llama.cpp's conventions, written to a GGUF file a tensor at a time.

llama.cpp stores a norm's whole scale, -exp(A_log) in place of `A_log`, and the experts' gate and up matrices apart. It
pairs value head h with key head h mod Hk, where we use h div (Hv / Hk). For Llama it rotates neighbouring channels,
where we rotate the two halves of a head.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Stored
from torch import Tensor

from nextstate.errors import UserError
from nextstate.model.config import ModelConfig
from nextstate.model.families import FamilyConfig
from nextstate.model.layers import rotary_frequencies
from nextstate.model.weights import Shapes, Weights
from nextstate.progress import progress

GgufType = Literal["f32", "bf16", "q8_0"]
_FILE_TYPES = {"f32": "ALL_F32", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
_PARAMETER = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


def architecture(config: ModelConfig) -> str:
    """llama.cpp's name for it. Raises if llama.cpp would not compute what this model does."""
    if isinstance(config, FamilyConfig):
        name = config.family.replace("_", "")
    else:
        name = "qwen35moe" if config.num_experts else "qwen35"
    interval, variant = _interval(config), config.variant
    lacking = {
        "attention layers at uneven intervals": any(
            config.attends(layer) != ((layer + 1) % interval == 0) for layer in range(config.num_hidden_layers)
        ),
        "linear_key_head_dim other than linear_value_head_dim": config.linear_key_head_dim
        != config.linear_value_head_dim,
        "norm_topk_prob = false": not variant.renormalised,
        "attention_bias": variant.output_bias and name != "llama",
        "rope_type llama3": variant.rope_scaling and variant.rope_scaling.low_freq_factor and name != "llama",
        "heads that do not add up to hidden_size": name == "qwen2"
        and config.num_attention_heads * config.head_dim != config.hidden_size,
    }
    if option := next((option for option, used in lacking.items() if used), None):
        raise UserError(f"llama.cpp's {name} does not support {option}; convert it to a Hugging Face folder instead")
    return name


def _interval(config: ModelConfig) -> int:
    layers = config.num_hidden_layers
    return 1 + next(filter(config.attends, range(layers)), layers)


def describe(writer: gguf.GGUFWriter, config: ModelConfig, kind: GgufType) -> None:
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[kind]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_rope_dimension_count(config.rotary_dim)
    if (scaling := config.variant.rope_scaling) and scaling.low_freq_factor is None:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling.factor)
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        if config.shared_expert_intermediate_size:
            writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if not isinstance(config, FamilyConfig):
        writer.add_full_attention_interval(_interval(config))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        # The pairs of channels are dealt to time, height and width, which for text are all the token's position.
        writer.add_rope_dimension_sections([*((config.rotary_dim // 2 + extra) // 3 for extra in (2, 1, 0)), 0])


def write_weights(
    writer: gguf.GGUFWriter, weights: Weights, config: ModelConfig, shapes: Shapes, kind: GgufType
) -> Counter[str]:
    """Write the whole file, once `writer` has all its metadata. Returns the number of tensors of each type."""
    factors, types = dict(_rope_factors(config)), dict[str, Stored]()
    planned = [
        pair for name, shape in shapes.items() for pair in _converted(config, name, torch.empty(shape, device="meta"))
    ]
    for name, tensor in (*factors.items(), *planned):
        types[name] = stored = _stored_as(name, tensor, kind)
        size = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
        writer.add_tensor_info(name, size, np.dtype(np.uint8), int(np.prod(size)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in factors.values():
        writer.write_tensor_data(tensor.numpy())
    with progress("writing weights", len(shapes)) as advance:
        for source, shape in shapes.items():
            for name, tensor in _converted(config, source, weights.read(source, shape)):
                writer.write_tensor_data(_encoded(tensor, types[name]))
            advance()
    return Counter(stored.name for stored in types.values())


def _rope_factors(config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """Llama 3's scaling, as what each frequency is divided by."""
    if (scaling := config.variant.rope_scaling) and scaling.low_freq_factor is not None:
        plain = config.model_copy(update={"options": config.variant._replace(rope_scaling=None)})
        cpu = torch.device("cpu")
        yield "rope_freqs.weight", rotary_frequencies(plain, cpu) / rotary_frequencies(config, cpu)


def _converted(config: ModelConfig, name: str, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    found = _PARAMETER.fullmatch(name)
    assert found is not None
    layer, part, leaf = found.groups("")
    block, family = f"blk.{layer}." if layer else "", config.family if isinstance(config, FamilyConfig) else None
    if part == "mlp.experts.gate_up_proj":
        yield from zip((f"{block}ffn_{half}_exps.weight" for half in ("gate", "up")), x.chunk(2, dim=1), strict=True)
        return
    if part.startswith("linear_attn."):
        x = _delta_net(config, part.removeprefix("linear_attn."), x)
    elif part.endswith("norm"):
        x = x.float() + config.variant.norm_offset
    elif part == "mlp.shared_expert_gate":
        x = x[0]
    elif family == "llama" and part in ("self_attn.q_proj", "self_attn.k_proj"):
        x = x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    target = "post_attention_norm" if part == "post_attention_layernorm" and not family else _NAMES[part]
    yield block + target + leaf, x


def _delta_net(config: ModelConfig, part: str, x: Tensor) -> Tensor:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def dealt(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    if part in ("in_proj_qkv", "conv1d"):
        start = 2 * keys * config.linear_key_head_dim
        return torch.cat([x[:start], dealt(x[start:])]).flatten(1)
    if part == "out_proj":
        return dealt(x.T).T
    if part == "A_log":
        return dealt(-x.float().exp())
    return x if part == "norm" else dealt(x)


def _stored_as(name: str, tensor: Tensor, kind: GgufType) -> Stored:
    """Vectors, taps and routers stay in F32, as llama.cpp expects. Rows that Q8_0's blocks do not divide take F16."""
    if tensor.ndim == 1 or "ssm_conv1d" in name or "ffn_gate_inp" in name:
        return Stored.F32
    stored = Stored[kind.upper()]
    return Stored.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0] else stored


def _encoded(tensor: Tensor, stored: Stored) -> np.ndarray:
    if stored == Stored.BF16:  # numpy has no such type, and torch's cast needs no copy in fp32
        return tensor.to(torch.bfloat16).contiguous().view(torch.uint8).numpy()
    return gguf.quantize(tensor.float().contiguous().numpy(), stored)
