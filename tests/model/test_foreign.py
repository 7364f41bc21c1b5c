"""Other architectures go through the same interface and the same stages."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import nextstate
from nextstate.data.tokenizer import load_tokenizer
from nextstate.model.completion import Request
from nextstate.model.sampler import sampler_for
from nextstate.settings import STAGES
from tests import tiny
from tests.ranks import on_ranks
from tests.runs import metrics, small_recipe, train_alone, train_stages

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 1024, "initializer_range": 0.2, "eos_token_id": 0}
# Tied embeddings, and rotary positions that our layers lack; a cap on the logits; experts that transformers renames.
LLAMA = {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}
KINDS = {"llama": LLAMA, "gemma2": {"final_logit_softcapping": 2.0}, "mixtral": {}}


def saved(kind, folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE, **KINDS[kind])).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_scores_gradients_and_samples_equal_transformers(kind, tmp_path):
    model, oracle = nextstate.load_model(saved(kind, tmp_path), "cpu"), tiny.load_oracle(tmp_path)
    assert not model.shares_prefixes
    sequences = tiny.random_tokens(3, 20, 9)
    model.recompute = True
    ours, theirs = model.logprobs(sequences), [tiny.oracle_logprobs(oracle, tokens) for tokens in sequences]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    tiny.assert_same_gradients(
        tiny.gradients(model, torch.cat(ours).sum()), tiny.gradients(oracle, torch.cat(theirs).sum())
    )
    for done in sampler_for(model, {0}).generate([Request(tokens, 6) for tokens in sequences]):
        prompt = torch.tensor([sequences[done.index]])
        alone = oracle.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)
        assert done.tokens == alone[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_written_model_loads_in_transformers(kind, tmp_path):
    weights = nextstate.model.loading.open_weights(saved(kind, tmp_path / "source"))
    weights.write(tmp_path / "written", nextstate.load_model(tmp_path / "source", "cpu").shapes)
    torch.testing.assert_close(*(tiny.load_oracle(tmp_path / name).state_dict() for name in ("source", "written")))


def test_all_stages_run_and_two_ranks_equal_one(corpus, base_run, tmp_path):
    load_tokenizer(base_run / "sft/model").save_pretrained(saved("llama", tmp_path / "llama"))
    learning = ["sft.steps=40", "sft.learning_rate=1e-2", "sft.checkpoint_every=40"]
    trained = train_alone(
        small_recipe(corpus, f"model.init={tmp_path / 'llama'}", *learning), tmp_path / "base", ["sft"]
    )
    recipe = small_recipe(corpus, f"model.init={trained}", *(f"{stage}.steps=2" for stage in STAGES))
    train_alone(recipe, tmp_path / "one")
    on_ranks(2, train_stages, recipe, tmp_path / "two")
    for stage in STAGES:
        one, two = ([line["grad_norm"] for line in metrics(tmp_path / name, stage)] for name in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)
