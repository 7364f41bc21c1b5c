"""Variable-length attention on a CPU, through `c/attention.c`. It computes in fp32, with no padding."""

import numpy as np
import torch
from torch import Tensor

from nextstate.kernels.attention_varlen import Groups
from nextstate.kernels.compiled import Rows, call, library
from nextstate.kernels.segments import spans

_QUERIES = 64


class CompiledAttention:
    def __init__(self, groups: Groups, device: torch.device):
        queries, keys = np.array(groups.query_lengths), np.array(groups.key_lengths)
        whole = np.stack([queries.cumsum() - queries, queries, keys.cumsum() - keys, keys, 0 * keys], axis=1)
        counts = -(-queries // _QUERIES)
        blocks, offsets = whole.repeat(counts, axis=0), spans(0 * counts, counts) * _QUERIES
        blocks[:, 0] += offsets
        blocks[:, 1], blocks[:, 4] = np.minimum(_QUERIES, blocks[:, 1] - offsets), offsets
        self.causal, self.blocks = groups.causal, torch.from_numpy(blocks)
        # Largest first, so that threads end together.
        self.groups = torch.from_numpy(whole[np.argsort(-queries * keys)])

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:2]))
        call(library("attention").attention_forward, *self._work(self.blocks, q, k), *map(Rows, (q, k, v)), output, lse)
        return output, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        q_grad, shares = lse.new_zeros(q.shape), lse.new_zeros(2, q.shape[1], len(k), k.shape[2])
        work, inputs = self._work(self.groups, q, k), map(Rows, (grad, q, k, v, output))
        call(library("attention").attention_backward, *work, *inputs, lse.contiguous(), q_grad, *shares, len(k))
        if k.shape[1] < q.shape[1]:
            shares = shares.unflatten(1, (k.shape[1], -1)).sum(2)
        return q_grad, *shares.transpose(1, 2)

    def _work(self, table: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return torch.tensor([len(table), q.shape[1], *k.shape[1:], self.causal, torch.get_num_threads()]), table
