import gc

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from nextstate.kernels import operators
from nextstate.model import hybrid
from nextstate.model.forest import Sample
from tests import tiny


def forest(*lengths):
    prompt, *completions = tiny.random_tokens(*lengths)
    return [Sample.completing(prompt, completion) for completion in completions]


def outcome(model, samples):
    scores = model.score(samples)
    weights = torch.as_tensor(np.random.default_rng(0).normal(size=len(scores.logprobs)), device=model.device)
    loss = scores.logprobs @ weights.float() + scores.routing.importance.square().mean()
    return scores.logprobs.detach(), tiny.gradients(model, loss)


def assert_compiled_equals_eager(model, samples):
    model.compiles = False
    logprobs, gradients = outcome(model, samples)
    model.compiles = True
    own_logprobs, own_gradients = outcome(model, samples)
    torch.testing.assert_close(own_logprobs, logprobs, atol=1e-4, rtol=0)
    tiny.assert_same_gradients(own_gradients, gradients)


def test_layers_compile_whole_and_one_graph_serves_every_forest(monkeypatch):
    graphs = []

    def note(graph, _):
        graphs.append(str(graph.graph))
        return graph

    backend = aot_autograd(fw_compiler=note, bw_compiler=lambda graph, _: graph)
    traced = torch.compile(hybrid.Layer._run, fullgraph=True, dynamic=True, backend=backend)
    monkeypatch.setattr(hybrid, "compiled", lambda _: traced)
    model, held = tiny.tiny_model(), len(operators._held)
    assert_compiled_equals_eager(model, forest(41, 5, 9))
    assert all(f"nextstate.{name}" in "".join(graphs) for name in ("recurrence", "attention", "experts"))
    count = len(graphs)
    for model.recompute in (False, True, "selective"):
        assert_compiled_equals_eager(model, forest(70, 3, 64, 20))
    assert len(graphs) == count <= 3  # each kind of layer, and the last, which drops rows
    model.score(forest(41, 5, 9))  # with no backward pass
    gc.collect()
    assert len(operators._held) == held


@pytest.mark.gpu
def test_inductor_compiles_the_layers_on_a_gpu():
    assert_compiled_equals_eager(tiny.tiny_model().cuda(), forest(70, 3, 64, 20))
