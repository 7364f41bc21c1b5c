"""A remote world model, a judge and a teacher, against llama.cpp's server with SmolLM2-135M-Instruct."""

import json

import pytest

from benchmarks.llama_cpp import llama_server
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.endpoint.client import Endpoint
from nextstate.evaluation.results import predict_and_judge
from nextstate.inference.opening import open_generator
from nextstate.inference.world_model import PromptedModel, Query
from nextstate.runs.gguf_export import export_gguf
from nextstate.scoring.llm_judge import LlmJudge
from nextstate.scoring.rubric import DIMENSIONS
from tests.runs import metrics, small_recipe, train_alone

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url(need_program, tmp_path_factory):
    need_program("llama-server")
    agreement = export_gguf(MODEL, weights := tmp_path_factory.mktemp("llama") / "model.gguf", "q8_0")
    assert agreement.tokens and not agreement.differing_tokens
    with llama_server(
        weights, "--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--n-predict", "56"
    ) as server:
        yield server.url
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
