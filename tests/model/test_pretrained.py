"""Every checkpoint layout loads, and is written back as it came."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import nextstate
from nextstate.errors import UserError
from nextstate.model import tensor_files
from nextstate.model.loading import open_weights
from nextstate.runs.convert import convert
from tests import tiny

CONFIG = tiny.CONFIG.model_copy(update={"num_experts": 16})
TOKENS = tiny.random_tokens(20)
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def released(folder, model, extras):
    """As Qwen ships it: a nested config, prefixed keys, fused experts, and bf16 but for two kinds of tensor."""
    folder.mkdir()
    text = model.config.to_hugging_face()
    kind = text["model_type"].removesuffix("_text")
    config = {"model_type": kind, "text_config": text, "vision_config": VISION}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": text["tie_word_embeddings"]}))
    tensors = {
        name.replace("model.", "model.language_model.", 1): value.detach().to(
            torch.float32 if name.endswith(("A_log", "linear_attn.norm.weight")) else torch.bfloat16
        )
        for name, value in model.named_parameters()
    }
    if extras:
        tensors |= {"model.visual.pos_embed.weight": torch.randn(4, 16).bfloat16(), "mtp.fc.weight": torch.randn(8, 4)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module", params=["base", "agentworld", "dense", "save_pretrained", "sharded", "ours"])
def source(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    model = tiny.tiny_model(tiny.DENSE if request.param == "dense" else CONFIG)
    if request.param in ("base", "agentworld", "dense"):
        return released(root / "model", model, extras=request.param != "agentworld")
    if request.param == "ours":
        return tiny.save(model, root / "model")
    size = "100KB" if request.param == "sharded" else "1GB"
    oracle = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny.save(model, root / "ours")))
    oracle.load_state_dict(model.state_dict())
    oracle.save_pretrained(root / "model", max_shard_size=size)
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in stored(root / "model")
    return root / "model"


def test_it_loads_as_transformers_does(source):
    model, oracle = nextstate.load_model(source, "cpu"), tiny.load_oracle(source)
    assert model.shapes == {name: tuple(each.shape) for name, each in oracle.named_parameters()}
    torch.testing.assert_close(model.logprobs(TOKENS)[0], tiny.oracle_logprobs(oracle, TOKENS[0]), atol=1e-4, rtol=0)


def test_two_rounds_keep_the_keys_and_bytes(source, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 100_000)
    folder = source
    for name in ("checkpoint", "model", "checkpoint again", "model again"):
        convert(str(folder), tmp_path / name)
        folder = tmp_path / name
    assert (folder / "model.safetensors.index.json").exists()
    assert (folder / "config.json").read_bytes() == (source / "config.json").read_bytes()
    torch.testing.assert_close(stored(folder), stored(source), atol=0, rtol=0)
    tiny.load_oracle(folder)


def test_a_rank_can_read_its_rows_alone(source):
    weights, model = open_weights(source), nextstate.load_model(source, "cpu")
    for name, parameter in model.named_parameters():
        for rows in (slice(1, 3), slice(1, 1)):
            assert torch.equal(weights.read(name, tuple(parameter.shape), rows).float(), parameter[rows])


def test_a_log_stays_in_fp32_in_a_bf16_model(tmp_path):
    original = tiny.tiny_model(CONFIG)
    model = nextstate.load_model(released(tmp_path / "model", original, extras=False), "cpu", torch.bfloat16)
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(model.layers[0].linear_attn.A_log, original.layers[0].linear_attn.A_log)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda tensors: tensors.pop("model.layers.2.mlp.experts.down_proj"),
            r"no tensor model\.layers\.2\.mlp\.experts",
        ),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}), r"model\.norm\.weight has shape \[1\]"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_fatal(tmp_path, damage, message):
    tensors = stored(tiny.save(tiny.tiny_model(CONFIG), tmp_path))
    damage(tensors)
    save_file({key: value.clone() for key, value in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        nextstate.load_model(tmp_path)


def test_cut_off_and_pickled_weights_are_refused(tmp_path):
    file = tiny.save(tiny.tiny_model(CONFIG), tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="download it again"):
        nextstate.load_model(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors only"):
        nextstate.load_model(tmp_path)


def test_convert_leaves_an_existing_folder_alone(tmp_path):
    folder = tiny.save(tiny.tiny_model(CONFIG), tmp_path)
    with pytest.raises(UserError, match="already exists"):
        convert(str(folder), folder)
