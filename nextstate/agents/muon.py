"""Muon for matrices and AdamW for the rest, as the one `torch.optim.Optimizer` that TRL takes.

In a small agent, AdamW's updates wreck the ability to copy names before they have changed its choices.
"""

from typing import Any

import torch

from nextstate.engine.optimizer import orthogonalize, slots


class Muon(torch.optim.AdamW):
    def __init__(self, model: torch.nn.Module, rate: float, momentum: float):
        super().__init__(model.parameters(), rate, (momentum, 0.95), weight_decay=0)
        self._matrices = [
            each for name, each in model.named_parameters() if "momentum" in slots(name, each.shape, "muon")
        ]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in self._matrices:
            if matrix.grad is not None:
                state = self.state[matrix]
                if not state:
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))  # AdamW's loader reads `step`
                state["momentum"].lerp_(matrix.grad, 1 - group["betas"][0])
                direction = orthogonalize(matrix.grad.lerp_(state["momentum"], group["betas"][0]))
                matrix.add_(direction, alpha=-group["lr"] * 0.2 * max(matrix.shape[-2:]) ** 0.5)
                matrix.grad = None  # so that AdamW passes it over
        super().step()
