"""An estimate of one rank's peak memory, by part, from shapes alone. It assumes that the experts' load is even."""

import math
from dataclasses import dataclass

import torch

from nextstate.engine.optimizer import slots
from nextstate.engine.settings import ParallelSettings
from nextstate.kernels.cross_entropy import CHUNK_LOGITS
from nextstate.model.cache_size import CPU_TOKENS, CacheCosts, Room, usable
from nextstate.model.config import ModelConfig
from nextstate.model.language_model import LanguageModel

# What is in use before the first tensor: a CUDA context with NCCL's buffers, or Python with torch and transformers.
RUNTIME = {"cuda": 2 << 30, "cpu": 500 << 20}


@dataclass(frozen=True)
class Workload:
    ranks: int
    device: str
    dtype: torch.dtype
    optimizer: str
    tokens: int
    """Tokens in the largest micro-batch."""
    sampled: Room | None = None
    """What one rank is asked to sample. It takes as much of that at once as fits in `available` bytes."""
    available: float = 0


def sampler_peak(costs: CacheCosts, wanted: Room, free: float, device: str, prefix_cache: int = 0) -> tuple[Room, int]:
    """How much of `wanted` a sampler runs at once with `free` bytes, and the bytes that it then takes."""
    if device == "cpu" and (most := max(1, CPU_TOKENS // wanted.longest)) < wanted.prompts:
        wanted = wanted._replace(rows=wanted.rows * most // wanted.prompts, prompts=most)
    budget = usable(free, device, prefix_cache)
    room = costs.largest(wanted, budget)
    kept = min(prefix_cache, max(0, wanted.prompts - room.prompts) * (costs.state + room.longest * costs.token))
    return room, costs.peak(room, costs.prefill(budget)) + kept


def while_sampling(parts: dict[str, int]) -> int:
    """Of an estimate's bytes, those that stay in use during rollouts."""
    return sum(parts.get(part, 0) for part in ("runtime", "weights", "optimizer"))


def sampling_weights(model: LanguageModel, parallel: ParallelSettings, work: Workload) -> float:
    """The bytes that `Engine.sampling` adds: all weights gathered, or in one process the trained ones cast."""
    width = work.dtype.itemsize
    if work.ranks > 1 or parallel.offload:
        return width * sum(
            each.numel() / (parallel.expert if ".experts." in name else 1) for name, each in model.named_parameters()
        )
    return width * sum(each.numel() for each in model.parameters() if each.requires_grad) * (width < 4)


def estimate(model: LanguageModel, config: ModelConfig, parallel: ParallelSettings, work: Workload) -> dict[str, int]:
    """Bytes by part, for a model on the meta device. The parts add up to the peak."""
    width, hidden = work.dtype.itemsize, config.hidden_size
    group = parallel.shard or work.ranks
    sharded = work.ranks > 1 or parallel.offload
    parameters = dict(model.named_parameters())
    trained = {name: each for name, each in parameters.items() if each.requires_grad}

    def held(name: str) -> float:
        """What a rank computes with, once FSDP has gathered it."""
        return parameters[name].numel() / (parallel.expert if ".experts." in name else 1)

    layer = sum(held(name) for name in parameters if ".layers." in name) / config.num_hidden_layers
    ends = sum(held(name) for name in parameters if ".layers." not in name)
    whole = width * (layer * config.num_hidden_layers + ends)
    stored = 0 if parallel.offload and work.device == "cuda" else 1 / group
    weights = sum(each.nbytes for each in parameters.values()) * stored
    if parallel.engine == "deepspeed":  # ZeRO keeps the working weights beside the fp32 ones, and stage 2 keeps all
        weights += whole / (group if parallel.zero_stage == 3 else 1)

    if len(trained) < len(parameters):  # LoRA: a layer's merged experts and their gradient
        kept = 2 if parallel.recompute else config.num_hidden_layers + 1
        working = width * (layer * kept * bool(config.num_experts) + (2 * layer + ends) * sharded)
    elif sharded:  # two layers gathered; one layer's gradient, as computed and in fp32 for the reduction
        working = width * (2 * layer + ends) + (width + 4) * max(layer, ends)
    else:  # bf16 copies, and a layer's gradient before it is added
        working = (work.dtype != torch.float32) * (width * (layer + ends) if parallel.recompute else whole) + 4 * layer

    tokens = work.tokens / parallel.context
    saved = [
        _saved_per_token(config, config.attends(index), parallel, work) for index in range(config.num_hidden_layers)
    ]
    kept_layers = len(saved) * hidden * width + max(saved) if parallel.recompute else sum(saved)
    if parallel.recompute == "selective":
        attending = sum(map(config.attends, range(config.num_hidden_layers)))
        kept_layers += attending * config.num_attention_heads * (config.head_dim * width + 4)
    # The backward pass of a layer needs about as much again, and the experts' rows three times over.
    scratch = max(max(saved), 3 * config.num_experts_per_tok * hidden * width * bool(config.num_experts))
    if work.device == "cpu":  # its kernels work in place, and hold no row for each choice of an expert
        scratch = max(saved) / 2
    logits = min(tokens * config.vocab_size, CHUNK_LOGITS[work.device])
    head_gradient = config.vocab_size * hidden * 4 * (len(trained) == len(parameters))

    gradients = 4 * sum(each.numel() for each in trained.values()) * stored
    parts = {
        "runtime": RUNTIME[work.device],
        "weights": weights,
        "gradients": gradients,
        "optimizer": 4
        * stored
        * sum(each.numel() * len(slots(name, tuple(each.shape), work.optimizer)) for name, each in trained.items()),
        "working weights": working,
        "activations": tokens * (kept_layers + scratch),
        "loss": (8 if work.device == "cuda" else 4) * logits + head_gradient,
    }
    rounded = {part: math.ceil(size) for part, size in parts.items()}
    if work.sampled:  # rollouts run while no gradient or activation exists, so only the excess counts
        resident = while_sampling(rounded) + sampling_weights(model, parallel, work)
        _, sampler = sampler_peak(
            CacheCosts.of(config, work.dtype), work.sampled, work.available - resident, work.device
        )
        rounded["rollouts"] = max(0, math.ceil(resident + sampler) - sum(rounded.values()))
    return rounded


def _saved_per_token(config: ModelConfig, attends: bool, parallel: ParallelSettings, work: Workload) -> float:
    """The bytes that one layer keeps for its backward pass."""
    width, hidden = work.dtype.itemsize, config.hidden_size
    saved: float = 4 * hidden * width  # each norm's input and output
    if attends:
        saved += (6 * config.num_attention_heads + 3 * config.num_key_value_heads) * config.head_dim * width
    else:
        heads, dk, dv = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * dk + heads * dv
        if work.device == "cuda":  # fla keeps one triangle for each chunk of 64 tokens, and recomputes the rest
            saved += (3 * channels + 5 * heads * dv + heads * 64) * width
        else:  # the C kernel keeps a state for each block of 128 tokens
            saved += (2 * channels + 5 * heads * dv) * width + 4 * heads * dk * dv / 128
    if not config.num_experts:
        return saved + 4 * config.intermediate_size * width
    inner = (3 if work.device == "cuda" else 2) * config.moe_intermediate_size  # a CPU recomputes the activation
    routed = config.num_experts_per_tok * (inner + 2 * hidden * (parallel.expert > 1))
    return saved + 8 * config.num_experts + (routed + 4 * config.shared_expert_intermediate_size + hidden) * width
