"""How much memory sampling takes, from shapes alone. The sampler admits requests by it, and `plan` estimates by it."""

import math
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import torch

from nextstate.machine import free_memory
from nextstate.model.config import ModelConfig

MAX_ROWS, MAX_PREFILL = 256, 16_384
CPU_TOKENS = 65_536
"""A CPU gains no speed from holding more prompt tokens than this at once, however much memory it has."""
_USABLE = {"cpu": 0.5, "cuda": 0.92}
"""The share of free memory that a sampler may fill. A host has other programs to run."""


class Room(NamedTuple):
    """The size of a decoding batch's cache."""

    rows: int = 0
    added: int = 0
    """The tokens that each row can add."""
    prompts: int = 0
    longest: int = 0
    """The tokens of each prompt, as all are padded alike."""

    def holds(self, other: "Room") -> bool:
        return self.widened(other) == self

    def widened(self, other: "Room") -> "Room":
        return Room(*map(max, self, other))


@dataclass(frozen=True)
class CacheCosts:
    """In bytes."""

    token: int
    """One token's keys and values, in all layers."""
    state: int
    """One sequence's recurrent states and convolution tails."""
    reading: int
    """The activations of one token of a prompt, in the layer that has most."""
    config: ModelConfig

    @classmethod
    def of(cls, config: ModelConfig, dtype: torch.dtype) -> Self:
        width, hidden = dtype.itemsize, config.hidden_size
        attending = sum(map(config.attends, range(config.num_hidden_layers)))
        recurring = config.num_hidden_layers - attending
        values = config.linear_num_value_heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        routed = config.num_experts_per_tok * (2 * hidden + 3 * config.moe_intermediate_size)
        widest = max(
            (3 * channels + 8 * values) * bool(recurring),
            10 * config.num_attention_heads * config.head_dim,
            routed if config.num_experts else 3 * config.intermediate_size,
        )
        return cls(
            token=2 * attending * config.num_key_value_heads * config.head_dim * width,
            state=recurring
            * (4 * values * config.linear_key_head_dim + (config.linear_conv_kernel_dim - 1) * channels * width),
            reading=(6 * hidden + widest) * width,
            config=config,
        )

    def cache(self, room: Room) -> int:
        """What `DecodingBatch.reserve` allocates."""
        return room.rows * (self.state + room.added * self.token) + room.prompts * room.longest * self.token

    def query(self, room: Room) -> int:
        """Decoding one token: its logits as they are drawn from, and one layer's attention scores."""
        return 32 * self.config.vocab_size + 14 * self.config.num_attention_heads * (room.longest + room.added)

    def peak(self, room: Room, prefill: int) -> int:
        """The cache; the states that the prompts were read into; and reading `prefill` tokens, or decoding."""
        attending = max(1, sum(map(self.config.attends, range(self.config.num_hidden_layers))))
        keys = room.prompts * room.longest * self.token
        reading = min(prefill, room.prompts * room.longest) * self.reading + 2 * keys // attending
        return self.cache(room) + keys + 2 * room.prompts * self.state + max(reading, room.rows * self.query(room))

    def prefill(self, budget: int) -> int:
        """The tokens to read in one pass: a power of two whose activations take at most a twelfth of the budget."""
        return min(MAX_PREFILL, 1 << max(256, budget // (12 * self.reading)).bit_length() - 1)

    def largest(self, wanted: Room, budget: float) -> Room:
        """As many of the `wanted` rows as a sampler would run at once, with their prompts. At least one."""
        group, prefill = wanted.rows / wanted.prompts, self.prefill(int(budget))
        rooms = (
            wanted._replace(rows=rows, prompts=math.ceil(rows / group))
            for rows in range(min(wanted.rows, MAX_ROWS), 0, -1)
        )
        return next(room for room in rooms if room.rows == 1 or self.peak(room, prefill) <= budget)


def usable(free: float, device: str, prefix_cache: int) -> int:
    """A sampler's budget, given the free bytes and those that its prefix cache may yet take."""
    share = max(0, free) * _USABLE.get(device, 0.5)
    return int(share - min(prefix_cache, share / 4))


@lru_cache(1)
def _free_on_host(second: int) -> int:
    """Read once a second, since reading it would add a twentieth to a small model's short answer."""
    return free_memory()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _free_on_host(int(time.monotonic()))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
