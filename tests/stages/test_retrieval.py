import json
import re
from random import Random

import pytest
from typer.testing import CliRunner

import nextstate
from nextstate.cli.main import app
from nextstate.data.actions import tool_action
from nextstate.data.messages import LOGGED, Evidence, Shown
from nextstate.data.prepared import Prepared
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.engine.engine import Engine
from nextstate.grounding.answers import Grounding
from nextstate.grounding.grounded_model import held_out_shown
from nextstate.grounding.logs import Logs
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.runs.folder import RunFolder
from nextstate.runs.grounded import retrieval_for
from nextstate.runs.recipe import load_recipe
from nextstate.runs.sizing import DataSize, fit_to_data
from nextstate.stages.retrieval import RareValues
from nextstate.stages.sampling import EngineGenerator
from nextstate.stages.sft.stage import supervise_prompts, turn_samples

TINY = ["hidden_size=32", "num_hidden_layers=2", "num_experts=8", "num_experts_per_tok=2"]
SETTINGS = [*(f"model.shape.{each}" for each in TINY), "sizing.tokens=12000", "gspo.steps=1", "gspo.prompts=6"]
SETTINGS += ["validation.turns=4", "sft.validate_every=0.5", "grounding.renamed=0.5", "data.vocab_size=400"]


def episode(number):
    user, code = f"user{number:04}", Random(number).randrange(10**5, 10**6)
    turns = [
        Turn(action=tool_action("get_user", id=user), observation=json.dumps({"id": user, "since": "2024-05-15"})),
        Turn(action=tool_action("get_code", id=user), observation=f"The code of {user} is {code}"),
    ]
    return Trajectory(id=str(number), domain="mcp", task=f"help {user}", turns=turns)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run, what it printed, and the token sequences that it trained on or sampled from."""
    folder, seen = tmp_path_factory.mktemp("own"), {"sft": [], "gspo": []}
    write_trajectories(folder / "logs.jsonl", map(episode, range(80)))
    batches, generate = Engine.micro_batches, EngineGenerator.generate

    def noted_batches(engine, trees):
        seen["sft"] += [sample.tokens for tree in trees for sample in tree]
        return batches(engine, trees)

    def noted_requests(generator, requests):
        requests = list(requests)
        seen["gspo"] += [request.tokens for request in requests]
        return generate(generator, requests)

    flags = [word for each in [*SETTINGS, f"data.sources={folder / 'logs.jsonl'}"] for word in ("--set", each)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "micro_batches", noted_batches)
        patch.setattr(EngineGenerator, "generate", noted_requests)
        result = CliRunner().invoke(app, ["run", "own-logs", *flags, "--out", str(folder / "run")])
    assert result.exit_code == 0, result.output
    (folder / "logs.jsonl").unlink()
    return folder / "run", result.output, seen


def test_the_recipe_sizes_itself_and_its_run_carries_all_its_logs(trained):
    run, said, _ = trained
    assert re.search(r"Chosen for .*sft\.steps=\d+.*grounding\.log_tokens=\d+", said)
    assert json.loads((run / "gspo/model/confidence.json").read_text())["familiar"] == ["get_code", "get_user"]
    held_out = Prepared(run / "data").pool("test")[0].turns[0]
    with nextstate.Simulator(run) as simulator:
        found = simulator.episode().predict(held_out.action)
        assert (found.observation, found.source, simulator.logs.episodes) == (held_out.observation, "recorded", 80)
    with nextstate.Simulator(run, logs=[]) as simulator:
        assert simulator.logs is None
    assert CliRunner().invoke(app, ["run", str(run / "recipe.toml"), "--out", str(run)]).exit_code == 0


@pytest.mark.parametrize("stage", ["sft", "gspo"])
def test_logged_turns_follow_the_last_action_alone_and_come_from_other_training_tasks(trained, stage):
    run, _, seen = trained
    data, renderer = Prepared(run / "data"), open_generator(run).renderer
    held_out = {each.task.split()[1] for pool in ("test", "validation") for each in data.pool(pool)}
    texts = [renderer.decode(list(tokens)) for tokens in seen[stage]]
    assert {text.count(LOGGED) for text in texts} - {0} == {1}
    for text in texts:
        history, _, rest = text.partition(LOGGED)
        shown = set(re.findall(r"user\d{4}", rest.rpartition("</observation>")[0]))
        assert not shown & (held_out | set(re.findall(r"user\d{4}", history)))
    assert stage == "gspo" or 0.05 < sum(LOGGED not in text for text in texts) / len(texts) < 0.4


def test_a_model_in_use_gets_the_tokens_that_it_was_trained_on(trained):
    run, data = trained[0], Prepared(trained[0] / "data")
    recipe = fit_to_data(load_recipe([run / "recipe.toml"]), data)
    model, trajectory = PromptedModel(open_generator(run)), data.pool("sft")[0]
    renderer = model.generator.renderer
    shown = retrieval_for(recipe, RunFolder(run), data).shown(trajectory, 1, renderer)
    logged = held_out_shown(Grounding(Logs.load(run / "grounding/training")), trajectory, 1)
    (messages,) = model.prompts([Query(trajectory, 1, logged=logged)])
    tokens, cue = renderer.chat(messages, False)
    history = renderer.history(trajectory)
    assert shown and tokens == renderer.prompt(history, 1, False, shown)
    assert len(tokens) - cue == history.asked[1]  # so the cached state serves the next turn


def test_the_run_chooses_how_firmly_its_model_keeps_to_a_draft_and_an_instruction_frees_it(trained):
    model, trajectory = PromptedModel(open_generator(trained[0])), episode(3)
    assert model.draft_bonus > 0
    query = Query(trajectory, 1, logged=Shown("Nothing <|end|> like the truth"), draft_bonus=50)
    assert model.submit(query).result().observation == query.logged.draft
    trajectory.turns[1].instruction = "Time out."
    assert model.submit(query).result().observation != query.logged.draft


@pytest.mark.parametrize("logged", ["", LOGGED + "an earlier turn"], ids=["alone", "with logged turns"])
def test_learning_the_prompts_makes_a_target_of_each_action_once(trained, logged):
    renderer, trajectory = Renderer(load_tokenizer(trained[0] / "data/tokenizer"), "compact"), episode(3)
    samples = turn_samples(trajectory, renderer, reasoning=False, logged=[logged] * 2)
    supervise_prompts(samples, trajectory, renderer, reasoning=False)
    learned = [renderer.decode(sample.tokens[sample.supervised].tolist()) for sample in samples]
    for text, own, other in zip(learned, trajectory.turns, trajectory.turns[::-1], strict=True):
        assert text.count(own.action + logged) == text.count(own.observation) == 1
        assert other.action not in text and other.observation not in text


def test_renaming_replaces_rare_values_consistently_and_keeps_the_rest():
    source, other = episode(3), episode(4).turns[1]
    turns = [Evidence("4", 1, other.action, other.observation), Evidence("3", 0, "user0003", "")]
    copy, (_, renamed) = RareValues(map(episode, range(40))).renamed(
        source, [None, Shown("user0003", turns)], Random(0)
    )
    shown, same = renamed.turns
    user = json.loads(copy.turns[0].action)["arguments"]["id"]
    assert user != "user0003" and re.fullmatch(r"[a-z]{4}\d{4}", user) and same.action == renamed.draft == user
    assert json.loads(copy.turns[0].observation) == {"id": user, "since": "2024-05-15"}
    assert re.fullmatch(rf"The code of {user} is [1-9]\d{{5}}", copy.turns[1].observation)
    assert copy.turns[1].observation[-6:] != source.turns[1].observation[-6:]
    assert json.loads(shown.action)["arguments"]["id"] == shown.observation.split()[3] not in (user, "user0004")


def test_long_turns_get_room_for_their_answers_and_few_steps_of_gspo():
    def sized(turn_tokens):
        size = DataSize(0, 0, {"sft": {"mcp": 100}, "rl": {"mcp": 10}}, 3000, turn_tokens, 1000, 0)
        return size.sized(load_recipe(["own-logs"])).gspo

    short, long = sized(100), sized(1600)
    assert (short.max_new_tokens, long.max_new_tokens) == (400, 2400)
    assert short.max_steps > long.max_steps == 1
