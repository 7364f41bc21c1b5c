"""LoRA, and adapters in PEFT's format. A frozen weight W acts as W + (alpha / r) B A; every expert has its own pair.

A weight `x.weight` (or `x.gate_up_proj`) gains the parameters `x.weight_lora_A` and `x.weight_lora_B`. The base weights
are never changed in training, so no resume can apply an adapter twice.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from nextstate.errors import UserError
from nextstate.kernels.experts import LowRank
from nextstate.model.layers import Linear
from nextstate.model.moe import Experts
from nextstate.model.tensor_files import TensorFiles
from nextstate.model.weights import Shapes, Weights

A, B = "_lora_A", "_lora_B"
# The router and the gates have too few rows to gain from a low rank, and the head stays as it is.
_LEFT_ALONE = ("gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "lm_head")


def is_adapter(name: str) -> bool:
    return name.endswith((A, B))


def add_lora(model: nn.Module, rank: int, scale: float, experts: bool = True) -> None:
    """Freeze a model on the meta device, and give its linear layers and experts adapters."""
    model.requires_grad_(False)
    for path, module in model.named_modules():
        if experts and isinstance(module, Experts):
            _add_pair(module, "gate_up_proj", rank)
            _add_pair(module, "down_proj", rank)
            module.effective = _ExpertAdapters(module, scale)
        elif isinstance(module, Linear | nn.Linear) and path.rpartition(".")[2] not in _LEFT_ALONE:
            _add_pair(module, "weight", rank)
            module.register_forward_hook(partial(_add_output, scale))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("this model has no linear layer that LoRA can adapt; set model.lora_rank=0 to train it whole")


def _add_pair(module: nn.Module, name: str, rank: int) -> None:
    *experts, outputs, inputs = getattr(module, name).shape
    module.register_parameter(name + A, nn.Parameter(torch.empty(*experts, rank, inputs, device="meta")))
    module.register_parameter(name + B, nn.Parameter(torch.empty(*experts, outputs, rank, device="meta")))


def _pair(module: nn.Module, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return getattr(module, name + A).to(dtype), getattr(module, name + B).to(dtype)


def _add_output(scale: float, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    down, up = _pair(module, "weight", inputs[0].dtype)
    return torch.add(output, F.linear(F.linear(inputs[0], down), up), alpha=scale)


class _ExpertAdapters:
    """Gives one layer's adapted experts. Training merges them for each pass, so that the usual kernels can run."""

    def __init__(self, module: Experts, scale: float):
        self._module, self._scale = module, scale
        self.merged_once: Callable[[str, torch.dtype], Tensor] | None = None

    def __call__(self, name: str, dtype: torch.dtype) -> Any:
        if not self.merged_once:
            return self.merged(name, dtype)
        return self.merged_once(name, dtype) if dtype == torch.float32 else self._apart(name, dtype)

    def merged(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._apart(name, dtype).merged()

    def _apart(self, name: str, dtype: torch.dtype) -> LowRank:
        return LowRank(getattr(self._module, name).to(dtype), *_pair(self._module, name, dtype), self._scale)


def prepare_for_sampling(model: nn.Module, on: bool = True) -> None:
    """Stop merging the experts' adapters for every token. Call it again whenever they change.

    In fp32 they are merged once. In bf16 they stay apart: a second copy of the experts would not fit on a GPU, and
    the sum would round a small update away.
    """
    for module in model.modules():
        if isinstance(module, Experts) and isinstance(adapters := module.effective, _ExpertAdapters):
            adapters.merged_once = cache(adapters.merged) if on else None


@contextmanager
def sampling(model: nn.Module) -> Iterator[None]:
    prepare_for_sampling(model)
    try:
        yield
    finally:
        prepare_for_sampling(model, on=False)


CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
Reader = Callable[[str, tuple[int, ...]], Tensor]
_EXPERTS = ("gate_up_proj", "down_proj")
_NESTED = "model.language_model."
_UNSUPPORTED_PEFT_OPTIONS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias")


class Adapted(Weights):
    """A base model with an adapter. `write` stores only the adapter."""

    def __init__(self, base: Weights, peft: dict[str, Any], read_adapter: Reader, descriptions: dict[str, bytes]):
        if peft.get("peft_type") != "LORA" or any(peft.get(key) for key in _UNSUPPORTED_PEFT_OPTIONS):
            raise UserError("only plain LoRA adapters are supported; merge this one with PEFT first")
        self.base, self.config, self.peft = base, base.config, peft
        self.rank, self.scale = peft["r"], peft["lora_alpha"] / peft["r"]
        self._read_adapter, self._descriptions = read_adapter, descriptions

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        return self._read_adapter(name, shape)[rows] if is_adapter(name) else self.base.read(name, shape, rows)

    def buffer(self, name: str) -> Tensor | None:
        return self.base.buffer(name)

    def descriptions(self) -> dict[str, bytes]:
        return self._descriptions | {CONFIG: json.dumps(self.peft, indent=2).encode()}

    def write(self, folder: Path, shapes: Shapes, quiet: bool = False) -> None:
        self.write_descriptions(folder)
        (folder / "config.json").unlink()  # beside one, transformers would look for whole weights
        adapters = {name: self.read(name, shape) for name, shape in shapes.items() if is_adapter(name)}
        save_file({_peft_key(name): _to_peft(name, value) for name, value in adapters.items()}, folder / TENSORS)

    def adapts(self, name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        targets = self.peft.get("target_modules" if leaf == "weight" else "target_parameters") or []
        path = module if leaf == "weight" else name
        if isinstance(targets, str):
            return re.fullmatch(targets, path) is not None
        return any(f".{path}".endswith(f".{target}") for target in targets)

    def check(self, shapes: Shapes, stored: Iterable[str]) -> None:
        """Raise if the adapter has a tensor that matches no weight of the base, which would otherwise be ignored."""
        names = [name + side for name in shapes if self.adapts(name) for side in (A, B)]
        if unused := set(stored) - {_peft_key(name, nested) for name in names for nested in (False, True)}:
            raise UserError(f"the adapter's {min(unused)} fits no weight of its base; merge it with PEFT first")


class Merged(Weights):
    """An adapted model as an ordinary one, in its base's layout."""

    def __init__(self, adapted: Adapted):
        self.adapted, self.config, self.layout = adapted, adapted.config, adapted.base.layout

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        adapted, weight = self.adapted, self.adapted.read(name, shape, rows)
        if not adapted.adapts(name):
            return weight
        down = adapted.read(name + A, (*shape[:-2], adapted.rank, shape[-1]), rows if len(shape) == 3 else slice(None))
        up = adapted.read(name + B, (*shape[:-1], adapted.rank), rows)
        return (up.float() @ down.float()).mul_(adapted.scale).add_(weight)

    def read_carried(self, key: str) -> Tensor:
        return self.adapted.base.read_carried(key)

    def descriptions(self) -> dict[str, bytes]:
        files = self.adapted.descriptions() | {"config.json": self.adapted.base.descriptions()["config.json"]}
        return {name: content for name, content in files.items() if name != CONFIG}


def new_adapter(base: Weights, base_name: str, shapes: Shapes, rank: int, alpha: float, seed: int) -> Adapted:
    """`shapes` are those of the model with its adapters. B starts at zero, so the model starts as its base."""

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        generator, bound = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())), shape[-1] ** -0.5
        return (
            torch.empty(shape).uniform_(-bound, bound, generator=generator) if name.endswith(A) else torch.zeros(shape)
        )

    adapted = [name.removesuffix(A) for name in shapes if name.endswith(A)]
    peft = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [name.removesuffix(".weight") for name in adapted if name.endswith(".weight")],
        "target_parameters": [name for name in adapted if name.endswith(_EXPERTS)] or None,
    }
    return Adapted(base, peft, draw, base.descriptions())


def write_for_servers(folder: Path, adapted: Adapted, values: dict[str, Tensor]) -> None:
    """Write an adapter under the names that its base is stored with. vLLM ignores tensors that match no module."""
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(adapted.peft, indent=2))
    nested = any(key.startswith(_NESTED) for key in adapted.base.layout.dtypes)
    save_file({_peft_key(name, nested): _to_peft(name, value) for name, value in values.items()}, folder / TENSORS)


def peft_reader(tensors: TensorFiles) -> Reader:
    nested = any(_NESTED in key for key in tensors.shapes)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if (key := _peft_key(name, nested)) not in tensors.shapes:
            raise UserError(f"the adapter has no tensor {key}; merge it with PEFT first")
        value = tensors.read(key)
        if len(shape) == 2:
            return value
        return value.reshape(shape) if name.endswith(A) else value.unflatten(1, (-1, shape[0])).permute(2, 0, 1)

    return read


def _peft_key(name: str, nested: bool = False) -> str:
    """PEFT wraps the experts once for each fused weight, so the first one's adapter lies a level deeper."""
    module, _, leaf = (re.sub(r"^model\.", _NESTED, name) if nested else name).rpartition(".")
    inner = ".base_layer" if leaf.startswith(_EXPERTS[0]) else ""
    return f"base_model.model.{module}{inner}.lora_{name[-1]}.weight"


def _to_peft(name: str, value: Tensor) -> Tensor:
    """For experts, A [E, r, in] is stored as [E r, in], and B [E, out, r] as [out, r E]."""
    if value.ndim == 3:
        value = value.flatten(0, 1) if name.endswith(A) else value.permute(1, 2, 0).flatten(1)
    return value.contiguous()
