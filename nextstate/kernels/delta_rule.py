"""The gated delta rule over a forest. With q and k scaled to unit length, and a state S [dk, dv] for each value head:

    S <- exp(g_t) S;   S <- S + beta_t k_t (v_t - Sᵀ k_t)ᵀ;   o_t = Sᵀ q_t / sqrt(dk)

A segment starts from its parent's final state, and a root from `initial` or zeros. States are fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nextstate.kernels.delta_rule_chunked import UNIT_EPS, delta_rule_chunked
from nextstate.kernels.delta_rule_cpu import delta_rule_compiled
from nextstate.kernels.paths import KernelPath, path_for
from nextstate.kernels.segments import Segments


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
    keep: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """q, k [T, Hk, dk]; v [T, Hv, dv]; g, beta [T, Hv]; initial [R, Hv, dk, dv].

    Returns the output [T, Hv, dv], and the final state of each segment in `keep`.
    """
    path = path_for("delta_rule", v, k.shape[-1], v.shape[-1])
    if path is KernelPath.TORCH:
        return delta_rule_chunked(q, k, v, g, beta, segments, initial, keep)
    if path is KernelPath.C:
        return delta_rule_compiled(q, k, v, g, beta, segments, initial, keep)
    from nextstate.kernels.delta_rule_fla import delta_rule_fla, delta_rule_fla_forward

    kernel = delta_rule_fla if path is KernelPath.FLA else delta_rule_fla_forward
    return kernel(q, k, v, g, beta, segments, initial, keep)


def delta_rule_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """One token for each of B rows. Updates `state` [B, Hv, dk, dv] in place, and returns the output [B, Hv, dv]."""
    if path_for("delta_rule_step", v) is KernelPath.FLA:
        from nextstate.kernels.delta_rule_fla import delta_rule_step_fla

        return delta_rule_step_fla(q, k, v, g, beta, state)
    rows, heads, dk, dv = state.shape
    both = _unit(torch.stack([q, k], dim=2), heads).flatten(0, 1)  # [B Hv, 2, dk]
    flat = state.mul_(g.float().exp()[..., None, None]).view(-1, dk, dv)
    read = both @ flat  # one pass over the state serves both q and k
    q, k = both[:, :1], both[:, 1:]
    change = (v.reshape(-1, 1, dv) - read[:, 1:]) * beta.reshape(-1, 1, 1)
    flat.addcmul_(k.mT, change)
    output = torch.addcmul(read[:, :1], (q * k).sum(-1, keepdim=True), change) * dk**-0.5
    return output.view(rows, heads, dv).to(v.dtype)


def delta_rule_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    initial: Tensor | None = None,
    keep: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    heads, dk, dv = v.shape[1], k.shape[2], v.shape[2]
    q, k = _unit(q, heads), _unit(k, heads)
    if initial is None:
        initial = q.new_zeros(len(segments.roots), heads, dk, dv)
    outputs: list[Tensor] = []
    finals: list[Tensor] = []
    for segment, parent in enumerate(segments.parents):
        state = finals[parent] if parent >= 0 else initial[segments.trees[segment]]
        for t in segments.indices([segment]):
            state = state * g[t].float().exp()[:, None, None]
            change = beta[t].float()[:, None] * (v[t].float() - torch.einsum("hk,hkv->hv", k[t], state))
            state = state + k[t][:, :, None] * change[:, None, :]
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) * dk**-0.5)
        finals.append(state)
    return torch.stack(outputs).to(v.dtype), torch.stack(finals)[list(keep)]


def _unit(x: Tensor, heads: int) -> Tensor:
    """Unit length in fp32, with each key head (dimension 1) repeated for the value heads that share it."""
    x = x.float()
    x = x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    return x.repeat_interleave(heads // x.shape[1], dim=1)
