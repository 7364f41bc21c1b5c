import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nextstate.cli.main import app
from nextstate.runs.recipe import load_recipe
from nextstate.settings import STAGES
from tests import tiny
from tests.runs import metrics, small_settings

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def succeed(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def overlays(settings):
    return [word for setting in settings for word in ("--set", setting)]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_smoke_runs_outside_the_checkout(origin, corpus, tmp_path, need_program):
    source, settings = f"git+{ROOT.as_uri()}", small_settings(corpus)
    if origin == "wheel":
        succeed("-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source distribution
        source, settings = next(tmp_path.glob("*.whl")), []
    else:
        need_program("git")
    succeed("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", source)
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in succeed("-c", "import nextstate.runs.recipe as r; print(r.SHIPPED)", **elsewhere).stdout
    command = [tmp_path / "site/bin/nextstate", "run", "smoke", "--out", "run", *overlays(settings)]
    succeed(*command, **elsewhere)

    run, recipe = tmp_path / "run", load_recipe([tmp_path / "run/recipe.toml"])
    assert json.loads((run / "report.json").read_text())
    assert "<html" in (run / "report.html").read_text()
    for stage in STAGES:
        assert [line["step"] for line in metrics(run, stage)] == list(range(1, getattr(recipe, stage).steps + 1))
        assert tiny.load_oracle(run / stage / "model").generation_config.eos_token_id == [0]
    if origin == "wheel":
        assert metrics(run, "cpt")[-1]["loss"] < 0.85 * metrics(run, "cpt")[0]["loss"]
        assert succeed(*command, **elsewhere).stderr.count("already finished") == 3


def test_torchrun_trains_a_stage(corpus, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    settings = overlays(small_settings(corpus, "parallel.expert=2"))
    succeed(
        *launch,
        "--local-addr=127.0.0.1",
        "-m",
        "nextstate",
        "train",
        "smoke",
        "--stage=cpt",
        "--out",
        tmp_path,
        *settings,
    )
    assert [line["step"] for line in metrics(tmp_path, "cpt")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "smok", "--out", "run"], "smok is neither a file nor a shipped recipe"),
        (["train", "smoke", "--stage", "cpt", "--out", "run", "--set", "cpt.step=1"], "cpt.step: unknown key"),
        (["prepare", "smoke", "--out", "run", "--set", "data.sources=nothing.jsonl"], "nothing.jsonl"),
        (["simulate", "runs/none"], "runs/none is not a model folder"),
    ],
)
def test_a_mistake_gets_a_short_message(arguments, message, tmp_path):
    result = python("-m", "nextstate", *arguments, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_help_loads_no_torch():
    assert "torch" not in succeed("-c", "import sys, nextstate.cli.main; print(*sys.modules)").stdout.split()


def test_plan_prints_json_and_a_verdict():
    planned = json.loads(CliRunner().invoke(app, ["plan", "35b-a3b", "--json"]).stdout)
    assert (planned["parameters"], planned["active_parameters"] // 10**9) == (34_660_610_688, 3)
    assert "does not fit" in CliRunner().invoke(app, ["plan", "35b-a3b", "--set", "plan.ranks=8"]).stdout


@pytest.mark.parametrize(("arguments", "status", "said"), [(["--help"], 0, "Usage"), (["inspect", "nonesuch"], 1, "")])
def test_a_rank_keeps_its_status_and_output_whatever_happens_while_python_finalises(arguments, status, said):
    """The abort stands for one of gloo's threads, which causes it only now and then."""
    program = """
import os
from nextstate.cli.main import main
class Late:
    def __del__(self, abort=os.abort):
        abort()
late = Late()
main()
"""
    result = python("-c", program, *arguments, env=os.environ | {"RANK": "0"})
    assert result.returncode == status
    assert said in result.stdout
