"""One study with every shipped overlay, on `smoke` cut short. Each must change what it names."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from nextstate.cli.main import app
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import Prompting
from nextstate.data.trajectory import read_trajectories, write_trajectories
from nextstate.errors import UserError
from nextstate.runs import ablation
from nextstate.runs.plan import plan
from nextstate.runs.recipe import load_recipe, shipped_names
from nextstate.scoring.reward import Rewards, reward
from nextstate.scoring.rubric import score
from nextstate.settings import STAGES
from tests.runs import metrics, small_settings

SHORT = ["gspo.steps=1", "gspo.prompts=12", "eval.trajectories=3", "eval.sampled_trajectories=2", "eval.samples=1"]
SHORT += ["eval.max_new_tokens=24", "cpt.steps=2"]
# Enough for tagged answers, so that GSPO has rewards to tell apart.
TAUGHT = ["sft.steps=60", "sft.learning_rate=1e-2", "sft.checkpoint_every=100"]
# These train SFT anew, and what they change shows without a model that has learned.
EARLY = ["no-cpt", "no-sft", "no-loss-mask", "no-reasoning", "dense"]
LATE = sorted({name.partition("/")[2] for name in shipped_names() if "/" in name} - {*EARLY})


def ablate(out, settings, overlays, seeds=1):
    arguments = ["ablate", "smoke", "--out", str(out), "--seeds", str(seeds)]
    arguments += [f"--set={each}" for each in settings] + [f"--ablation={each}" for each in overlays]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    folder, trajectories = tmp_path_factory.mktemp("study"), list(read_trajectories(corpus))
    for trajectory in trajectories[::3]:
        trajectory.domain = "swe"
    write_trajectories(folder / "data.jsonl", trajectories)
    settings = small_settings(folder / "data.jsonl", *SHORT)
    rewarded, training, start, train = defaultdict(list), [], Rewards.start, ablation.train_stage

    def recording(rewards, case, reference):
        rewarded[training[-1]].append((case, start(rewards, case, reference)().value))
        return start(rewards, case, reference)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rewards, "start", recording)
        patch.setattr(ablation, "train_stage", lambda *each: (training.append(each[2].path), train(*each)))
        ablate(folder / "early", settings, EARLY)
        printed = ablate(folder / "late", [*settings, *TAUGHT], LATE)

    def runs(name):
        return [folder / ("early" if name in EARLY else "late") / each / "seed-0" for each in (name, "baseline")]

    return SimpleNamespace(
        folder=folder, settings=settings, printed=printed, runs=runs, rewards=lambda name: rewarded[runs(name)[0]]
    )


def weights(run, stage):
    return (run / stage / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_is_left_out(study, stage):
    run, baseline = study.runs(f"no-{stage}")
    assert [each for each in STAGES if (run / each).exists()] == [each for each in STAGES if each != stage]
    assert (baseline / stage).exists()
    if stage == "cpt":
        assert metrics(run, "sft")[0]["loss"] > metrics(baseline, "sft")[0]["loss"]


def test_no_loss_mask(study):
    unmasked, masked = (Prepared(run / "data").manifest.account for run in study.runs("no-loss-mask"))
    assert unmasked.targets.total() == unmasked.categories.total() > masked.targets.total()
    assert len({weights(run, "cpt") for run in study.runs("no-loss-mask")}) == 2


def test_no_reasoning(study):
    runs = study.runs("no-reasoning")
    for stage in ("sft", "gspo"):
        assert [Prompting.read(run / stage / "model").reasoning for run in runs] == [False, True]
    assert metrics(runs[0], "sft")[0]["tokens"] < metrics(runs[1], "sft")[0]["tokens"]


def test_dense_has_no_experts_and_as_many_active_parameters(study):
    assert [b".experts." in weights(run, "gspo") for run in study.runs("dense")] == [False, True]
    dense, sparse = (plan(load_recipe(["quickstart", *more])) for more in (["ablations/dense"], []))
    assert dense["active_parameters"] == pytest.approx(sparse["active_parameters"], rel=0.15)  # but for the routers


def test_rubric_only_and_rule_only(study):
    def expected(case, weight):
        return reward(case, score(case.trajectory, case.turn, case.prediction), weight)

    for name, weight in {"baseline": 0.1, "rubric-only": 0, "rule-only": 1}.items():
        assert all(value == pytest.approx(expected(case, weight)) for case, value in study.rewards(name))
    assert (
        len({sum(value for _, value in study.rewards(name)) for name in ("baseline", "rubric-only", "rule-only")}) == 3
    )


@pytest.mark.parametrize(
    ("name", "levels"), [("reference-reward", {0, 11.25, 13.75, 22.5, 25}), ("real-or-simulated-reward", {0, 22.5, 25})]
)
def test_a_weaker_reward_has_few_levels_for_the_same_answers(study, name, levels):
    ours, theirs = study.rewards(name), study.rewards("baseline")
    assert [case.prediction for case, _ in ours] == [case.prediction for case, _ in theirs]
    assert {value for _, value in ours} <= levels
    assert not {value for _, value in theirs} <= levels
    assert name != "reference-reward" or any(value for _, value in ours)


def test_several_turns(study):
    several, one = (
        {(case.trajectory.id, case.turn) for case, _ in study.rewards(name)} for name in ("several-turns", "baseline")
    )
    assert len(several) == len(one) == len({name for name, _ in one}) == 12
    assert len({name for name, _ in several}) <= 6


def test_token_level(study):
    (token,), (sequence,) = (metrics(run, "gspo") for run in study.runs("token-level"))
    assert token["reward"] == sequence["reward"]
    assert token["ratio"] != pytest.approx(sequence["ratio"], abs=1e-6)
    assert token["clip_fraction"] < sequence["clip_fraction"]


def test_terminal_only_rl(study):
    domains = [{case.trajectory.domain for case, _ in study.rewards(name)} for name in ("terminal-only-rl", "baseline")]
    assert domains == [{"terminal"}, {"terminal", "swe"}]
    assert len(study.rewards("terminal-only-rl")) == len(study.rewards("baseline"))


def test_shared_stages_are_trained_once(study):
    shared = {name: [stage for stage in STAGES if (study.runs(name)[0] / stage).is_symlink()] for name in EARLY + LATE}
    expected = {"no-cpt": [], "no-loss-mask": [], "dense": [], "no-sft": ["cpt"], "no-reasoning": ["cpt"]}
    assert shared == expected | {name: ["cpt", "sft"] for name in LATE}


def test_the_table_and_the_figures_name_every_variant(study):
    report = json.loads((study.folder / "late/ablations.json").read_text())
    assert list(report["variants"]) == ["baseline", *LATE]
    baseline = report["variants"]["baseline"]["score"]
    for name in LATE:
        variant = report["variants"][name]
        assert variant["changes"]
        assert variant["score"]["change"]["mean"] == pytest.approx(
            variant["score"]["mean"] - baseline["mean"], abs=1e-9
        )
        assert study.printed.count(f"\n{name} ") == 3


def test_a_study_resumes_and_takes_more_seeds_and_a_users_overlay(study, tmp_path):
    out = study.folder / "early"
    (tmp_path / "faster.toml").write_text("[sft]\nlearning_rate = 0.03\n")
    before = (out / "baseline/seed-0/gspo/metrics.jsonl").stat().st_mtime_ns
    printed = ablate(out, study.settings, [tmp_path / "faster.toml"], seeds=2)
    report = json.loads((out / "ablations.json").read_text())
    assert (report["seeds"], report["variants"]["faster"]["changes"]) == ([0, 1], {"sft.learning_rate": 0.03})
    assert (out / "baseline/seed-0/gspo/metrics.jsonl").stat().st_mtime_ns == before
    assert weights(out / "faster/seed-1", "cpt") == weights(out / "baseline/seed-1", "cpt")
    assert weights(out / "baseline/seed-1", "cpt") != weights(out / "baseline/seed-0", "cpt")
    assert "cover 2 seeds" in printed


def test_an_overlay_that_would_change_nothing_is_not_run():
    assert list(ablation.variants(["smoke"], ["gspo.steps=0"], [])) == ["baseline", *sorted(EARLY)]
    with pytest.raises(UserError, match="dense changes nothing"):
        ablation.variants(["smollm2"], [], ["dense"])
    with pytest.raises(UserError, match=r"neither a file nor a shipped recipe \(ablations/dense"):
        ablation.variants(["smoke"], [], ["no-ctp"])
