"""Gated DeltaNet, attention and their small parts. Parameter names are those of transformers.

Weights are cast to the activations' dtype where they are used, so fp32 weights train with bf16 arithmetic.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nextstate.kernels.linear import linear
from nextstate.kernels.norm import rms_norm
from nextstate.kernels.swiglu import swiglu
from nextstate.model.config import ModelConfig
from nextstate.model.forest import DeltaHeads, Mixer


class Weight(nn.Module):
    """A module that holds only `weight`, so that the parameter has the name used in checkpoints."""

    def __init__(self, *shape: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Linear(Weight):
    def __init__(self, inputs: int, outputs: int, bias: bool = False):
        super().__init__(outputs, inputs)
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        output = linear(x, self.weight.to(x.dtype))
        return output if self.bias is None else output + self.bias.to(x.dtype)


class RMSNorm(Weight):
    """Scales by `offset` + weight. Qwen3.5 stores each scale minus one, except in Gated DeltaNet's norm."""

    def __init__(self, size: int, eps: float, offset: float):
        super().__init__(size)
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float() + self.offset, self.eps)


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int):
        super().__init__()
        self.gate_proj = Linear(hidden, width)
        self.up_proj = Linear(hidden, width)
        self.down_proj = Linear(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class GatedDeltaNet(nn.Module):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        self.layer = layer
        self.heads = heads = DeltaHeads.of(config)
        self.dt_bias = nn.Parameter(torch.empty(heads.value_heads))
        self.A_log = nn.Parameter(torch.empty(heads.value_heads))
        self.conv1d = Weight(sum(heads.widths), 1, config.linear_conv_kernel_dim)
        self.norm = RMSNorm(heads.value_dim, config.rms_norm_eps, offset=0.0)
        self.out_proj = Linear(heads.widths[2], config.hidden_size)
        self.in_proj_qkv = Linear(config.hidden_size, sum(heads.widths))
        self.in_proj_z = Linear(config.hidden_size, heads.widths[2])
        self.in_proj_b = Linear(config.hidden_size, heads.value_heads)
        self.in_proj_a = Linear(config.hidden_size, heads.value_heads)

    def forward(self, x: Tensor, mixer: Mixer) -> Tensor:
        g = -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        beta = self.in_proj_b(x).sigmoid()
        output = mixer.recur(self.layer, self.heads, self.in_proj_qkv(x), self.conv1d.weight[:, 0], g, beta)
        return self.out_proj(swiglu(self.in_proj_z(x), self.norm(output).flatten(1)))


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        self.layer, self.config, self.variant = layer, config, config.variant
        hidden, width, variant = config.hidden_size, config.head_dim, config.variant
        queries, keys = config.num_attention_heads * width, config.num_key_value_heads * width
        self.q_proj = Linear(hidden, queries * (1 + variant.gated), variant.qkv_bias)  # a head's query, then its gate
        self.k_proj = Linear(hidden, keys, variant.qkv_bias)
        self.v_proj = Linear(hidden, keys, variant.qkv_bias)
        self.o_proj = Linear(queries, hidden, variant.output_bias)
        if variant.normed_heads:
            self.q_norm = RMSNorm(width, config.rms_norm_eps, variant.norm_offset)
            self.k_norm = RMSNorm(width, config.rms_norm_eps, variant.norm_offset)

    def forward(self, x: Tensor, mixer: Mixer) -> Tensor:
        width = self.config.head_dim
        q, k, v = (project(x).unflatten(1, (-1, width)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.variant.gated:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)  # [T, Hq, d] each
        if self.variant.normed_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        angles = mixer.positions[:, None, None] * rotary_frequencies(self.config, x.device)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        output = mixer.attend(self.layer, _rotate(q, cos, sin), _rotate(k, cos, sin), v)
        return self.o_proj((output * gate.sigmoid() if self.variant.gated else output).flatten(1))


def rotary_frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """[rotary_dim / 2] The angle that each pair of channels turns by from one position to the next."""
    rotary, scaling = config.rotary_dim, config.variant.rope_scaling
    frequencies = 1 / config.rope_theta ** (torch.arange(0, rotary, 2, device=device).float() / rotary)
    if scaling is None:
        return frequencies
    factor, low, high, context = scaling
    if low is None or high is None or context is None:
        return frequencies / factor
    # Llama 3 keeps the frequencies that turn more than `high` times in its original context, and blends down to `low`.
    turns = frequencies * (context / (2 * math.pi))
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > low).float()
    return (frequencies / factor).lerp(frequencies, kept)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions on the first channels of each head."""
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
