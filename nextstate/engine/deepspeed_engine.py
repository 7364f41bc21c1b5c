"""The second engine: DeepSpeed's ZeRO-2 and ZeRO-3.

DeepSpeed partitions, gathers and reduces. Clipping, AdamW and the checkpoint format stay ours, so that a run gives the
torch engine's results, and can move between the engines when it resumes.
"""

import math
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from nextstate.engine.engine import Engine
from nextstate.engine.optimizer import Optimizer, Shard, decays
from nextstate.engine.saving import Piece
from nextstate.engine.settings import ParallelSettings, StageSettings
from nextstate.engine.world import Ranks
from nextstate.engine.zero_state import FlatAdamW, Fragment, fragments
from nextstate.errors import import_extra
from nextstate.model.checkpoint import Checkpoint
from nextstate.model.forest import Sample
from nextstate.model.hybrid import HybridModel
from nextstate.model.language_model import LanguageModel, Scores
from nextstate.model.loading import KEPT_IN_FP32, allocate, build
from nextstate.model.tensor_files import reading_in_order
from nextstate.model.weights import Weights

_SAMPLER = -1  # a fake module id that marks a parameter as in use


class DeepSpeedEngine(Engine):
    def __init__(self, source: Weights, settings: StageSettings, parallel: ParallelSettings, world: Ranks):
        super().__init__(source, settings, parallel, world)
        deepspeed = _start_deepspeed(world)
        self.model = model = build(source, frozen_dtype=self.dtype)
        model.compute_dtype, model.recompute, model.compute_device = self.dtype, parallel.recompute, world.device
        self.shapes = model.shapes
        whole = _withhold(model, world)
        self._whole = [shard for shard in whole if shard.parameter.requires_grad]
        self._whole_optimizer = Optimizer(self._whole, settings, self.dtype, world.device)

        config = _config(parallel, self.dtype, world.device)
        if parallel.zero_stage == 3:
            _partition(deepspeed, model, config, self.dtype, world.device)
        else:
            allocate(model, world.device, self.dtype)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._adamw = FlatAdamW(
            [
                {"params": [each for name, each in trained.items() if decays(self.shapes[name]) == decayed]}
                | {"weight_decay": settings.weight_decay if decayed else 0.0}
                for decayed in (True, False)
            ]
        )
        self._engine, self._zero, *_ = deepspeed.initialize(model=_Scorer(model), optimizer=self._adamw, config=config)
        # DeepSpeed's hooks and globals would keep this stage's model in memory through the next.
        weakref.finalize(self, self._engine.destroy).atexit = False
        self._running = deepspeed.runtime.zero.parameter_offload.FWD_MODULE_STACK
        self._fragments = fragments(self._zero, self._adamw, trained, self.shapes)

        def load() -> None:
            for shard in whole:
                shard.value.copy_(source.read(shard.name, shard.shape))
            for name, parameter in model.named_parameters():
                if name in trained:
                    self._fragments[name].load(source, [""])
                else:
                    Fragment.of_frozen(name, parameter, self.shapes[name], world.rank).load(source, [""])

        with reading_in_order():
            world.together(load)
        self._publish()

    def score(self, samples: Sequence[Sample], temperature: float) -> Scores:
        return self._engine(samples, temperature)

    def backward(self, loss: Tensor, last: bool) -> None:
        # Not accelerate's backward, which would also step. ZeRO averages over the ranks, and we want their sum.
        self._engine.set_gradient_accumulation_boundary(last)
        depth = len(self._running)
        self._engine.backward(loss * self.world.size)
        del self._running[depth:]  # a recomputed layer stops early, and would stay on this global stack for good

    @torch.no_grad()
    def step(self, rate: float) -> float:
        whole_norm, norm = self._sum_whole_gradients(), math.inf

        def clipping() -> float | None:
            """The clipping factor. AdamW calls this after ZeRO has computed its norm, unless that is not finite."""
            nonlocal norm
            norm = math.hypot(float(self._zero._global_grad_norm), whole_norm)
            return self.settings.max_grad_norm / max(norm, self.settings.max_grad_norm) if math.isfinite(norm) else None

        with self._adamw.armed(rate, self._whole_optimizer.updates, clipping):
            self._engine.step()
        if math.isfinite(norm):
            for shard in self._whole:
                shard.grad.mul_(self.settings.max_grad_norm / max(norm, self.settings.max_grad_norm))
            self._whole_optimizer.step(rate)
        for shard in self._whole:
            shard.parameter.grad = None
        return norm

    def _sum_whole_gradients(self) -> float:
        """Reduce the gradients of the parameters that ZeRO does not manage, and return their norm."""
        grads = [shard.grad.div_(self.world.size) for shard in self._whole]
        self.world.sum_in_place(grads)
        return torch.nn.utils.get_total_norm(grads).item()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Keep layers gathered between forward passes, by marking their parameters as in use."""
        if self.parallel.zero_stage == 3:
            parameter: Any
            for parameter in self.model.parameters():
                parameter.ds_active_sub_modules.add(_SAMPLER)
        yield
        if self.parallel.zero_stage == 3:
            self._zero.empty_partition_cache()

    def pieces(self) -> Iterator[Piece]:
        # Do all collectives now, not while the pieces are being written: a rank whose disk fails stops iterating.
        rows = [fragment.rows(self.world) for fragment in self._fragments.values()]
        whole = [(name, 0, tensor) for _, name, tensor in self._whole_optimizer.stored() if self.world.first]
        return chain(*rows, whole)

    def restore(self, checkpoint: Checkpoint) -> None:
        def load() -> None:
            for fragment in self._fragments.values():
                fragment.load(checkpoint, fragment.tensors)
            self._whole_optimizer.restore(checkpoint)

        self.world.together(load)
        self._publish()

    def _publish(self) -> None:
        """Copy the fp32 master weights into those that the model computes with."""
        if self.parallel.zero_stage == 2:
            self._zero.update_lp_params()
            return
        self._zero.empty_partition_cache()
        for partition, master in zip(
            self._zero.fp16_partitioned_groups_flat, self._zero.fp32_partitioned_groups_flat, strict=True
        ):
            partition.data.copy_(master.data)


class _Scorer(nn.Module):
    """Exposes `score` as `forward`, because DeepSpeed sets up the backward pass only in a module's `forward`."""

    def __init__(self, model: LanguageModel):
        super().__init__()
        self.model = model

    def forward(self, samples: Sequence[Sample], temperature: float) -> Scores:
        return self.model.score(samples, temperature)


def _start_deepspeed(world: Ranks) -> ModuleType:
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed = import_extra("deepspeed", "deepspeed")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")  # DeepSpeed's calls, not ours
    if world.device.type == "cpu":  # else it compiles, for minutes, a collective that only its inference engine uses
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    world.form_group()
    deepspeed.init_distributed(torch.distributed.get_backend())
    return deepspeed


def _config(parallel: ParallelSettings, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": parallel.zero_stage}
    if device.type == "cpu":  # the defaults take 2 GB for each bucket, to suit a GPU's links
        zero |= {"reduce_bucket_size": 1 << 22, "allgather_bucket_size": 1 << 22}
    if parallel.offload:
        host = {"device": "cpu", "pin_memory": device.type == "cuda"}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if parallel.zero_stage == 3 else {})
    return {
        # The loop divides the work and says where an update ends, so DeepSpeed's batch sizes mean nothing.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }


def _withhold(model: LanguageModel, world: Ranks) -> list[Shard]:
    """Hide the parameters that must stay in fp32 from ZeRO, which would cast them, by making them plain attributes."""
    shards = []
    for name, parameter in list(model.named_parameters()):
        if name.endswith(KEPT_IN_FP32):
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            delattr(module, leaf)
            vars(module)[leaf] = nn.Parameter(torch.empty_like(parameter, device=world.device), parameter.requires_grad)
            shards.append(Shard(name, vars(module)[leaf], tuple(parameter.shape)))
    return shards


def _partition(
    deepspeed: ModuleType, model: LanguageModel, config: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> None:
    """Partition a layer at a time, so that no rank ever holds the whole model."""
    model.sharded = True
    for module in (*model.layers, model):
        allocate(module, device, dtype)
        deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=dtype)
    # ZeRO gathers a weight when its module is called, but layers also read weights of modules that they never call.
    for layer in model.layers:
        deepspeed.utils.set_z3_leaf_module(layer, True)
        layer.register_forward_pre_hook(_require_gradient)
    if isinstance(model, HybridModel):
        for table in filter(None, (model.model.embed_tokens, model.lm_head)):
            deepspeed.zero.register_external_parameter(model, table.weight)


def _require_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make a layer's input require a gradient.

    ZeRO-3 reduces a layer's gradients when that one arrives, and under LoRA the first layer's input has none.
    """
    if inputs and torch.is_grad_enabled() and not inputs[0].requires_grad:
        return inputs[0].detach().requires_grad_(), *inputs[1:]
    return inputs
