"""AdamW and Muon, on this rank's shard of each parameter.

FSDP and expert parallelism both split the first dimension, so a shard is always one run of rows. Loading, optimisers
and checkpoints treat those rows as plain tensors, and know nothing else of the layout.

Muon replaces a matrix's momentum by the nearest orthogonal matrix (Jordan et al., 2024). Scaled by 0.2 sqrt(longer
side), its update is as large as AdamW's (Liu et al., 2025). Each expert is a separate matrix. `torch.optim.Muon` cannot
serve: it takes only 2-D parameters, and always orthogonalises in bf16.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from nextstate.engine.settings import StageSettings
from nextstate.kernels.muon import fits_compiled_muon, muon_compiled
from nextstate.model.checkpoint import Checkpoint


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Shard:
    name: str
    parameter: nn.Parameter
    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    start: int = 0
    primary: bool = True
    """True on one of the ranks that hold these rows: the one that saves them and counts them in the gradient norm."""

    @property
    def value(self) -> Tensor:
        return local(self.parameter.detach())

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None, f"{self.name} took no part in the loss"
        return local(self.parameter.grad)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.value))


BETAS, EPSILON = (0.9, 0.95), 1e-8
ADAMW_SLOTS = ("exp_avg", "exp_avg_sq")
_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Embeddings, convolution taps and gates are 2-D but are not linear maps between features, so they use AdamW.
_NOT_FOR_MUON = (
    "embed",
    "wte",
    "wpe",
    "lm_head",
    "conv1d",
    "mlp.gate.",
    "shared_expert_gate",
    "in_proj_a",
    "in_proj_b",
)


def decays(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1


def slots(name: str, shape: tuple[int, ...], optimizer: str) -> tuple[str, ...]:
    """The tensors that the optimiser keeps for a parameter."""
    muon = optimizer == "muon" and len(shape) > 1 and not any(part in name for part in _NOT_FOR_MUON)
    return ("momentum",) if muon else ADAMW_SLOTS


def adamw_step(
    value: Tensor, grad: Tensor, moments: dict[str, Tensor], updates: int, rate: float, decay: float
) -> None:
    """One fused AdamW step, in place. `updates` is the number of earlier steps."""
    first, second = moments.values()
    adamw(
        [value],
        [grad],
        [first],
        [second],
        [],
        [torch.full((), float(updates), device=value.device)],
        fused=True,
        amsgrad=False,
        beta1=BETAS[0],
        beta2=BETAS[1],
        lr=rate,
        weight_decay=decay,
        eps=EPSILON,
        maximize=False,
    )


def orthogonalize(x: Tensor) -> Tensor:
    """[..., m, n]: push every singular value towards 1, by five Newton-Schulz steps."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    batch = x.reshape(-1, *x.shape[-2:])
    batch = batch / torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = batch @ batch.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        batch = polynomial @ batch
    return batch.view(x.shape)


def muon_step(
    value: Tensor,
    grad: Tensor,
    momentum: Tensor,
    rate: float,
    beta: float,
    nearest: Callable[[Tensor], Tensor],
    shape: Sequence[int],
) -> None:
    """One Nesterov step, in place. `nearest` orthogonalises these rows of a matrix whose full size is `shape`."""
    direction = nearest(grad.lerp_(momentum.lerp_(grad, 1 - beta), beta))
    value.add_(direction.to(value.device), alpha=-rate * 0.2 * max(shape[-2:]) ** 0.5)


def _divided(shard: Shard) -> bool:
    """Whether a matrix's rows lie on several ranks. Each expert is whole on one rank."""
    return isinstance(shard.parameter, DTensor) and shard.parameter.ndim == 2


class Optimizer:
    def __init__(self, shards: Sequence[Shard], settings: StageSettings, dtype: torch.dtype, device: torch.device):
        """`dtype` and `device` are those of Muon's matrix products."""
        self.shards, self.settings, self.dtype, self.device = shards, settings, dtype, device
        self.updates = 0
        self.state = {
            shard.name: {
                slot: torch.zeros_like(shard.value) for slot in slots(shard.name, shard.shape, settings.optimizer)
            }
            for shard in shards
        }

    @torch.no_grad()
    def step(self, rate: float) -> None:
        small = []
        for shard in self.shards:
            decay = self.settings.weight_decay if decays(shard.shape) else 0.0
            momentum = self.state[shard.name].get("momentum")
            if momentum is not None and not _divided(shard) and fits_compiled_muon(shard.value):
                small.append((shard.value, shard.grad.contiguous(), momentum))
            elif momentum is not None:
                if decay:
                    shard.value.mul_(1 - rate * decay)
                muon_step(
                    shard.value, shard.grad, momentum, rate, _MOMENTUM, partial(self._orthogonalize, shard), shard.shape
                )
            elif len(shard.value):
                adamw_step(shard.value, shard.grad.contiguous(), self.state[shard.name], self.updates, rate, decay)
        if small:
            muon_compiled(small, _NEWTON_SCHULZ, _MOMENTUM, rate, self.settings.weight_decay)
        self.updates += 1

    def stored(self) -> Iterator[tuple[Shard, str, Tensor]]:
        """Each shard's weights and state, under their names in a checkpoint."""
        for shard in self.shards:
            yield shard, shard.name, shard.value
            for slot, tensor in self.state[shard.name].items():
                yield shard, f"{shard.name}:{slot}", tensor

    def restore(self, checkpoint: Checkpoint) -> None:
        for shard, name, tensor in self.stored():
            tensor.copy_(checkpoint.read(name, shard.shape, shard.rows))
        self.updates = checkpoint.progress.updates

    def _orthogonalize(self, shard: Shard, direction: Tensor) -> Tensor:
        """A matrix whose rows lie on several ranks is gathered first."""
        direction, parameter = direction.to(self.device, self.dtype), shard.parameter
        if _divided(shard):
            assert isinstance(parameter, DTensor)
            spread = DTensor.from_local(
                direction, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
            )
            return orthogonalize(spread.full_tensor())[shard.rows]
        return orthogonalize(direction) if len(direction) else direction
