"""Decoding on a CPU through `kernels/c/decode.c`: one call for each block, where the modules make about sixty."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nextstate.kernels.compiled import call, fault, library
from nextstate.kernels.paths import KernelPath, announce
from nextstate.model.decoding import DecodingBatch
from nextstate.model.hybrid import HybridModel

_SIZES = (
    *("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rotary_dim"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_conv_kernel_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
)


class _Shape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in (*_SIZES, "shared_width", "vocabulary", "threads")),
        *((name, ctypes.c_float) for name in ("eps", "theta")),
    )


def decoding_batch(model: HybridModel) -> DecodingBatch:
    """Fused for whole fp32 weights on a CPU. Sharding and LoRA work through hooks, which need the modules to run."""
    plain = model.compute_dtype == torch.float32 and all(
        type(each) is nn.Parameter and each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
        for each in model.parameters()
    )
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return (
        FusedBatch(model) if plain and not hooked and model.config.variant.gated and _builds() else DecodingBatch(model)
    )


@cache
def _builds() -> bool:
    if reason := fault("decode"):
        announce("decoding", KernelPath.TORCH, reason)
    return not reason


class FusedBatch(DecodingBatch):
    def __init__(self, model: HybridModel):
        super().__init__(model)
        self._kernels, config = library("decode"), model.config
        self._shape = _Shape(
            *(getattr(config, name) for name in _SIZES),
            config.shared_expert_intermediate_size if config.num_experts else config.intermediate_size,
            *(config.vocab_size, torch.get_num_threads(), config.rms_norm_eps, config.rope_theta),
        )
        self._held: list[Tensor] = []
        self._layers = [(self._mixer_weights(layer), self._mlp_weights(layer)) for layer in model.layers]
        self._head = self._pointers(model.model.norm, model.lm_head or model.model.embed_tokens)
        self._projected: dict[int, Tensor] = {}

    def _forward(self, tokens: Tensor) -> Tensor:
        kernels, shape, (rows, length) = self._kernels, self._shape, tokens.shape
        x = F.embedding(tokens.flatten(), self.model.model.embed_tokens.weight)
        places = torch.tensor(
            [
                (self._numbers[origin], origin.length, added)
                for origin, added in zip(self.origins, self._added, strict=True)
            ]
        )
        self._finals = {}
        for layer, (mixer, mlp) in enumerate(self._layers):
            if layer in self._own:
                shared, own = self._shared[layer], self._own[layer]
                caches = (shared, shared.shape[1], shared.shape[3], own, own.shape[3])
                call(kernels.attention_block, shape, mixer, x, places, *caches, rows, length)
            else:
                memory = self._recurrent[layer]
                if length > 1:
                    memory = self._finals[layer] = [each.clone() for each in memory]
                width = memory[0].shape[2] + shape.linear_num_value_heads * (shape.linear_value_head_dim + 2)
                self._projected[layer] = x.new_empty(len(x), width)
                call(kernels.delta_block, shape, mixer, x, self._projected[layer], *memory, rows, length)
            call(kernels.mlp_block, shape, mlp, x, len(x))
        logits = x.new_empty(len(x), shape.vocabulary)
        call(kernels.head, shape, self._head, x, logits, len(x))
        return logits

    def _recur_after(self, counts: Sequence[int], length: int) -> None:
        if min(counts) == length:
            self._recurrent = self._finals
            return
        for layer, memory in self._recurrent.items():
            inputs = [torch.tensor(counts), self._projected[layer], *memory]
            call(self._kernels.delta_replay, self._shape, self._layers[layer][0], *inputs, len(counts), length)

    def _mixer_weights(self, layer: Any) -> ctypes.Array:
        if layer.attends:
            a = layer.self_attn
            return self._pointers(layer.input_layernorm, a.q_proj, a.k_proj, a.v_proj, a.q_norm, a.k_norm, a.o_proj)
        d = layer.linear_attn
        inputs = (d.in_proj_qkv, d.in_proj_z, d.in_proj_b, d.in_proj_a)
        return self._pointers(layer.input_layernorm, *inputs, d.conv1d, d.A_log, d.dt_bias, d.norm, d.out_proj)

    def _mlp_weights(self, layer: Any) -> ctypes.Array:
        mlp = layer.mlp
        routed, dense = [None] * 4, mlp
        if self.model.config.num_experts:
            routed = [mlp.gate, mlp.shared_expert_gate, mlp.experts.gate_up_proj, mlp.experts.down_proj]
            dense = mlp.shared_expert
        return self._pointers(layer.post_attention_layernorm, dense.gate_proj, dense.up_proj, dense.down_proj, *routed)

    def _pointers(self, *parts: Any) -> ctypes.Array:
        """A structure of weights. The tensors are held, so that their memory outlives any change to the model."""
        tensors = [None if part is None else getattr(part, "weight", part).data for part in parts]
        self._held += [tensor for tensor in tensors if tensor is not None]
        return (ctypes.c_void_p * len(parts))(*(None if tensor is None else tensor.data_ptr() for tensor in tensors))
