"""The model: Gated DeltaNet and attention layers, each followed by experts or an MLP.

Qwen3.5 has three of the first to each of the second. The families in `families.py` have only attention.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from nextstate.kernels.attention import keeping_attention
from nextstate.kernels.cross_entropy import linear_logprobs
from nextstate.kernels.segments import Indices
from nextstate.model.compiling import OpaqueMixer, compiled
from nextstate.model.config import ModelConfig
from nextstate.model.forest import DeltaHeads, Forest, ForestMixer, Mixer, Sample
from nextstate.model.language_model import LanguageModel, Scores
from nextstate.model.layers import MLP, Attention, GatedDeltaNet, RMSNorm, Weight
from nextstate.model.moe import MixtureOfExperts, RouterTotals


def _norm(config: ModelConfig) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.rms_norm_eps, config.variant.norm_offset)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int):
        super().__init__()
        self.attends = config.attends(index)
        if self.attends:
            self.self_attn = Attention(config, index)
        else:
            self.linear_attn = GatedDeltaNet(config, index)
        self.mlp = MixtureOfExperts(config) if config.num_experts else MLP(config.hidden_size, config.intermediate_size)
        self.input_layernorm = _norm(config)
        self.post_attention_layernorm = _norm(config)

    def forward(
        self, x: Tensor, mixer: Mixer, multiplicity: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, RouterTotals | None]:
        """RouterTotals is returned, not stored, so that it stays in the graph when the layer is recomputed."""
        run = compiled(Layer._run) if isinstance(mixer, OpaqueMixer) else Layer._run
        return run(self, x, mixer, multiplicity, rows)

    def _run(
        self, x: Tensor, mixer: Mixer, multiplicity: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, RouterTotals | None]:
        x = x + (self.self_attn if self.attends else self.linear_attn)(self.input_layernorm(x), mixer)
        kept = x if rows is None else x.index_select(0, rows)
        if isinstance(self.mlp, MLP):
            return kept + self.mlp(self.post_attention_layernorm(kept)), None
        update, routing = self.mlp(self.post_attention_layernorm(x), multiplicity, rows)
        return kept + update, routing


class Backbone(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.embed_tokens = Weight(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.norm = _norm(config)


class HybridModel(LanguageModel):
    """Its weights are uninitialised. Use `nextstate.model.loading` to get a model with weights."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config = config
        self.model = Backbone(config)
        self.lm_head = None if config.tie_word_embeddings else Weight(config.vocab_size, config.hidden_size)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.layers)

    def forward(
        self,
        tokens: Tensor,
        mixer: Mixer,
        rows: Tensor | None = None,
        labels: Tensor | None = None,
        multiplicity: Tensor | None = None,
        temperature: float = 1.0,
    ) -> Tensor | Scores:
        """Predict from `rows` (by default, from every token): the scores of `labels` if given, else fp32 logits."""
        x = F.embedding(tokens, self.model.embed_tokens.weight, self.config.variant.padding_token).to(
            self.compute_dtype
        )
        if self.compiles and labels is not None:
            mixer = OpaqueMixer(mixer, DeltaHeads.of(self.config))
        routings = []
        for layer in self.model.layers:
            # Nothing reads the other rows after the last layer has mixed them.
            inputs = (x, mixer, multiplicity, rows if layer is self.model.layers[-1] else None)
            if self.recompute and torch.is_grad_enabled():
                keep = keeping_attention if self.recompute == "selective" else noop_context_fn
                x, routing = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False, context_fn=keep)
            else:
                x, routing = layer(*inputs)
            if routing is not None:
                routings.append(routing)
        x = self.model.norm(x)
        head = (self.lm_head or self.model.embed_tokens).weight.to(x.dtype)
        if labels is None:
            return F.linear(x, head).float()
        routing = RouterTotals(*map(torch.stack, zip(*routings, strict=True))) if routings else None
        return Scores(*linear_logprobs(x, head, labels, temperature), routing)

    def score(self, samples: Sequence[Sample], temperature: float = 1.0) -> Scores:
        forest = Forest([sample.tokens for sample in samples])
        return self._score(forest, *forest.targets(samples), temperature)

    def _logprobs(self, samples: Sequence[Sample]) -> Tensor:
        """Every token is a target here, so the output head runs once for a target that sequences share."""
        forest, vocabulary = Forest([sample.tokens for sample in samples]), self.config.vocab_size
        rows, labels = forest.targets(samples)
        distinct, places = np.unique(rows * vocabulary + labels, return_inverse=True)
        logprobs = self._score(forest, distinct // vocabulary, distinct % vocabulary, 1.0).logprobs
        return logprobs[torch.as_tensor(places, device=self.device)]

    def _score(self, forest: Forest, target_rows: Indices, targets: Indices, temperature: float) -> Scores:
        inputs = (forest.tokens, target_rows, targets, forest.multiplicity.astype(np.float32))
        tokens, rows, labels, multiplicity = (torch.as_tensor(array, device=self.device) for array in inputs)
        return self(tokens, ForestMixer(forest.segments, self.device), rows, labels, multiplicity, temperature)
