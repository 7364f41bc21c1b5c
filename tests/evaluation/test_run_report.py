import json
import random
import shutil

import pytest

from nextstate.data.prepared import Prepared
from nextstate.errors import UserError
from nextstate.evaluation.page import charts, read_metrics
from nextstate.evaluation.settings import EvalSettings
from nextstate.inference.world_model import Answer
from nextstate.runs.report import evaluate_run

SETTINGS = EvalSettings(trajectories=12, sampled_trajectories=10, samples=2, max_new_tokens=50, log_turns=0)


class Stages:
    """CPT never answers, SFT misses stateful turns and a fifth of its samples, and GSPO is always right."""

    def __init__(self):
        self.calls = []

    def __call__(self, folder):
        self.name = folder.parent.name
        return self

    def predict(self, queries, temperature=0.0, max_new_tokens=None):
        self.calls.append((self.name, temperature, max_new_tokens, [query.seed for query in queries]))
        for index, query in reversed(list(enumerate(queries))):
            turn = query.trajectory.turns[query.turn]
            slips = "stateful" in turn.tags or random.Random(query.seed).random() < 0.2 * temperature
            answers = {"cpt": None, "sft": "wrong" if slips else turn.observation, "gspo": turn.observation}
            yield index, Answer(answers[self.name])


@pytest.fixture
def run(tmp_path, prepared_data):
    shutil.copytree(prepared_data, tmp_path / "data")
    for stage in ("cpt", "sft", "gspo"):
        (tmp_path / stage / "model").mkdir(parents=True)
        (tmp_path / stage / "model" / "config.json").write_text("{}")
        lines = [json.dumps({"step": step, "loss": 3 / step, "reward/format": 4}) for step in range(1, 9)]
        (tmp_path / stage / "metrics.jsonl").write_text("\n".join(lines))
    return tmp_path


def test_every_stage_stands_beside_the_baselines(run, capsys):
    stages = Stages()
    evaluate_run(run, SETTINGS, 0, stages)
    report = json.loads((run / "report.json").read_text())
    cpt, sft, gspo = report["stages"].values()
    assert (cpt["overall"], cpt["untagged"], gspo["overall"], gspo["exact"]) == (0, cpt["rows"], 100, 1)
    assert sft["tags"]["stateful"]["exact"] == 0
    assert sft["exact"] == pytest.approx(1 - sft["tags"]["stateful"]["rows"] / sft["rows"])
    repeat, nearest = report["baselines"].values()
    assert repeat["exact"] < 0.05 < 0.3 < nearest["exact"] < 0.7
    assert nearest["rows"] == gspo["rows"]

    assert report["sampled"]["reward"]["after"] == 25
    assert report["sampled"]["reward"]["intervals"]["gain"][0] > 0
    before, after = stages.calls[-2:]
    assert (before[:3], after[:3], before[3]) == (("sft", 1, 50), ("gspo", 1, 50), after[3])
    assert len(set(after[3])) == len(after[3]) == report["sampled"]["rows"]

    pools = [Prepared(run / "data").pool(name) for name in ("cpt", "sft", "rl")]
    trained = {turn.action for pool in pools for trajectory in pool for turn in trajectory.turns}
    shown = {example["action"] for example in report["examples"]["turns"]}
    assert shown
    assert not shown & trained
    assert "nearest training turn" in capsys.readouterr().out
    assert (run / "report.html").read_text().count("<polyline") == 6


def test_finished_work_is_reused_until_a_model_changes(run):
    first = evaluate_run(run, SETTINGS, 0, Stages())
    assert evaluate_run(run, SETTINGS, 0, lambda folder: pytest.fail("a model was loaded")) == first

    (run / "gspo" / "model" / "config.json").write_text('{"trained": "more"}')
    journal = run / "evaluation" / "cpt.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill leaves it
    stages = Stages()
    assert evaluate_run(run, SETTINGS, 0, stages) == first
    assert [call[0] for call in stages.calls] == ["cpt", "gspo", "gspo"]
    assert len(stages.calls[0][3]) == 1


def test_the_logs_alone_and_a_users_reward_stand_beside_the_stages(run, capsys):
    shutil.rmtree(run / "gspo")
    (run / "mine.py").write_text("def same(case):\n    return case.prediction == case.truth\n")
    settings, name = SETTINGS.model_copy(update={"log_turns": 300}), f"{run}/mine.py:same"
    report = evaluate_run(run, settings, 0, Stages(), [name])
    parts = report["grounding"]
    assert 300 <= parts["turns"] < 330
    assert parts["model_alone"] == report["stages"]["sft"]
    assert parts["logs_alone"]["overall"] > report["baselines"]["repeat the last observation"]["overall"]
    assert "model" not in parts["logs_alone"]["sources"]
    assert parts["model_alone"]["tags"]["stateful"]["exact"] == 0 < parts["both"]["tags"]["stateful"]["exact"]
    for summary in (*report["stages"].values(), *report["baselines"].values(), parts["both"]):
        assert summary["metrics"][name]["mean"] == pytest.approx(summary["exact"])
    assert report["lookup"]["score"]["after"] == pytest.approx(parts["model_alone"]["overall"])
    unseen = report["examples"]
    assert unseen["unseen"]["trivial"]["rows"] + unseen["unseen"]["nontrivial"]["rows"] == unseen["unseen_rows"]
    assert "the logs alone" in unseen["unseen_lookups"]
    assert report["verdict"] in capsys.readouterr().out

    (run / "grounding").mkdir()  # now the run carries logs, as one trained with grounding does
    for kept in ("logs", "training"):
        shutil.copytree(next((run / "evaluation").glob("logs-*")), run / "grounding" / kept)
    grounded = evaluate_run(run, SETTINGS, 0, Stages())
    assert grounded["verdict"].startswith("The model with its logs")
    assert grounded["lookup"]["score"]["after"] == pytest.approx(parts["both"]["overall"])


def test_stages_may_be_missing(run):
    shutil.rmtree(run / "sft")
    assert evaluate_run(run, SETTINGS, 0, Stages())["sampled"]["before"] == "cpt"
    shutil.rmtree(run / "cpt")
    assert evaluate_run(run, SETTINGS, 0, Stages())["sampled"] is None
    shutil.rmtree(run / "gspo")
    with pytest.raises(UserError, match="no finished stage"):
        evaluate_run(run, SETTINGS, 0, Stages())


def test_curves_survive_a_resume_a_nan_and_a_cut_line(tmp_path):
    lines = ['{"step": 1, "loss": 4}', '{"step": 2, "loss": 9}', '{"step": 2, "loss": 0}', '{"step": 3, "loss": NaN}']
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 4, "lo']))
    (chart,) = charts(read_metrics(tmp_path / "metrics.jsonl"))
    assert chart.lines[""].split()[1:] == ["0.0,0.0", "270.0,120.0"]
    assert [label for _, label in chart.ticks] == ["0", "1", "2", "3", "4"]
