"""Sharding a model with FSDP2, and expert parallelism, in which tokens travel to their experts by all-to-all.

    ranks = replicas x parallel.shard           one copy of the weights in each run of `shard` ranks
    shard = expert shards x parallel.expert     neighbours divide the experts; FSDP cuts each share further
    ranks = context groups x parallel.context   neighbours divide a micro-batch

Neighbouring ranks share a node, so the all-to-alls stay on its fast links when the group fits in it.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from nextstate.engine.optimizer import Shard
from nextstate.engine.settings import ParallelSettings
from nextstate.engine.world import Ranks, all_to_all
from nextstate.kernels.experts import routed_experts
from nextstate.kernels.paths import is_traced
from nextstate.model.language_model import LanguageModel
from nextstate.model.loading import KEPT_IN_FP32
from nextstate.model.moe import Experts


def shard_model(
    model: LanguageModel, parallel: ParallelSettings, world: Ranks, dtype: torch.dtype
) -> tuple[list[Shard], dist.ProcessGroup | None]:
    """Shard a meta-device model and allocate this rank's part. Returns its shards and its context-parallel group."""
    shapes, shard = model.shapes, parallel.shard or world.size
    replicas = world.size // shard

    def mesh(**sizes: int) -> DeviceMesh:
        return init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    names = ("replica", "shard") if replicas > 1 else ("shard",)
    dense = mesh(replica=replicas, shard=shard)[names]
    sparse = (
        mesh(replica=replicas, shard=shard // parallel.expert, expert=parallel.expert) if parallel.expert > 1 else None
    )
    # FSDP casts all that it gathers, so the few that must stay in fp32 are kept whole on every rank instead.
    whole = {parameter for name, parameter in model.named_parameters() if name.endswith(KEPT_IN_FP32)}
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(world.device.type == "cuda") if parallel.offload else OffloadPolicy(),
        "ignored_params": whole,
    }
    divided: set[nn.Module] = set()
    for layer in model.layers:
        for experts in layer.modules():
            if sparse is not None and isinstance(experts, Experts):
                divide_experts(experts, sparse.get_group("expert"))
                fully_shard(experts, mesh=sparse[names], **options)
                divided.add(experts)
        fully_shard(layer, mesh=dense, **options)
    fully_shard(model, mesh=dense, **options)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # losses are already shares of the global batch's: sum, never average
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    _allocate(model, torch.device("cpu") if parallel.offload else world.device, world.device)
    model.compute_device, model.sharded = world.device, True
    shards = []
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):
            shards.append(Shard(name, parameter, shapes[name], primary=world.first))
            continue
        along = parameter.device_mesh["shard"]
        start = min(len(parameter), along.get_local_rank() * -(-len(parameter) // along.size()))
        if model.get_submodule(name.rpartition(".")[0]) in divided:
            start += world.rank % parallel.expert * len(parameter)
        shards.append(Shard(name, parameter, shapes[name], start, primary=world.rank < shard))
    context = mesh(data=world.size // parallel.context, context=parallel.context) if parallel.context > 1 else None
    return shards, context.get_group("context") if context else None


def _allocate(model: nn.Module, store: torch.device, compute: torch.device) -> None:
    buffers = dict(model.named_buffers())
    model.to_empty(device=store)
    for name, buffer in buffers.items():
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, buffer.to(compute))
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(compute)


def divide_experts(experts: Experts, group: dist.ProcessGroup) -> None:
    """Shrink meta-device experts to this rank's share, and route their tokens through `group`."""
    for name, whole in list(experts.named_parameters()):
        part = whole.new_empty(len(whole) // group.size(), *whole.shape[1:])
        experts.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    experts.kernel = partial(_routed_across, group)


def _routed_across(
    group: dist.ProcessGroup, x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Send tokens to their experts' ranks and back. A rank with no tokens still joins every all-to-all."""
    ranks, held = group.size(), len(down)
    flat = choices.flatten()
    order = flat.argsort(stable=True)
    loads = flat.new_zeros(ranks * held).scatter_add_(0, flat, torch.ones_like(flat))
    arriving = all_to_all(loads, [held] * ranks, [held] * ranks, group)  # from each rank, for each of our experts
    if is_traced(x):  # a trace has no values: take the routing to be even
        sending = receiving = [len(part) for part in flat.tensor_split(ranks)]
    else:
        sending, receiving = torch.stack([loads, arriving]).view(2, ranks, held).sum(2).tolist()

    rows = all_to_all(x.index_select(0, order // choices.shape[1]), sending, receiving, group)
    chosen = torch.arange(held, device=x.device).repeat(ranks).repeat_interleave(arriving, output_size=len(rows))
    rows = routed_experts(rows, chosen[:, None], rows.new_ones(len(rows), 1), gate_up, down)
    rows = all_to_all(rows, receiving, sending, group).index_select(0, order.argsort())
    return (weights[:, None] @ rows.view(*choices.shape, x.shape[1]))[:, 0].clone()  # FSDP warns of a view
