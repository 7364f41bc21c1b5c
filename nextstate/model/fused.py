"""Decoding on a CPU through `kernels/c/decode.c`: one call for a step, where the modules make about sixty a layer."""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nextstate.kernels.compiled import call, fault, library
from nextstate.kernels.paths import KernelPath, announce
from nextstate.model.decoding import DecodingBatch
from nextstate.model.hybrid import HybridModel
from nextstate.model.layers import RMSNorm, rotary_frequencies
from nextstate.model.state import State

_SIZES = (
    *("num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("rotary_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_conv_kernel_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
)
# How `stored.h` reads a matrix, by its dtype and that of the arithmetic.
_KINDS = {(torch.float32, torch.float32): 0, (torch.bfloat16, torch.float32): 1, (torch.bfloat16, torch.bfloat16): 2}


class _Model(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_long)
            for name in (*_SIZES, "shared", "gated", "renormalised", "weights", "cache", "threads")
        ),
        ("eps", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in ("layers", "frequencies", "norm")),
        *((name, ctypes.c_void_p * 2) for name in ("embedding", "head")),
    )


def decoding_batch(model: HybridModel) -> DecodingBatch:
    """Fused for whole weights on a CPU. Sharding and LoRA work through hooks, which need the modules to run."""
    dtype, parameters = model.model.embed_tokens.weight.dtype, list(model.parameters())
    plain = (dtype, model.compute_dtype) in _KINDS and all(
        type(each) is nn.Parameter and each.is_cpu and each.is_contiguous() and (each.ndim == 1 or each.dtype == dtype)
        for each in parameters
    )
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return FusedBatch(model) if plain and not hooked and _builds() else DecodingBatch(model)


@cache
def _builds() -> bool:
    if reason := fault("decode"):
        announce("decoding", KernelPath.TORCH, reason)
    return not reason


class FusedBatch(DecodingBatch):
    """It reads matrices, and the prompts' keys and values, where they lie."""

    copies_prompts = False

    @torch.no_grad()
    def __init__(self, model: HybridModel):
        super().__init__(model)
        self._kernels, config, backbone = library("decode"), model.config, model.model
        self._held: list[Tensor] = []
        self._layers = _words([word for layer in model.layers for word in self._layer(layer)])
        self._model = _Model(
            *(getattr(config, name) for name in _SIZES),
            config.shared_expert_intermediate_size if config.num_experts else config.intermediate_size,
            *(config.variant.gated, config.variant.renormalised),
            *(
                _KINDS[dtype, model.compute_dtype]
                for dtype in (backbone.embed_tokens.weight.dtype, model.compute_dtype)
            ),
            *(torch.get_num_threads(), config.rms_norm_eps, ctypes.addressof(self._layers)),
            *(self._vector(rotary_frequencies(config, model.device)), self._vector(backbone.norm)),
            *map(self._linear, (backbone.embed_tokens, model.lm_head or backbone.embed_tokens)),
        )
        self._projected: dict[int, Tensor] = {}
        self._runs: dict[State, dict[int, ctypes.Array]] = {}
        self._tail_dtype = torch.float32
        self._in_place: ctypes.Array | None = None  # a step's memories, until one of their tensors is replaced

    def _arrange(self) -> None:
        self._in_place = None
        self._runs = {
            prompt: self._runs.get(prompt) or {layer: _run_table(prompt, layer) for layer in self._own}
            for prompt in self._numbers
        }
        self._pointers = {
            layer: _words([ctypes.addressof(runs[layer]) for runs in self._runs.values()]) for layer in self._own
        }

    def step(self, tokens: Tensor) -> None:
        """With few calls into torch: a small model's weights push the interpreter out of the cache at every step."""
        self._make_room(1)
        self._in_place = self._in_place or self._memories(self._recurrent, len(self))
        self.logits = self._run(tokens.tolist(), self._in_place)
        self._added = [added + 1 for added in self._added]

    def _forward(self, tokens: Tensor) -> Tensor:
        """A trial, which advances copies of the recurrent states."""
        self._finals = {layer: [each.clone() for each in pair] for layer, pair in self._recurrent.items()}
        return self._run(tokens.flatten().tolist(), self._memories(self._finals, tokens.numel()))

    def _run(self, tokens: list[int], memories: ctypes.Array) -> Tensor:
        rows, vocabulary = len(self), self._model.vocab_size
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise IndexError(f"a token is outside the vocabulary of {vocabulary}")
        places = [
            word
            for origin, added in zip(self.origins, self._added, strict=True)
            for word in (self._numbers[origin], origin.length, added)
        ]
        logits, inputs = torch.empty(len(tokens), vocabulary, dtype=torch.float32), (_words(places), _words(tokens))
        call(self._kernels.forward, self._model, memories, *inputs, logits, rows, len(tokens) // rows)
        return logits

    def _recur_after(self, counts: Sequence[int], length: int) -> None:
        if min(counts) == length:
            self._recurrent = self._finals
        else:
            memories = self._memories(self._recurrent, len(counts) * length)
            call(self._kernels.replay, self._model, memories, _words(counts), len(counts), length)

    def _memories(self, recurrent: dict[int, list[Tensor]], tokens: int) -> ctypes.Array:
        """An array of `Memory`, with room for what this many tokens project."""
        heads, value_dim = self._model.linear_num_value_heads, self._model.linear_value_head_dim
        for layer, (tails, _) in recurrent.items():
            if len(self._projected.get(layer, ())) < tokens:
                self._projected[layer] = tails.new_empty(tokens, tails.shape[2] + heads * (value_dim + 2))
                self._in_place = None
        words: list[int] = []
        for layer in range(self._model.num_hidden_layers):
            if (own := self._own.get(layer)) is not None:
                words += own.data_ptr(), own.shape[1], own.shape[3], ctypes.addressof(self._pointers[layer]), 0, 0, 0
            else:
                words += 0, 0, 0, 0, *(each.data_ptr() for each in (*recurrent[layer], self._projected[layer]))
        return _words(words)

    def _layer(self, layer: Any) -> list[int]:
        if layer.attends:
            a = layer.self_attn
            vectors = [getattr(a, "q_norm", None), getattr(a, "k_norm", None), None, None, None, None]
            linears = [a.q_proj, a.k_proj, a.v_proj, None, a.o_proj]
        else:
            d = layer.linear_attn
            vectors = [None, None, d.conv1d.weight[:, 0].T, d.A_log.float().exp(), d.dt_bias, d.norm]
            linears = [d.in_proj_qkv, d.in_proj_z, d.in_proj_b, d.in_proj_a, d.out_proj]
        mlp = dense = layer.mlp
        routed = [None] * 4
        if self.model.config.num_experts:
            dense = getattr(mlp, "shared_expert", None)
            routed = [mlp.gate, dense and mlp.shared_expert_gate, mlp.experts.gate_up_proj, mlp.experts.down_proj]
        linears += [*(getattr(dense, name, None) for name in ("gate_proj", "up_proj", "down_proj")), *routed]
        vectors = [layer.input_layernorm, *vectors, layer.post_attention_layernorm]
        return [*map(self._vector, vectors), *(word for each in linears for word in self._linear(each))]

    def _linear(self, part: Any) -> tuple[int, int]:
        """Pointers to a module's weight and bias, or to a bare matrix."""
        if part is None:
            return 0, 0
        return self._pointer(getattr(part, "weight", part).data), self._vector(getattr(part, "bias", None))

    def _vector(self, part: Tensor | RMSNorm | None) -> int:
        if isinstance(part, RMSNorm):
            part = part.weight.float() + part.offset
        return 0 if part is None else self._pointer(part.detach().float().contiguous())

    def _pointer(self, tensor: Tensor) -> int:
        """The tensor is held, so that its memory outlives any change to the model."""
        self._held.append(tensor)
        return tensor.data_ptr()


def _run_table(prompt: State, layer: int) -> ctypes.Array:
    """An array of `Run`. The state's tensors are contiguous, and live as long as it does."""
    runs = [run[layer] for run in prompt.attended]
    stops = accumulate(len(keys) for keys, _ in runs)
    return _words(
        [word for (k, v), stop in zip(runs, stops, strict=True) for word in (k.data_ptr(), v.data_ptr(), stop)]
    )


def _words(values: Sequence[int]) -> ctypes.Array:
    """A structure, or an array of them, whose fields are all integers and pointers."""
    return (ctypes.c_long * len(values))(*values)
