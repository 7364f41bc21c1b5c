"""Loading a model from a Hugging Face folder, a run folder, a checkpoint or a hub id."""

import ctypes
import mmap
import re
import sys
from pathlib import Path
from typing import Any

import torch

from nextstate.checksums import CHECKSUMS, Damaged, verify_folder
from nextstate.errors import UserError
from nextstate.kernels.compiled import fault as build_fault
from nextstate.model import checkpoint, lora
from nextstate.model.config import MODEL_TYPES, RELEASED, ModelConfig
from nextstate.model.families import family_config
from nextstate.model.hybrid import HybridModel
from nextstate.model.language_model import LanguageModel
from nextstate.model.tensor_files import TensorFiles
from nextstate.model.weights import Pretrained, Weights, read_descriptions, read_json

# Small, and sensitive to rounding: the released checkpoints keep these in fp32 too.
KEPT_IN_FP32 = ("A_log", "dt_bias", "linear_attn.norm.weight")


def locate(source: str | Path, weights: bool = True) -> Path:
    """The Hugging Face folder that `source` means. A run folder means its last finished stage."""
    path = Path(source).expanduser()
    for folder in (path, path / "model", *(path / stage / "model" for stage in ("gspo", "sft", "cpt"))):
        if (folder / "config.json").is_file() or (folder / lora.CONFIG).is_file():
            return folder
    if (path / "recipe.toml").exists():
        raise UserError(f"{path} has no finished stage yet; run the same training command again to finish one")
    if path.exists() or path.parent.parts[:1] == ("runs",) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source)):
        raise UserError(f"{source} is not a model folder (it has no config.json), a run folder or a hub id")
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "*.txt", "*.model", *(["*model*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        raise UserError(f"{source} is not a folder, and the hub says: {str(error).splitlines()[0]}") from error


def verified(folder: Path) -> Path:
    """Return `folder` after checking its weights against their checksums. Its small files may have been edited."""
    try:
        verify_folder(folder, pattern="*.safetensors")
    except Damaged as fault:
        raise Damaged(f"{fault}. Restore it or, if you changed it on purpose, delete {folder / CHECKSUMS}") from None
    return folder


def open_weights(folder: Path) -> Weights:
    """The weights in a Hugging Face folder, a PEFT adapter's folder or a training checkpoint."""
    stored = checkpoint.Checkpoint(folder) if (folder / checkpoint.MANIFEST).exists() else None
    if (folder / lora.CONFIG).exists():
        peft = read_json(folder / lora.CONFIG)
        base = open_merged(locate(peft["base_model_name_or_path"]))
        if stored:
            return lora.Adapted(base, peft, stored.read, stored.descriptions())
        tensors = TensorFiles([folder / lora.TENSORS])
        adapted = lora.Adapted(base, peft, lora.peft_reader(tensors), base.descriptions() | read_descriptions(folder))
        adapted.check(skeleton(base.config).shapes, tensors.shapes)
        return adapted
    if stored:
        return stored
    if hybrid_config(read_json(folder / "config.json")):
        return Pretrained(folder)
    from nextstate.model.foreign import ForeignWeights

    return ForeignWeights(folder)


def open_merged(folder: Path) -> Weights:
    weights = open_weights(folder)
    return lora.Merged(weights) if isinstance(weights, lora.Adapted) else weights


def read_config(source: str | Path) -> dict[str, Any]:
    """A model's `config.json`, without fetching or reading its weights."""
    if str(source) in RELEASED and not Path(source).exists():
        return RELEASED[str(source)].to_hugging_face()
    folder = locate(source, weights=False)
    if (folder / "config.json").exists():
        return read_json(folder / "config.json")
    return read_config(read_json(folder / lora.CONFIG)["base_model_name_or_path"])


def hybrid_config(config: dict[str, Any]) -> ModelConfig | None:
    """Parse the `config.json` of a model that runs on our layers. Returns None for any other."""
    return ModelConfig.from_hugging_face(config) if config.get("model_type") in MODEL_TYPES else family_config(config)


def skeleton(config: dict[str, Any]) -> LanguageModel:
    """A model on the meta device: shapes without memory."""
    if shape := hybrid_config(config):
        with torch.device("meta"):
            return HybridModel(shape)
    from nextstate.model.foreign import ForeignModel

    return ForeignModel(config)


def build(weights: Weights, frozen_dtype: torch.dtype = torch.float32) -> LanguageModel:
    """Build the meta-device model for `weights`, with LoRA adapters if it has them."""
    model = skeleton(weights.config)
    for name, buffer in model.named_buffers():
        if (stored := weights.buffer(name)) is not None:
            buffer.copy_(stored)
    if isinstance(weights, lora.Adapted):
        # Release 0.1.0 ran Qwen3-MoE on transformers' layers, where its adapters left the experts alone.
        with_adapters(model, weights.rank, weights.scale, frozen_dtype, bool(weights.peft.get("target_parameters")))
    return model


def with_adapters(
    model: LanguageModel, rank: int, scale: float, frozen_dtype: torch.dtype, experts: bool = True
) -> None:
    """Add LoRA adapters, and cast the frozen weights to `frozen_dtype`, since they need no fp32 master copy."""
    _cast(model, frozen_dtype)
    lora.add_lora(model, rank, scale, experts)


def allocate(module: torch.nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Give uninitialised memory to the parameters on the meta device. Unlike `to_empty`, it keeps buffers and ties."""
    for parameter in module.parameters():
        if parameter.is_meta:
            room = torch.nn.Parameter(torch.empty_like(parameter, dtype=dtype, device=device), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, room)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))


def _cast(model: LanguageModel, dtype: torch.dtype) -> None:
    for name, parameter in model.named_parameters():
        if not name.endswith(KEPT_IN_FP32):
            parameter.data = parameter.data.to(dtype)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def materialize(weights: Weights, device: torch.device, dtype: torch.dtype = torch.float32) -> LanguageModel:
    model = build(weights)
    _cast(model, dtype)
    allocate(model, device)
    for name, parameter in model.named_parameters():
        _ask_for_huge_pages(parameter)
        parameter.detach().copy_(weights.read(name, tuple(parameter.shape)))
    model.compute_dtype = dtype
    return model


def _ask_for_huge_pages(tensor: torch.Tensor) -> None:
    """Before it is first written. Decoding reads weights faster from pages of 2 MB, which Linux may give on request."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 4 << 20:
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)


def load_model(
    path: str | Path, device: str | torch.device | None = None, dtype: torch.dtype | None = None
) -> LanguageModel:
    """Load a Hugging Face folder, a hub id or a run folder: on a GPU in bf16 if there is one, else in fp32."""
    device = torch.device(device) if device else default_device()
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    return materialize(open_merged(verified(locate(path))), device, dtype)


def load_for_sampling(path: str | Path) -> LanguageModel:
    """Like `load_model`, but on a CPU a dense model that is stored in bf16 stays so, and still computes in fp32.

    The results are the same, and decoding reads half the bytes. Experts would all be widened for every prompt.
    """
    if default_device().type != "cpu":
        return load_model(path)
    weights = open_merged(verified(locate(path)))
    config, stored = hybrid_config(weights.config), weights.layout.dtypes
    halved = (
        isinstance(weights, Pretrained)
        and all(dtype == "bfloat16" for key, dtype in stored.items() if not key.endswith(KEPT_IN_FP32))
        and not (config is None or config.num_experts or build_fault("decode"))
    )
    model = materialize(weights, torch.device("cpu"), torch.bfloat16 if halved else torch.float32)
    model.compute_dtype = torch.float32
    return model
