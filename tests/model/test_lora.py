import peft
import pytest
import torch
from safetensors.torch import load_file

import nextstate
from nextstate.errors import UserError
from nextstate.kernels.experts import LowRank, routed_experts, routed_experts_reference
from nextstate.model import lora
from nextstate.model.completion import Request
from nextstate.model.loading import materialize, open_weights
from nextstate.model.sampler import sampler_for
from nextstate.model.tensor_files import TensorFiles
from nextstate.model.weights import Layout
from nextstate.runs.convert import convert
from nextstate.settings import STAGES
from tests import tiny
from tests.ranks import on_ranks
from tests.runs import metrics, small_recipe, train_alone, train_stages

TOKENS = tiny.random_tokens(30)


def lora_recipe(corpus, base_run, *more):
    return small_recipe(corpus, f"model.init={base_run}", "model.lora_rank=4", "model.lora_alpha=8", *more)


@pytest.fixture(scope="module")
def run(corpus, base_run, tmp_path_factory):
    return train_alone(lora_recipe(corpus, base_run), tmp_path_factory.mktemp("lora"))


def test_every_stage_trains_the_one_adapter_experts_included(run):
    adapters = [load_file(run / stage / "model/adapter_model.safetensors") for stage in STAGES]
    assert any("experts.base_layer.lora_B" in key for key in adapters[0])
    for key, first in adapters[0].items():
        assert first.abs().max() > 0
        assert not torch.equal(first, adapters[1][key])
        assert not torch.equal(adapters[1][key], adapters[2][key])


def test_peft_our_adapter_and_the_merged_model_agree(run, base_run, tmp_path):
    adapter, base = run / "gspo/model", base_run / "sft/model"
    convert(str(run), tmp_path / "merged")
    expected = tiny.oracle_logprobs(peft.PeftModel.from_pretrained(tiny.load_oracle(base), adapter), TOKENS[0])
    assert (expected - nextstate.load_model(base, "cpu").logprobs(TOKENS)[0]).abs().max() > 0.01
    for got in (
        materialize(open_weights(adapter), torch.device("cpu")).logprobs(TOKENS)[0],
        nextstate.load_model(adapter, "cpu").logprobs(TOKENS)[0],
        tiny.oracle_logprobs(tiny.load_oracle(tmp_path / "merged"), TOKENS[0]),
    ):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
def test_sharded_lora_equals_one_process(run, corpus, base_run, tmp_path, precision, tolerance):
    recipe = lora_recipe(corpus, base_run, "parallel.expert=2", f"parallel.precision={precision}")
    on_ranks(2, train_stages, recipe, tmp_path, ["cpt"])
    assert [line["loss"] for line in metrics(tmp_path, "cpt")] == pytest.approx(
        [line["loss"] for line in metrics(run, "cpt")], rel=tolerance
    )


def test_an_adapter_made_by_peft_is_applied_whole_or_refused(base_run, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=r".*\.(q|out)_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.load_oracle(base_run / "sft/model"), config)
    adapted.save_pretrained(tmp_path)
    expected = tiny.oracle_logprobs(adapted, TOKENS[0])
    torch.testing.assert_close(nextstate.load_model(tmp_path, "cpu").logprobs(TOKENS)[0], expected, atol=1e-4, rtol=0)
    file = tmp_path / "adapter_config.json"
    file.write_text(file.read_text().replace("(q|out)", "q"))
    with pytest.raises(UserError, match=r"out_proj.* fits no weight"):
        nextstate.load_model(tmp_path)


@pytest.mark.parametrize("tokens", [0, 3, 200])  # the last is cheaper to merge for
def test_unmerged_experts_equal_merged_ones(tokens):
    torch.manual_seed(0)
    gate_up, down = (
        LowRank(torch.randn(32, rows, columns) / 4, torch.randn(32, 2, columns), torch.randn(32, rows, 2) / 8, 0.5)
        for rows, columns in ((16, 24), (24, 8))
    )
    inputs = torch.randn(tokens, 24), torch.rand(tokens, 32).topk(4).indices, torch.rand(tokens, 4)
    assert gate_up.suits(4 * tokens) == down.suits(4 * tokens) == (tokens == 3)
    expected = routed_experts_reference(*inputs, gate_up.merged(), down.merged())
    torch.testing.assert_close(routed_experts(*inputs, gate_up, down), expected, atol=1e-4, rtol=1e-4)
    rounded = [LowRank(each.base.bfloat16(), each.a.bfloat16(), each.b.bfloat16(), 0.5) for each in (gate_up, down)]
    error = routed_experts(inputs[0].bfloat16(), inputs[1], inputs[2].bfloat16(), *rounded) - expected
    assert error.norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sampling_does_not_merge_for_every_token(run, monkeypatch, dtype):
    model, merges, real = materialize(open_weights(run / "gspo/model"), torch.device("cpu"), dtype), [], LowRank.merged
    monkeypatch.setattr(LowRank, "merged", lambda each: (merges.append(each), real(each))[1])

    def sample():
        merges.clear()
        (completion,) = sampler_for(model, ()).generate([Request([5, 6], 6, scored=True)])
        return completion.logprobs

    expected = sample()
    with lora.sampling(model):
        sampled = sample()
    # In fp32, two matrices in each of two layers. In bf16 the paths round differently, and the kernel's test decides.
    assert (len(merges), sampled) == (4, expected) if dtype == torch.float32 else not merges
    assert (sample(), len(merges) > 20) == (expected, True)


def test_an_adapter_for_servers_has_the_names_that_its_base_is_stored_with(run, tmp_path):
    adapted = open_weights(run / "gspo/model")
    shapes = {name: shape for name, shape in materialize(adapted, torch.device("cpu")).shapes.items() if "lora" in name}
    values = {name: adapted.read(name, shape) for name, shape in shapes.items()}
    adapted.base.layout = Layout({"model.language_model.norm.weight": "float32"})
    lora.write_for_servers(tmp_path / "adapter", adapted, values)
    files = TensorFiles([tmp_path / "adapter" / lora.TENSORS])
    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in files.shapes)
    assert all(torch.equal(lora.peft_reader(files)(name, shapes[name]), value) for name, value in values.items())
