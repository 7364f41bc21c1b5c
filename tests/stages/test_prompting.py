"""How each stage's folder says that its model is to be prompted."""

from importlib.resources import files

from nextstate.data.prompting import Prompting
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine.engine import Engine
from nextstate.inference.opening import open_generator
from nextstate.model.weights import Initial
from nextstate.settings import STAGES
from nextstate.stages.sampling import EngineGenerator
from tests import tiny
from tests.runs import small_recipe, train_alone

EMPTY = "<think>\n\n</think>\n\n"


def test_without_reasoning_qwens_template_trains_and_serves_its_own_cue(corpus, base_run, tmp_path, monkeypatch):
    tokenizer = load_tokenizer(base_run / "sft/model")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = files("trl").joinpath("chat_templates/qwen3_5_think.jinja").read_text()
    start = tmp_path / "start"
    model = tiny.tiny_model(tiny.DENSE.for_tokens(len(tokenizer)))
    Initial(model.config, 0).write(start, model.shapes, quiet=True)
    tokenizer.save_pretrained(start)

    prompts, batches, generate = [], Engine.micro_batches, EngineGenerator.generate

    def trained(engine, trees):
        prompts.extend(each.tokens[: each.supervised.argmax()] for tree in trees for each in tree)
        return batches(engine, trees)

    def sampled(generator, requests):
        prompts.extend(request.tokens for request in requests)
        return generate(generator, requests)

    monkeypatch.setattr(Engine, "micro_batches", trained)
    monkeypatch.setattr(EngineGenerator, "generate", sampled)
    settings = [f"model.init={start}", "sft.reasoning=false", "data.max_tokens=200", "gspo.prompts=1"]
    recipe = small_recipe(corpus, *settings, *(f"{stage}.steps=1" for stage in STAGES))
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "ls"}]
    for stage in STAGES:
        prompts.clear()
        folder, expected = train_alone(recipe, tmp_path / "run", [stage]) / stage / "model", stage != "cpt"
        assert {tokenizer.decode(prompt).endswith(EMPTY) for prompt in prompts} == {expected}, stage
        served = load_tokenizer(folder).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert served.endswith("assistant\n" + EMPTY * expected)
        with open_generator(folder) as generator:
            assert generator.renderer.decode(generator.renderer.chat(messages, False)[0]) == served


def test_no_answer_is_cut_shorter_than_gspo_trained(corpus, tmp_path):
    recipe = small_recipe(corpus, "gspo.max_new_tokens=16384", "sft.steps=1")
    folder = train_alone(recipe, tmp_path, ["sft"]) / "sft/model"
    assert Prompting.read(folder).answer_tokens == 16_384
    with open_generator(folder) as generator:
        assert generator.max_new_tokens == 16_384
