"""Tiny models of the real architecture, ours and transformers', with the same weights."""

from copy import deepcopy

import numpy as np
import torch

from nextstate.model.config import ModelConfig
from nextstate.model.loading import materialize
from nextstate.model.tensor_files import write_model_files
from nextstate.model.weights import Initial

CONFIG = ModelConfig(
    vocab_size=320,
    hidden_size=32,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=16,
    num_experts=256,
    moe_intermediate_size=8,
    shared_expert_intermediate_size=16,
    intermediate_size=48,
    initializer_range=0.15,
)
DENSE = CONFIG.model_copy(update={"num_experts": 0, "tie_word_embeddings": True})


def tiny_model(config=CONFIG, seed=0):
    model = materialize(Initial(config, seed), torch.device("cpu"))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # at their starting values, a wrong offset or a swapped norm would not show
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def save(model, folder):
    Initial(model.config, 0).write_descriptions(folder)
    write_model_files(folder, model.named_parameters())
    return folder


def load_oracle(folder):
    from transformers import AutoModelForCausalLM

    oracle, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return oracle


def oracle_logprobs(oracle, tokens):
    tokens = torch.tensor(tokens)
    logits = oracle(tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def random_tokens(*lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(CONFIG.vocab_size, size=length).tolist() for length in lengths]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_same_gradients(ours, theirs, tolerance=1e-3):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert expected.norm() > 0, name
        assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# Between them, every option of `Variant`. Token 5 pads, and the tests' sequences hold it.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 5}),
    "llama3": ("llama", {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64}, "attention_bias": True}),
    "qwen2": ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_theta": 1e6}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-unnormalised": ("qwen3_moe", _EXPERTS),
}


def save_family(name, folder, **more):
    """Written by transformers, with norms and biases moved from their starting values."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": CONFIG.vocab_size, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": 0}
    kind, options = FAMILIES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **deepcopy(sizes | options | more)))
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.abs().sum(-1).all():
            parameter.data += 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    return folder
