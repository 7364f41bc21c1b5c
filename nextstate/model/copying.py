"""Initial weights with which a model from scratch copies from its context before it is trained.

A world model mostly copies names and values from its history. The circuit for that, an induction head, takes millions
of tokens to form, and small logs are learned by heart long before. So it is written into the random weights:

    embedding       the first half of the channels identify the token, and the last channel is a constant
    first layer     two Gated DeltaNet heads pass on, through their convolution, the two tokens before each token
    attention       finds where the last two tokens occurred before, and adds the embedding of the token that followed

All of it is trained as usual afterwards.
"""

import torch
from torch import Tensor

from nextstate.errors import UserError
from nextstate.model.config import ModelConfig

_DEVIATION = 0.12
"""Of the channels that identify a token. It is well above what the random blocks add to them."""
_CONSTANT = 3 * _DEVIATION
_SHARPNESS = 16
"""The attention score of a perfect match."""
_COPIED = 1.5
"""How much of the copied token's embedding is added."""


class CopyingCircuit:
    def __init__(self, config: ModelConfig):
        self.config, self.half = config, config.hidden_size // 2
        # The channels that are compared have no rotary position, so distance does not matter.
        self.compared = min(config.head_dim - config.rotary_dim, config.linear_value_head_dim, (self.half - 1) // 2)
        attending = [layer for layer in range(config.num_hidden_layers) if config.attends(layer)]
        if config.attends(0) or not attending or self.compared < 3 or config.linear_num_value_heads < 2:
            raise UserError(
                "model.copying needs a first layer of Gated DeltaNet with two value heads, and a later attention "
                "layer with channels that are not rotary. Change model.shape, or set model.copying=false"
            )
        if config.linear_conv_kernel_dim < 3:
            raise UserError("model.copying needs a linear_conv_kernel_dim of 3 or more")
        self._delta, self._attention = "model.layers.0.linear_attn.", f"model.layers.{attending[0]}.self_attn."

    def write(self, name: str, tensor: Tensor) -> None:
        """Overwrite the circuit's part of a random tensor. The output head must start equal to the embedding."""
        if name == "model.embed_tokens.weight":
            tensor[:, : self.half] *= _DEVIATION / self.config.initializer_range
            tensor[:, -1] = _CONSTANT
        elif name.startswith(self._delta):
            self._remember(name.removeprefix(self._delta), tensor)
        elif name.startswith(self._attention):
            self._look_up(name.removeprefix(self._attention), tensor)

    def _remember(self, name: str, tensor: Tensor) -> None:
        """Value head `lag - 1` writes the token from `lag` places back into its own channels of the second half."""
        config, count = self.config, self.compared
        dk, dv, keys = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_num_key_heads
        for head, lag in enumerate((1, 2)):
            key = head // (config.linear_num_value_heads // keys) * dk
            query_and_key = [*range(key, key + dk), *range(keys * dk + key, keys * dk + key + dk)]
            values, own = 2 * keys * dk + head * dv, slice(head * dv, (head + 1) * dv)
            if name == "in_proj_qkv.weight":  # with a constant key and query, a head reads what it has just written
                tensor[query_and_key, -1] = 0.5
                _connect(tensor, values, 0, count, 0.3, rows=dv)  # small enough for SiLU to be nearly linear
            elif name == "conv1d.weight":
                tensor[query_and_key], tensor[values : values + dv] = 0, 0
                tensor[query_and_key, 0, -1], tensor[values : values + dv, 0, -1 - lag] = 1, 1
            elif name == "in_proj_b.weight":
                tensor[head, -1] = 1
            elif name == "in_proj_z.weight":
                tensor[own, -1] = 0.4
            elif name == "out_proj.weight":
                _connect(tensor.T, head * dv, self._slot(lag), count, 0.7 * _DEVIATION, rows=dv)

    def _look_up(self, name: str, tensor: Tensor) -> None:
        """The first query head of each group matches (this token, the last) with a key's (last, second last)."""
        config, width = self.config, self.config.head_dim
        near, far = self.compared - self.compared // 3, self.compared // 3
        group = config.num_attention_heads // config.num_key_value_heads
        if name in ("q_norm.weight", "k_norm.weight"):
            tensor[config.rotary_dim :] = (_SHARPNESS / width**0.5) ** 0.5 - 1
        for head in range(min(config.num_key_value_heads, -(-self.half // width))):  # the others stay free
            carried = min(width, self.half - head * width)
            if name in ("q_proj.weight", "k_proj.weight"):
                first, lag = (2 * group * head * width, 0) if name == "q_proj.weight" else (head * width, 1)
                _connect(tensor, first + config.rotary_dim, self._slot(lag), near, 1)
                _connect(tensor, first + config.rotary_dim + near, self._slot(lag + 1), far, 1)
            elif name == "v_proj.weight":
                _connect(tensor, head * width, head * width, carried, 0.5)
            elif name == "o_proj.weight":  # the gate and the values each halve what arrives, and the norm enlarged it
                _connect(tensor.T, group * head * width, head * width, carried, 4 * _COPIED * _DEVIATION)

    def _slot(self, lag: int) -> int:
        """The first channel that holds the token from `lag` places back."""
        return self.half + (lag - 1) * self.compared if lag else 0


def _connect(matrix: Tensor, row: int, column: int, count: int, gain: float, rows: int = 0) -> None:
    """Make `count` rows each read one column alone, after clearing at least `rows` rows."""
    matrix[row : row + max(count, rows)] = 0
    matrix[row : row + count, column : column + count] = gain * torch.eye(count)
