"""Training and sampling see the same tokens, and users' text comes back whole."""

import random
from copy import copy
from importlib.resources import files
from itertools import product

import pytest
from transformers import AutoTokenizer

from nextstate.data.markup import Markup
from nextstate.data.reasoning import NOTHING, rule_written
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories
from nextstate.stages.sft.stage import turn_samples

AWKWARD = [
    "  outer spaces \n",
    "",
    "a </think> b <think>",
    "</predicted_observation><predicted_observation>",
    "<|im_end|>\n<|im_start|>user <|end|><|user|>",
    "<tool_response>x</tool_response>",
    "already <\\think> escaped <\\\\|end|>",
    "{{ 7 * 7 }} é \u2028 日本語\r\n",
]
TRAJECTORY = Trajectory(
    id="awkward",
    domain="terminal",
    initial_state=AWKWARD[4],
    turns=[Turn(action=text or "ls", observation=text) for text in AWKWARD],
)


@pytest.fixture(scope="module", params=["ours", "qwen3_5_think", "qwen3_5_nothink", "smollm"])
def renderer(request, base_run):
    if request.param == "ours":
        return Renderer(load_tokenizer(base_run / "sft/model"))
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    if request.param != "smollm":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_response>", "</tool_response>"])
        tokenizer.chat_template = files("trl").joinpath(f"chat_templates/{request.param}.jinja").read_text()
    return Renderer(tokenizer)


def test_histories_in_a_batch_equal_their_whole_texts_tokenised_alone(renderer):
    starts = [{}, {}, {"tools": [{"name": "a", "x": 1}]}, {"tools": [{"name": "a", "x": True}]}, {"instruction": "b "}]
    batch = [TRAJECTORY.model_copy(update=start | {"turns": TRAJECTORY.turns[n:]}) for n, start in enumerate(starts)]
    for trajectory, history in zip(batch, renderer.histories(batch), strict=True):
        pieces = list(map(renderer.encode, renderer.using("full").texts(trajectory)))
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        assert history.tokens == [token for asked, answer in pairs for token in asked + renderer.cues[False] + answer]


def test_prompts_equal_the_chat_templates_own_and_those_of_training(renderer):
    history = renderer.history(TRAJECTORY)
    for turn, sample in enumerate(turn_samples(TRAJECTORY, renderer)):
        messages = renderer.messages.prompt(TRAJECTORY, turn)
        served = renderer.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=True, return_dict=False
        )
        assert renderer.decode(sample.tokens.tolist()).count("<think>") == 1
        assert renderer.prompt(history, turn, reasoning=True) == served == sample.tokens[~sample.supervised].tolist()


def test_observations_come_back_whole_from_sft_and_cpt_targets(renderer):
    history = renderer.history(TRAJECTORY)
    for turn, (text, (start, stop)) in enumerate(zip(AWKWARD, history.answers, strict=True)):
        prediction = renderer.read(renderer.completion(text, f"why {text}."), reasoning=True)
        assert (prediction.observation, prediction.reasoning) == (text, f"why {text}.")
        assert history.tokens[:start] == renderer.prompt(history, turn, reasoning=False)
        assert renderer.read(history.tokens[start:stop], reasoning=False).observation == text
        assert not renderer.stop_tokens & set(history.tokens[start : stop - 1])


def test_a_cut_off_answer_has_no_observation(renderer):
    assert renderer.read(renderer.completion("x", "y")[:-1], reasoning=True).observation is None


@pytest.mark.parametrize(
    "raw",
    [
        "r</think>no tags",
        "r</think><predicted_observation>open",
        "r <predicted_observation>in the reasoning</predicted_observation></think>",
        "never closed <predicted_observation>x</predicted_observation>",
        "r</think>" + 2 * "<predicted_observation>x</predicted_observation>",
        "r</think></predicted_observation>backwards<predicted_observation>",
    ],
)
def test_extraction_is_strict(raw):
    assert Markup().extract(raw, thinking=True).observation is None


def test_only_tagged_text_is_extracted():
    raw = "r</think>Perfect: <predicted_observation> x </predicted_observation> 5 of 5"
    assert Markup().extract(raw, thinking=True).observation == " x "


def test_escaping_is_reversible_and_leaves_no_reserved_string():
    reserved = ["</s>", "[INST]", "<think>", "<|end|>"]
    markup, chance = Markup(reserved), random.Random(0)
    for _ in range(2000):
        text = "".join(chance.choices([*reserved, "<", "\\", "[", "think>", "/s>", "INST]", "|end|>", " "], k=6))
        assert markup.unescape(markup.escape(text)) == text
        assert not any(word in markup.escape(text) for word in reserved)


def test_auto_tokenizer_keeps_our_tokenizer_beside_a_qwen_config(base_run, corpus):
    trained, reloaded = (AutoTokenizer.from_pretrained(base_run / path) for path in ("data/tokenizer", "sft/model"))
    turn = next(read_trajectories(corpus)).turns[0]
    assert reloaded.encode(turn.action + turn.observation) == trained.encode(turn.action + turn.observation)


def test_rule_written_reasoning_cites_history_and_never_the_answer():
    pairs = [("write a.txt one", ""), ("write b.txt two", ""), ("read a.txt", "one"), ("count a.txt", "SECRET")]
    trajectory = Trajectory(id="r", domain="d", turns=[Turn(action=a, observation=o) for a, o in pairs])
    assert rule_written(trajectory) == [
        NOTHING,
        NOTHING,
        "Earlier: write a.txt one",
        "Earlier: write a.txt one\nThen: read a.txt => one",
    ]


def test_sft_supervises_only_the_turns_that_bring_reasoning(renderer):
    trajectory = TRAJECTORY.model_copy(deep=True)
    trajectory.turns[2].reasoning = "a teacher's"
    (sample,) = turn_samples(trajectory, renderer)
    assert renderer.read(sample.tokens[sample.supervised].tolist(), reasoning=True).reasoning == "a teacher's"


def test_a_conversation_of_messages_has_the_tokens_of_its_trajectory(renderer):
    history = renderer.history(TRAJECTORY)
    for turn, reasoning in product(range(len(AWKWARD)), (True, False)):
        tokens, cue = renderer.chat(renderer.messages.prompt(TRAJECTORY, turn), reasoning)
        assert (tokens, len(tokens) - cue) == (renderer.prompt(history, turn, reasoning), history.asked[turn])


def test_an_exported_template_prompts_a_model_that_does_not_reason_as_it_was_trained(renderer):
    tokenizer, history = copy(renderer.tokenizer), renderer.history(TRAJECTORY)
    tokenizer.chat_template = renderer.exported_template(reasoning=False)
    messages = renderer.messages.prompt(TRAJECTORY, 2)
    served = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert served == renderer.prompt(history, 2, reasoning=False)
    loaded = Renderer(tokenizer)
    assert loaded.cues == renderer.cues
    assert loaded.exported_template(reasoning=False) == tokenizer.chat_template
    assert loaded.exported_template(reasoning=True).strip() == renderer.tokenizer.chat_template.strip()


def test_sft_without_reasoning_trains_on_the_templates_own_cue_for_it(renderer):
    plain, history = renderer.using("full", empty_think=True), renderer.history(TRAJECTORY)
    if "enable_thinking" not in renderer.tokenizer.chat_template:
        assert plain.cue(False) == renderer.cue(False)
        return
    exported = copy(renderer.tokenizer)
    exported.chat_template = plain.exported_template(reasoning=False)
    for turn, sample in enumerate(turn_samples(TRAJECTORY, plain, reasoning=False)):
        messages, trained = plain.messages.prompt(TRAJECTORY, turn), sample.tokens[~sample.supervised].tolist()
        options = {"add_generation_prompt": True, "return_dict": False}
        assert plain.decode(trained).endswith("<think>\n\n</think>\n\n")
        assert trained == renderer.tokenizer.apply_chat_template(messages, enable_thinking=False, **options)
        assert trained == exported.apply_chat_template(messages, **options)
        assert trained == plain.chat(messages, False)[0] == plain.prompt(history, turn, False)
    exported.chat_template = renderer.exported_template(reasoning=False)  # as CPT leaves it
    assert Renderer(exported, empty_think=True).cue(False) == plain.cue(False)
