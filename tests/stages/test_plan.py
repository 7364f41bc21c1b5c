"""The preflight: problems, warnings, epochs, hours and disk."""

import pytest
from typer.testing import CliRunner

from nextstate.cli.main import app
from nextstate.data.preparation import run as preparation
from nextstate.errors import UserError
from nextstate.runs.plan import preflight
from nextstate.runs.recipe import load_recipe
from tests.runs import metrics, small_recipe, small_settings, train_alone


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.sources=nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("gspo.reward=nowhere.py:score", "cannot load nowhere.py:score"),
        ("data.pools.rl=0", "the rl pool is empty"),
        ("gspo.domains=web", "the rl pool has no web"),
        ("gspo.weights.terminal=0", "gives 0 to every domain"),
        ("plan.memory_gib=0.01", "does not fit"),
    ],
)
def test_a_problem_is_shown_and_fails_only_the_check(corpus, setting, message):
    words = ["plan", "smoke", *(f"--set={each}" for each in small_settings(corpus, setting))]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert (result.exit_code, message in result.stdout) == (0, True)
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, [*words, "--check"], catch_exceptions=False)


def test_many_epochs_and_a_short_max_tokens_are_warned_of(corpus):
    assert preflight(small_recipe(corpus, "data.max_tokens=2000"))["warnings"] == []
    short, long = preflight(small_recipe(corpus, "data.max_tokens=60", "cpt.steps=1000"))["warnings"]
    assert "data.max_tokens=60 keeps only" in short
    assert "passes over its data" in long


def test_a_sample_of_large_sources_gives_about_the_same_epochs(corpus, monkeypatch):
    whole = preflight(small_recipe(corpus))["stages"]
    monkeypatch.setattr(preparation, "_SAMPLE_PART", 5000)
    monkeypatch.setattr(preparation, "_SAMPLE_BYTES", corpus.stat().st_size // 2)
    sampled = preflight(small_recipe(corpus))["stages"]
    assert sampled["sft"]["epochs"] != whole["sft"]["epochs"]
    assert sampled["sft"]["epochs"] == pytest.approx(whole["sft"]["epochs"], rel=0.3)


def test_hours_and_disk_follow_a_trial_run(corpus, tmp_path):
    train_alone(small_recipe(corpus), tmp_path, ["cpt"])
    seconds = sorted(line["seconds"] for line in metrics(tmp_path, "cpt"))
    larger = ["cpt.steps=3600", "cpt.batch_tokens=1000", "plan.ranks=2", f"plan.measured={tmp_path}"]
    stages = preflight(small_recipe(corpus, *larger, "plan.tokens_per_second.sft=10"))["stages"]
    assert stages["cpt"]["hours"] == pytest.approx(sum(seconds[1:3]) / 2 * 4 / 2)
    assert stages["sft"]["gpu_hours"] == pytest.approx(stages["sft"]["tokens"] / 10 / 3600, rel=0.01)
    assert stages["gspo"]["hours"] is None
    stored = next(tmp_path.glob("cpt/checkpoints/*/rank-*")).stat().st_size
    assert stages["cpt"]["checkpoint_gib"] * 2**30 == pytest.approx(stored, rel=0.1)
    assert "cpt.steps was 4" in preflight(small_recipe(corpus, *larger), tmp_path)["problems"][0]


def test_the_manuals_cluster_example_warns_on_small_logs(shared_data):
    logs = shared_data / "corpora/tools-tau-bench.jsonl.gz"
    result = preflight(load_recipe(["35b-a3b"], [f"data.sources={logs}", "cpt={steps=100, batch_tokens=524288}"]))
    assert result["stages"]["cpt"]["epochs"] > 50
    assert any(line.startswith("cpt makes") for line in result["warnings"])


def test_a_gpu_recipe_has_memory_and_hours_for_every_part_and_they_follow_its_hardware():
    def planned(*settings):
        result = preflight(load_recipe(["35b-a3b"], ["data.sources=hf://datasets/not/downloaded", *settings]))
        return result["stages"] | {name: result[name] for name in ("rollouts", "evaluation")}, result

    parts, result = planned()
    assert all(0 < each["memory_gib"] <= 79 and each["hours"] > 0 for each in parts.values())
    assert parts["evaluation"]["answer_tokens"] == parts["rollouts"]["answer_tokens"] == 16_384
    assert "trajectories of 32,768 tokens" in result["assumed"]
    # A token takes 6 x 2.44 billion in the layers, half of 6 x 0.51 in the head, and 8.1 to attend to 16K others.
    assert parts["cpt"]["gpu_hours"] == pytest.approx(5000 * 4_194_304 * 24.7e9 / 185e12 / 3600, rel=0.1)

    other, result = planned("plan.tflops=370", "plan.stage_ranks.eval=1", "eval.max_new_tokens=8000")
    assert other["sft"]["hours"] == pytest.approx(parts["sft"]["hours"] / 2)
    assert other["evaluation"]["hours"] > 20 * parts["evaluation"]["hours"]
    assert any("cuts off answers that GSPO rewards" in line for line in result["warnings"])
    assert any("eval.urls" in line for line in planned("plan.memory_gib=70")[1]["warnings"])
