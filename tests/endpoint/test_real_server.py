"""A remote world model, a judge and a teacher, against llama.cpp's server with SmolLM2-135M-Instruct."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.endpoint.client import Endpoint
from nextstate.evaluation.results import predict_and_judge
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.scoring.llm_judge import LlmJudge
from nextstate.scoring.rubric import DIMENSIONS
from tests.runs import metrics, small_recipe, train_alone

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(folder, path):
    """llama.cpp's own converter is in no package of it."""
    import gguf
    from safetensors.torch import load_file

    config, words, chat = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocabulary, control = words["model"]["vocab"], {token["content"] for token in words["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(words["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, not halves
            tensor = tensor.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(need_program, tmp_path_factory):
    need_program("llama-server")
    tmp_path = tmp_path_factory.mktemp("llama")
    from huggingface_hub import snapshot_download

    weights, log = tmp_path / "model.gguf", tmp_path / "server.log"
    write_gguf(Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])), weights)
    options = "--host 127.0.0.1 --port 0 --ctx-size 2048 --parallel 1 --threads 1 --n-predict 56"
    with log.open("w") as output:
        server = subprocess.Popen(["llama-server", "-m", weights, *options.split()], stdout=output, stderr=output)
    try:
        while not (listening := re.search(r"server is listening on (http://\S+)", log.read_text(errors="replace"))):
            assert server.poll() is None, log.read_text(errors="replace")
            time.sleep(0.1)
        yield listening[1]
    finally:
        server.kill()
        server.wait()
        weights.unlink()


def test_a_real_model_predicts_and_a_real_judge_marks(url):
    turns = [Turn(action=f"echo {word}", observation=word) for word in ("red", "blue", "green")]
    trajectory = Trajectory(id="t", domain="terminal", turns=turns)
    with open_generator(url, "smol", "compact") as model, Endpoint(url, "smol", "judge") as endpoint:
        (result,) = predict_and_judge(
            PromptedModel(model), [Query(trajectory, 2)], LlmJudge(endpoint), max_new_tokens=24
        )
    assert (result.answer.observation, result.answer.truncated) == ("green", False)
    # A model this small knows nothing of the marks. Held to the schema, it still gives a readable verdict.
    assert list(result.scores) == list(DIMENSIONS)
    assert endpoint.usage.prompt_tokens > 500


def test_a_real_teacher_gives_sft_its_targets(url, tmp_path):
    words = ("red", "blue", "green", "black")
    turns = [Turn(action=f"echo {word}", observation=word) for word in words]
    write_trajectories(tmp_path / "echo.jsonl", [Trajectory(id="t", domain="terminal", turns=turns)])
    # A model this small does not reason when asked to, and follows the compact prompt best.
    teacher = f"url='{url}', model='smol', template='compact', temperature=0.3, max_new_tokens=24"
    settings = [f"sft.teacher={{{teacher}}}", "sft.reasoning=false", "data.pools={cpt=0, sft=1, rl=0, test=0}"]
    run = train_alone(small_recipe(tmp_path / "echo.jsonl", *settings, "sft.steps=1"), tmp_path / "run", ["sft"])
    retention = json.loads((run / "sft/teacher/retention.json").read_text())
    assert retention["servers"]["teacher"]["answered"] == 12
    assert json.loads((run / "sft/teacher/part-000000.jsonl").read_text())["turns"][-1]["observation"] == "black"
    assert 1 <= retention["overall"]["kept"] <= retention["overall"]["turns"] == 4
    assert metrics(run, "sft")[0]["loss"] > 0
