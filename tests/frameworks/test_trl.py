import asyncio
import json

import torch
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen3_chat_template

from nextstate.frameworks.trl import environment_factory
from nextstate.serving.episodes import EpisodeOptions
from tests.frameworks.airline import CANCEL, CANCELLED, READ, UNLOGGED, example, held
from tests.scripted import Scripted
from tests.serving.servers import history, serving


def said(*calls):
    texts = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts) + "<|im_end|>"


def tiny_agent(folder, text):
    """Random weights, under Qwen3's chat template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([text], trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=special[0], eos_token=special[2])
    tokenizer.chat_template = qwen3_chat_template
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=1, head_dim=16, **shape)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_the_manuals_trainer_plays_the_airline_and_learns_from_the_episodes_with_a_reward(
    airline, workspace, monkeypatch
):
    """Everything is TRL's but the sampling, since random weights would never write a call."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    tokenizer, prompts = tiny_agent("agent", said(CANCEL, READ, UNLOGGED)), []
    replies = iter([[said(CANCEL, READ), said(READ), said(CANCEL, UNLOGGED, READ)], ["Done.<|im_end|>"] * 3])

    def generate(self, input_ids, **_):
        prompts.append(tokenizer.batch_decode(input_ids))
        written = tokenizer(next(replies), padding=True, padding_side="right", return_tensors="pt").input_ids
        return torch.cat([input_ids, written], dim=1)

    monkeypatch.setattr(Qwen3ForCausalLM, "generate", generate)
    small = {"max_steps": 1, "num_generations": 3, "per_device_train_batch_size": 3, "logging_steps": 1}
    config = trl.GRPOConfig
    monkeypatch.setattr(
        trl, "GRPOConfig", lambda *out, **given: config(*out, **given | small, use_cpu=True, bf16=False)
    )
    names, before = {}, held(airline)
    exec(example("GRPOTrainer", airline).replace("Qwen/Qwen3-0.6B", "agent"), names)

    assert '"name": "cancel_reservation"' in prompts[0][0] and "Cancel reservation M20IZO" in prompts[0][0]
    assert [prompt.count(CANCELLED) for prompt in prompts[1]] == [2, 0, 1]
    assert "the simulator is unsure" in prompts[1][2] and "the episode is over" in prompts[1][2]
    logged = names["trainer"].state.log_history[0]
    assert (logged["rewards/Simulator/mean"], logged["grad_norm"] > 0) == (0.5, True)  # of 1, 0 and none
    assert held(airline) == before


def test_any_tools_name_and_schema_reach_the_agent_and_come_back_as_they_were():
    properties = {
        "from": {"type": "string", "description": "Sender.\nReturns: nothing"},
        "x-ids": {"type": "array", "items": {"type": "integer"}},
        "self": True,
    }
    tools = [{"name": "reset", "parameters": {"properties": properties, "required": ["from"]}}, {"name": "list-all"}]
    with serving(Scripted(history), defaults=EpisodeOptions(domain="mcp", tools=tools)) as http:
        environment = environment_factory(http.url)()
        assert get_json_schema(getattr(environment, "list-all"))["function"]["name"] == "list-all"
        assert get_json_schema(environment.tool_reset)["function"]["parameters"] == {
            "type": "object",
            "properties": {
                "from_": {"type": "string", "description": "Sender. Returns nothing"},
                "x_ids": {"type": "array", "description": 'x-ids {"items": {"type": "integer"}}'},
                "self_": {"description": "self"},
            },
            "required": ["from_"],
        }
        environment.reset(prompt=[])
        called = json.loads(asyncio.run(environment.tool_reset(from_="a", x_ids=[1], other=2)))
        assert called == {"name": "reset", "arguments": {"from": "a", "x-ids": [1], "other": 2}}
        assert asyncio.run(environment.get_reward()) is None


def test_a_simulator_without_tools_takes_text():
    with serving(Scripted(history), defaults=EpisodeOptions(domain="terminal")) as http:
        environment = environment_factory(http.url)()
        environment.reset()
        assert get_json_schema(environment.act)["function"]["parameters"]["required"] == ["action"]
        assert json.loads(asyncio.run(environment.act(action="ls")))[0]["keystrokes"] == "ls\n"
