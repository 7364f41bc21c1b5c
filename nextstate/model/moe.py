"""The mixture of experts: a router, k routed experts a token, a shared expert if any, and the balance loss.

    balance loss = mean over layers of E sum_e load_e importance_e

`load` is the share of tokens that choose an expert, and `importance` its mean router probability; even routing
gives k. Taken from one batch, that product of two means would depend on how the batch is split. So the loads come
from the previous update, which leaves a plain sum over tokens.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nextstate.kernels.experts import routed_experts
from nextstate.kernels.router import router_importance, top_experts
from nextstate.model.compiling import opaque_experts
from nextstate.model.config import ModelConfig
from nextstate.model.layers import MLP, Linear


class RouterTotals(NamedTuple):
    """Sums over tokens, [E] for a layer and [L, E] for a model. A shared token counts once for each sequence."""

    importance: Tensor
    load: Tensor


def balance_loss(importance: Tensor, previous_load: Tensor, tokens: int) -> Tensor:
    """A micro-batch's share of the loss of an update with `tokens` in all. `previous_load` [L, E] sums to k a layer."""
    return (importance * previous_load).sum(1).mean() * (importance.shape[1] / tokens)


class Experts(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        experts, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, width))
        # LoRA replaces the first of these, and expert parallelism the second.
        self.effective: Callable[[str, torch.dtype], Tensor] = self._cast
        self.kernel: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] = routed_experts

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return (opaque_experts if torch.compiler.is_compiling() else self.kernel)(
            x, choices, weights, *(self.effective(name, x.dtype) for name in ("gate_up_proj", "down_proj"))
        )

    def _cast(self, name: str, dtype: torch.dtype) -> Tensor:
        return getattr(self, name).to(dtype)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.top_k, self.renormalised = config.num_experts_per_tok, config.variant.renormalised
        self.gate = Linear(config.hidden_size, config.num_experts)
        self.experts = Experts(config)
        self.shares = config.shared_expert_intermediate_size > 0
        if self.shares:
            self.shared_expert = MLP(config.hidden_size, config.shared_expert_intermediate_size)
            self.shared_expert_gate = Linear(config.hidden_size, 1)

    def forward(
        self, x: Tensor, multiplicity: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, RouterTotals | None]:
        """Every token is routed and counted, if `multiplicity` is given. Only `rows` pass through the experts."""
        logits = self.gate(x).float()
        choices = top_experts(logits, self.top_k)
        routing = None
        if multiplicity is not None:
            counts = multiplicity[:, None].expand_as(choices).flatten()
            load = logits.new_zeros(logits.shape[1]).scatter_add_(0, choices.flatten(), counts)
            routing = RouterTotals(router_importance(logits, multiplicity), load)
        # A softmax over the chosen logits equals the softmax over all experts, cut to the top k and renormalised.
        weights = logits.gather(1, choices).softmax(-1) if self.renormalised else logits.softmax(-1).gather(1, choices)
        if rows is not None:
            x, choices, weights = (each.index_select(0, rows) for each in (x, choices, weights))
        routed = self.experts(x, choices, weights.to(x.dtype))
        if not self.shares:
            return routed, routing
        return torch.addcmul(routed, self.shared_expert(x), self.shared_expert_gate(x).sigmoid()), routing
