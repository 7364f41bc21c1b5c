"""Llama, Qwen2, Qwen3 and Qwen3-MoE on our own layers equal transformers', and are written back as they came."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import nextstate
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine.settings import ParallelSettings, StageSettings
from nextstate.engine.stage import NextToken, run_update
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.model import families, loading
from nextstate.model.checkpoint import Progress
from nextstate.model.completion import Request
from nextstate.model.forest import Sample
from nextstate.model.hybrid import HybridModel
from nextstate.model.sampler import sampler_for
from nextstate.model.state import extend
from nextstate.runs.convert import convert
from tests import tiny
from tests.ranks import on_ranks
from tests.runs import metrics, small_recipe, train_alone

PROMPT, *TAILS = tiny.random_tokens(70, 1, 3, 65)
SEQUENCES = [*([*PROMPT, 5, *tail] for tail in TAILS), TAILS[1]]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny.save_family(name, tmp_path_factory.mktemp(name)) for name in tiny.FAMILIES}


def assert_equal_to_transformers(folder):
    model, oracle = nextstate.load_model(folder, "cpu"), tiny.load_oracle(folder)
    assert isinstance(model, HybridModel)
    ours, theirs = model.logprobs(SEQUENCES), [tiny.oracle_logprobs(oracle, tokens) for tokens in SEQUENCES]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    return model, oracle, torch.cat(ours), torch.cat(theirs)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_logprobs_gradients_and_samples_equal_transformers(name, folders):
    model, oracle, ours, theirs = assert_equal_to_transformers(folders[name])
    weights = torch.randn(len(ours), generator=torch.Generator().manual_seed(0))
    tiny.assert_same_gradients(tiny.gradients(model, ours @ weights), tiny.gradients(oracle, theirs @ weights))
    (state,) = extend(model, [None], [PROMPT])
    for done in sampler_for(model, {0}).generate([Request(tail, 12, state=state) for tail in TAILS]):
        prompt = torch.tensor([PROMPT + TAILS[done.index]])
        alone = oracle.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12)
        assert done.tokens == alone[0, prompt.shape[1] :].tolist()


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe"])
def test_a_round_through_a_checkpoint_keeps_the_keys_and_bytes(name, folders, tmp_path):
    convert(str(folders[name]), tmp_path / "checkpoint")
    convert(str(tmp_path / "checkpoint"), tmp_path / "model")
    written, source = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", folders[name]))
    torch.testing.assert_close(written, source, atol=0, rtol=0)
    assert (tmp_path / "model/config.json").read_bytes() == (folders[name] / "config.json").read_bytes()


def test_older_spellings_and_a_tied_tensor_stored_as_the_head(folders, tmp_path):
    config = json.loads((folders["llama"] / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"], config["rms_norm_eps"]
    config |= {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(folders["llama"] / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model, *_ = assert_equal_to_transformers(tmp_path)
    loading.open_weights(tmp_path).write(tmp_path / "written", model.shapes)
    torch.testing.assert_close(load_file(tmp_path / "written/model.safetensors"), tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act gelu"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_type yarn"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding_window"),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 8}, "sliding_window"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
    ],
)
def test_an_option_that_we_lack_keeps_transformers_layers_and_says_so(name, options, named, tmp_path, monkeypatch):
    families._announce.cache_clear()
    monkeypatch.setattr(families, "notice", (said := []).append)
    model = nextstate.load_model(tiny.save_family(name, tmp_path, **options), "cpu")
    assert not model.shares_prefixes
    assert [named in message for message in said] == [True]


def test_a_damaged_config_is_the_users_to_fix(folders):
    config = json.loads((folders["llama"] / "config.json").read_text())
    for damage in ({"hidden_size": "wide"}, {"num_key_value_heads": 3}):
        with pytest.raises(UserError, match=f"config.json.*{next(iter(damage))}"):
            loading.hybrid_config(config | damage)


def second_update(world, folder, layout):
    """Its figures depend on the first update's gradients, and hold the balance loss."""
    parallel = ParallelSettings(precision="fp32", **layout)
    engine, progress = TorchEngine(loading.open_weights(folder), StageSettings(), parallel, world), Progress()
    update = NextToken([[Sample.completing(PROMPT, tail) for tail in TAILS], [Sample.completing(*TAILS[1:])]])
    return [run_update(engine, update, progress, 1e-3, 0.1) for _ in range(2)][1]


def second_updates(world, cases):
    return [second_update(world, *case) for case in cases]


def test_sharded_equals_one_process(folders):
    cases = [
        (folders["llama3"], {"context": 2}),
        (folders["qwen3-moe"], {"context": 2, "expert": 2, "recompute": True}),
    ]
    expected = [pytest.approx(second_update(Ranks(), folder, {}), rel=1e-3) for folder, _ in cases]
    assert on_ranks(2, second_updates, cases) == [expected] * 2


@pytest.mark.parametrize("rank", [0, 2], ids=["whole", "lora"])
def test_a_run_begun_on_transformers_layers_resumes_on_ours(rank, corpus, base_run, tmp_path, monkeypatch):
    """As release 0.1.0 trained these families. It had no adapters for the experts, and no balance loss."""
    source = tiny.save_family("qwen3-moe", tmp_path / "source", vocab_size=1024)
    load_tokenizer(base_run / "sft/model").save_pretrained(source)
    recipe = small_recipe(corpus, f"model.init={source}", f"model.lora_rank={rank}", "cpt.balance_weight=0")
    with monkeypatch.context() as patch:
        patch.setattr(loading, "family_config", lambda _: None)
        run = train_alone(recipe, tmp_path / "run", ["cpt"])
        expected = nextstate.load_model(run, "cpu").logprobs(SEQUENCES)
    unbroken = metrics(run, "cpt")
    torch.testing.assert_close(nextstate.load_model(run, "cpu").logprobs(SEQUENCES), expected, atol=1e-4, rtol=0)
    for folder in ("model", "checkpoints/step-00000004"):
        shutil.rmtree(run / "cpt" / folder)
    train_alone(recipe, run, ["cpt", "sft"])
    assert "tflops_per_rank" in metrics(run, "cpt")[-1].keys() - unbroken[-1].keys()
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in metrics(run, "cpt")] == pytest.approx([line[key] for line in unbroken], rel=1e-3)


@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe"])
def test_an_adapter_trained_on_our_layers_loads_in_peft(name, corpus, base_run, tmp_path):
    source = tiny.save_family(name, tmp_path / "source", vocab_size=1024)
    load_tokenizer(base_run / "sft/model").save_pretrained(source)
    run = train_alone(small_recipe(corpus, f"model.init={source}", "model.lora_rank=2"), tmp_path / "run", ["cpt"])
    expected = tiny.oracle_logprobs(peft.PeftModel.from_pretrained(tiny.load_oracle(source), run / "cpt/model"), PROMPT)
    assert (expected - nextstate.load_model(source, "cpu").logprobs([PROMPT])[0]).abs().max() > 0.01
    torch.testing.assert_close(nextstate.load_model(run, "cpu").logprobs([PROMPT])[0], expected, atol=1e-4, rtol=0)
