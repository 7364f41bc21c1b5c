"""The job files, as shipped, on a real Slurm with one node. Its three GPUs are fake, so the ranks run on the CPU."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from nextstate.errors import UserError
from nextstate.runs.job import lay_out
from nextstate.runs.recipe import load_recipe
from tests.conftest import _unavailable
from tests.runs import metrics, small_recipe, small_settings, train_alone
from tests.slurm.cluster import PROGRAMS, one_node, wait_for

SLURM = Path(__file__).parents[2] / "slurm"
ONE_NODE = ["--nodes=1", "--gpus-per-node=2"]


@pytest.fixture(scope="module")
def cluster(need_program):
    need_program(*PROGRAMS)
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        _unavailable("a private Slurm needs root and a network namespace")
    with one_node() as cluster:
        yield cluster


def overlay(corpus, *more):
    return [word for setting in small_settings(corpus, *more) for word in ("--set", setting)]


def logs(folder):
    return "\n".join(f"{path.name}:\n{path.read_text()}" for path in sorted(folder.glob("*.log")))


def steps_logged(out, stage):
    path = out / stage / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def test_the_chain_survives_a_warning_signal(cluster, corpus, tmp_path):
    out = tmp_path / "a run"
    settings = ["cpt.steps=100", "cpt.checkpoint_every=200", "sft.steps=1", "gspo.steps=1", "eval.max_new_tokens=4"]
    settings_of_ranks = ["parallel.expert=2", "plan.stage_ranks.eval=2"]
    arguments = ["smoke", *overlay(corpus, *settings, *settings_of_ranks), f"--out={out}"]
    printed = cluster.run(SLURM / "chain.sh", *arguments, "--shards", 2, "--train", " ".join(ONE_NODE)).stdout
    jobs = dict(line.split() for line in printed.splitlines())
    assert list(jobs) == ["prepare", "merge", "cpt", "sft", "gspo", "evaluate"]

    # What --signal=B:USR1 sends, at the worst time: the ranks have started, and have no handler yet.
    wait_for(
        lambda: f"{jobs['cpt']}.0" in cluster.run("squeue", "--steps", "--format=%i").stdout or not cluster.queue()
    )
    cluster.run("scancel", "--batch", "--signal=USR1", jobs["cpt"])
    wait_for(lambda: not cluster.queue())

    ended = {name: (job["JobState"], job["Restarts"]) for name in jobs if (job := cluster.job(jobs[name]))}
    assert ended == {name: ("COMPLETED", str(int(name == "cpt"))) for name in jobs}, logs(out / "slurm")
    assert "cpt: resuming after step" in logs(out / "slurm")
    assert "2 x cpu" in logs(out / "slurm")
    assert "Traceback" not in logs(out / "slurm")
    for stage, steps in (("cpt", 100), ("sft", 1), ("gspo", 1)):
        assert [line["step"] for line in metrics(out, stage)] == list(range(1, steps + 1))
    assert (out / "report.html").is_file()
    assert cluster.job(jobs["evaluate"])["TresPerNode"].endswith("gpu:2")
    shutil.copytree(out / "data", tmp_path / "unbroken/data")
    unbroken = train_alone(small_recipe(corpus, *settings), tmp_path / "unbroken", ["cpt"])
    for got, wanted in zip(metrics(out, "cpt"), metrics(unbroken, "cpt"), strict=True):
        assert got["loss"] == pytest.approx(wanted["loss"], rel=1e-2)


def test_preemption_saves_and_requeues_and_scancel_only_saves(cluster, corpus, tmp_path):
    arguments = ["smoke", *overlay(corpus, "cpt.steps=1000000", "cpt.checkpoint_every=1000000"), "--out", tmp_path]
    submit = ["sbatch", "--parsable", f"--output={tmp_path}/%j.log", f"--export=ALL,NEXTSTATE_SLURM={SLURM}"]
    job = cluster.run(*submit, *ONE_NODE, SLURM / "cpt.sbatch", *arguments).stdout.strip()

    def saved():
        return [int(path.name.removeprefix("step-")) for path in (tmp_path / "cpt/checkpoints").glob("step-*")]

    wait_for(lambda: steps_logged(tmp_path, "cpt") or not cluster.queue())
    cluster.run(*submit, "--partition=urgent", "--exclusive", "--wrap=true")
    wait_for(lambda: cluster.job(job)["Restarts"] == "1" or not cluster.queue())
    wait_for(lambda: cluster.job(job)["JobState"] != "COMPLETING")
    assert saved(), logs(tmp_path)
    (first,) = saved()

    wait_for(lambda: steps_logged(tmp_path, "cpt") > first or not cluster.queue())
    cluster.run("scancel", job)
    wait_for(lambda: cluster.job(job)["JobState"] not in ("RUNNING", "COMPLETING"))
    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("CANCELLED", "1"), logs(tmp_path)
    second = max(saved())
    assert second > first, logs(tmp_path)
    assert [line["step"] for line in metrics(tmp_path, "cpt")] == list(range(1, second + 1))


def submit_gspo(cluster, corpus, base_run, out, *settings):
    """The recipe alone decides the job's size."""
    served = [f"model.init={base_run}", "cpt.steps=0", "sft.steps=0", "gspo.server={kind='nextstate', count=1}"]
    arguments = ["smoke", *overlay(corpus, *served, *settings), "--out", out, "--only=gspo", "--no-plan"]
    return cluster.run(SLURM / "chain.sh", *arguments).stdout.split()[1]


def test_gspo_runs_with_the_rollout_server_and_the_judge_that_its_job_starts(cluster, corpus, base_run, tmp_path):
    judge = f"judge.command=python {shlex.quote(str(Path(__file__).with_name('judge.py')))}"
    settings = ["judge={model='j', gpus=1}", judge, "gspo.staleness=1", "gspo.server.transfer=direct"]
    job = submit_gspo(cluster, corpus, base_run, tmp_path, *settings)
    wait_for(lambda: not cluster.queue())
    assert (cluster.job(job)["JobState"], cluster.job(job)["TresPerNode"][-5:]) == ("COMPLETED", "gpu:3"), logs(
        tmp_path / "slurm"
    )
    lines = metrics(tmp_path, "gspo")
    assert [(line["step"], line["ranks"], line["rollout_servers"]) for line in lines] == [
        (n, 1, 1) for n in (1, 2, 3, 4)
    ]
    assert max(line["staleness"] for line in lines) == 1
    assert lines[0]["judge_tokens"] > 0 == lines[0]["judge_failures"]
    for url in re.findall(r"Starting the \w+ server (\S+)", logs(tmp_path / "slurm")):
        assert cluster.run("curl", f"{url}/health", check=False).returncode == 7  # nothing listens any more


def test_a_server_that_cannot_start_fails_the_job_with_its_own_words(cluster, corpus, base_run, tmp_path):
    job = submit_gspo(cluster, corpus, base_run, tmp_path, 'gspo.server.command=echo "no room for $MODEL"; exit 3')
    wait_for(lambda: not cluster.queue())
    said = (tmp_path / f"slurm/gspo-{job}.log").read_text()
    assert cluster.job(job)["JobState"] == "FAILED"
    assert f"no room for {base_run}/sft/model" in said
    assert "stopped before it was ready" in said


def test_a_failed_job_cancels_the_rest_of_the_chain(cluster, tmp_path):
    printed = cluster.run(
        SLURM / "chain.sh", "nonesuch", "--no-plan", "--out", tmp_path, "--shards=1", "--train", " ".join(ONE_NODE)
    )
    wait_for(lambda: not cluster.queue())
    states = [cluster.job(line.split()[1])["JobState"] for line in printed.stdout.splitlines()]
    assert states == ["FAILED", *["CANCELLED"] * 5]
    assert "nonesuch is neither a file nor a shipped recipe" in logs(tmp_path / "slurm")


def test_a_refused_job_leaves_no_half_chain(cluster, tmp_path):
    options = ["--all=--hold", "--train", " ".join(ONE_NODE), "--gspo", "--partition=nonesuch"]
    done = cluster.run(SLURM / "chain.sh", "smoke", "--no-plan", "--out", tmp_path, *options, check=False)
    assert done.returncode == 1
    assert "refused the gspo job" in done.stderr
    assert not cluster.queue()


def dry_run(*arguments):
    return subprocess.run([SLURM / "chain.sh", *map(str, arguments), "--dry-run"], capture_output=True, text=True)


def test_a_dry_run_plans_for_the_gpus_that_are_asked_for_and_writes_nothing(corpus, tmp_path):
    arguments = [
        "smoke",
        *overlay(corpus, "parallel.expert=4"),
        "--out",
        tmp_path / "run",
        "--train",
        "-N2 --gres=gpu:a:2",
    ]
    done = dry_run(*arguments)
    assert done.returncode == 0, done.stderr
    assert "Each of 4 x cpu" in done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["sbatch"] * 6
    assert "--dependency=afterok:CPT_JOB" in done.stdout
    assert not list(tmp_path.iterdir())
    done = dry_run(*arguments, "--gspo", "--nodes 3")
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs a multiple of 4 ranks, and this run has 6" in done.stderr


def test_the_jobs_ask_for_the_gpus_of_their_recipe(tmp_path):
    commands = dry_run("35b-a3b", "--set", "judge.model=j", "--no-plan", "--out", tmp_path, "--sft", "--nodes=4").stdout
    asked = {
        name: int(nodes) for name, nodes in re.findall(r"nextstate-(\w+) .*--nodes=(\d+) --gpus-per-node=8", commands)
    }
    assert {name: asked[name] for name in ("cpt", "sft", "gspo")} == {"cpt": 8, "sft": 4, "gspo": 8 + 4 + 1}


@pytest.mark.parametrize(
    ("recipe", "settings", "trainers"),
    [
        ("397b-a17b", ["judge.model=j"], 512),
        ("35b-a3b", ["gspo.server={count=5, gpus=3}"], 64),
        ("35b-a3b", ["plan.ranks=4", "gspo.server={count=2, gpus=2}"], 4),
        ("35b-a3b", ["plan.ranks=4", "gspo.server={count=3, gpus=2}"], 4),
    ],
)
def test_every_process_of_a_job_has_gpus_of_its_own(recipe, settings, trainers):
    layout = lay_out(recipe := load_recipe([recipe], settings), "gspo")
    taken = [(node, gpu) for node in range(layout.training_nodes) for gpu in range(layout.ranks_per_node)]
    assert len(taken) == trainers
    for each in layout.servers:
        nodes, gpus = range(each.node, each.node + each.nodes), range(each.gpu, each.gpu + each.gpus // each.nodes)
        taken += [(node, gpu) for node in nodes for gpu in gpus]
    server = recipe.gspo.server
    assert len(set(taken)) == trainers + server.count * server.gpus + (8 if recipe.judge.model else 0)
    assert max(node for node, _ in taken) == layout.nodes - 1
    assert max(gpu for _, gpu in taken) < layout.gpus_per_node == 8
    assert lay_out(recipe, "gspo", 8, layout.nodes) == layout  # the running job finds the same
    with pytest.raises(UserError, match="leaves none"):
        lay_out(recipe, "gspo", 4, nodes=1)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["ful.toml"], "neither a file"), (["smoke", "--set", "cpt.stpes=1"], "unknown key")]
)
def test_a_mistake_submits_nothing(arguments, message, tmp_path):
    done = dry_run(*arguments, "--out", tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
