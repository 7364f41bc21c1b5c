import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from typer.testing import CliRunner

import nextstate
from nextstate.agents.arena import Arena, tally
from nextstate.agents.drills import fresh_policy
from nextstate.agents.grpo import train
from nextstate.agents.policy import Policy
from nextstate.agents.settings import FRESH, AgentSettings
from nextstate.agents.tasks import Check, Task, terminal_tasks
from nextstate.agents.transfer import starting_agent, train_agent
from nextstate.cli.main import app
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories, write_trajectories
from nextstate.envs.policy import WORDS
from nextstate.errors import UserError
from tests.agents.shell import answer, shell_simulator
from tests.runs import metrics

MANUAL = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
GONE = Check(action="cat oak.txt", contains="No such file")
TASKS = [
    Task(goal="Delete oak.txt", setup=[f"echo {word} > oak.txt"], checks=[GONE], turns=2, solution=["rm oak.txt"])
    for word in WORDS[:200]
]
SMALL = AgentSettings(steps=4, prompts=2, max_action_tokens=8, checkpoint_every=2)

pytestmark = pytest.mark.usefixtures("terminal")


@pytest.fixture(scope="module")
def drilled(tmp_path_factory):
    return starting_agent(FRESH, TASKS, AgentSettings(drill_steps=60), tmp_path_factory.mktemp("agent") / "start")


def test_an_agent_trained_in_the_simulator_does_better_in_the_real_terminal(drilled, tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n".join(task.model_dump_json() for task in TASKS))
    settings = SMALL.model_copy(update={"steps": 12, "learning_rate": 3e-3, "test_tasks": 24})
    simulator, out = shell_simulator(), tmp_path / "run"
    report = train_agent(simulator, str(drilled), tmp_path / "tasks.jsonl", settings, out)
    assert report["gain"]["interval"][0] > 0
    assert report["gain"]["success"] == pytest.approx(report["after"]["success"] - report["before"]["success"])
    assert (report["training"]["episodes"], report["training"]["solutions_accepted"]) == (12 * 16, 50)
    assert (report["training"]["idle_tried"], report["training"]["idle_accepted"]) == (50, 0)
    tested = list(read_trajectories(out / "after.jsonl"))
    assert not any(each.simulated for each in tested)
    assert {each.id for each in tested} <= {task.id for task in TASKS if task.held_out}

    asked = len(simulator.predictor.questions)
    assert train_agent(simulator, str(drilled), tmp_path / "tasks.jsonl", settings, out) == report
    assert {len(each.trajectory.turns) for each in simulator.predictor.questions[asked:]} == {1, 2, 3}  # probes
    with pytest.raises(UserError, match="trained_in was 'scripted', not 'real'"):
        train_agent(None, str(drilled), tmp_path / "tasks.jsonl", settings, out)


def test_a_files_name_is_the_same_tokens_wherever_the_fresh_agent_meets_it():
    renderer = fresh_policy(terminal_tasks(200), 0).renderer
    name = renderer.encode("tiger.md")
    for text in ("Copy the only file to tiger.md", "ls\ntiger.md\n~$", "mv tiger.md owl.txt", "cat: tiger.md: No such"):
        tokens = renderer.encode(text)
        assert any(tokens[start : start + len(name)] == name for start in range(len(tokens))), text


def test_drills_that_were_begun_go_on_with_their_own_tokenizer(tmp_path):
    begun = fresh_policy(terminal_tasks(20), 0)
    begun.save(tmp_path / "start-drills" / "initial")
    resumed = Policy.load(starting_agent(FRESH, TASKS, AgentSettings(drill_steps=1), tmp_path / "start"))
    assert resumed.renderer.tokenizer.get_vocab() == begun.renderer.tokenizer.get_vocab()
    assert resumed.renderer.tokenizer.get_vocab() != fresh_policy(TASKS, 0).renderer.tokenizer.get_vocab()


def test_transcripts_are_the_chat_template_with_only_the_agents_tokens_marked(drilled):
    policy, simulator = Policy.load(drilled), shell_simulator()
    rollouts = Arena(simulator, 0, 8).play(policy, TASKS[:1] * 16, "a")
    assert sum(len(each.trajectory.turns) == 1 for each in simulator.predictor.questions) == 1
    rollout = next(each for each in rollouts if len(each.trajectory.turns) == 4 and not each.cut_off)
    tokens, own = rollout.transcript.tokens, rollout.transcript.own
    first, second = rollout.trajectory.turns[1:3]
    typed = [json.loads(turn.action)[0]["keystrokes"].strip() + "<|end|>" for turn in (first, second)]
    assert policy.renderer.decode([token for token, mine in zip(tokens, own, strict=True) if mine]) == "".join(typed)
    chat = f"<|user|>Delete oak.txt<|assistant|>{typed[0]}<|user|>{first.observation}<|assistant|>{typed[1]}"
    assert policy.renderer.decode(tokens).endswith(chat)
    assert policy.renderer.observation("<|end|>").count(policy.renderer.tokenizer.eos_token_id) == 0


def test_a_reply_that_is_cut_off_is_not_run(drilled):
    policy = Policy.load(drilled)
    for limit, policy.context in [(1, 1000), (8, 10)]:
        rollouts = Arena(shell_simulator(), 0, limit).play(policy, TASKS[:4], "a")
        assert tally(rollouts)["cut_off"] == 4
        assert all(turn.tags != ["agent"] for each in rollouts for turn in each.trajectory.turns)


def test_failed_simulations_are_counted_and_teach_nothing(drilled, tmp_path, caplog):
    """Every episode that the simulator finishes is solved, so only a failure scored as 0 could give a gradient."""
    flawed = shell_simulator(lambda history: None if '"ls' in history.turns[-1].action else "No such file")
    train(Policy.load(drilled), Arena(flawed, 0, 8), TASKS, SMALL.model_copy(update={"steps": 1}), tmp_path)
    (step,) = metrics(tmp_path, "")
    assert 0 < step["failed"] == step["episodes"] - step["solved"] < step["episodes"]
    assert (step["reward"], step["grad_norm"]) == (1, 0)
    assert step["action_tokens"] <= 2 * 8
    assert "completion" not in caplog.text  # TRL would print each failed episode whole

    with pytest.raises(UserError, match=r"every episode of 3 updates.*no observation"):
        train(Policy.load(drilled), Arena(shell_simulator(lambda _: None)), TASKS, SMALL, tmp_path / "dead")


def test_resumed_equals_unbroken(drilled, tmp_path):
    def stopping(history):
        if len(metrics(tmp_path / "b", "")) == 3:
            raise InterruptedError
        return answer(history)

    unbroken, resumed = Policy.load(drilled), Policy.load(drilled)
    train(unbroken, Arena(shell_simulator(), 0, 8), TASKS, SMALL, tmp_path / "a")
    with pytest.raises(InterruptedError):
        train(Policy.load(drilled), Arena(shell_simulator(stopping), 0, 8), TASKS, SMALL, tmp_path / "b")
    simulator = shell_simulator()
    train(resumed, Arena(simulator, 0, 8), TASKS, SMALL, tmp_path / "b")
    assert sum(len(each.trajectory.turns) == 1 for each in simulator.predictor.questions) == 2 * SMALL.prompts
    assert metrics(tmp_path / "a", "") == metrics(tmp_path / "b", "")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


def test_lora_changes_only_linear_layers_resumes_and_saves_an_adapter_that_gives_the_merged_model(drilled, tmp_path):
    def stopping(history):
        if len(metrics(tmp_path / "b", "")) == 2:
            raise InterruptedError
        return answer(history)

    settings = SMALL.model_copy(update={"lora_rank": 2, "steps": 3, "kl": 0.01})
    start, unbroken, resumed = (Policy.load(drilled) for _ in range(3))
    train(unbroken, Arena(shell_simulator(), 0, 8), TASKS, settings, tmp_path / "a")
    with pytest.raises(InterruptedError):
        train(Policy.load(drilled), Arena(shell_simulator(stopping), 0, 8), TASKS, settings, tmp_path / "b")
    train(resumed, Arena(shell_simulator(), 0, 8), TASKS, settings, tmp_path / "b")
    unbroken.save(tmp_path / "model")
    trained = Policy.load(tmp_path / "model").model.state_dict()
    torch.testing.assert_close(resumed.model.state_dict(), trained)
    for name, before in start.model.state_dict().items():
        change = torch.atleast_2d(trained[name] - before)
        assert torch.linalg.matrix_rank(change, atol=1e-6) == (2 if "_proj" in name else 0), name
    adapted = PeftModel.from_pretrained(start.model, tmp_path / "a" / "adapter")
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), trained)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


COMMANDS = "".join(blocks("bash")).splitlines()
(FROM_LOGS,) = [line for line in COMMANDS if "--logs" in line]


@pytest.mark.parametrize("line", [line for line in COMMANDS if line != FROM_LOGS])
def test_the_manuals_commands(line, base_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base_run / "sft" / "model", "runs/quickstart")
    Path("tasks.jsonl").write_text(blocks("json")[0])
    brief = "steps=1 prompts=1 group=2 drill_steps=1 test_tasks=2 max_action_tokens=4 max_new_tokens=12"
    words = shlex.split(line)[1:] + [f"--set={each}" for each in brief.split()]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert "real gain" in result.output
    out = Path(words[words.index("--out") + 1])
    report = json.loads((out / "report.json").read_text())
    assert (report["trained_in"], report["training"]["episodes"]) == (words[1], 2)
    assert ("after_simulated" in report) == (words[1] != "real")
    assert Policy.load(out).model.config.model_type.startswith("qwen" if "--agent" in words else "llama")


def test_the_manuals_python_and_settings(monkeypatch):
    monkeypatch.setattr(nextstate, "Simulator", lambda _, simulator=shell_simulator(): simulator)  # noqa: B008
    names = {}
    exec(blocks("python")[0], names)
    assert (names["terminated"], names["reward"]) == (True, 0)
    assert all(f"`{key}`" in MANUAL for key in AgentSettings.model_fields.keys() - {"version"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "step=3"], "step: unknown key. The keys are"),
        (["--set", "faults=2"], "faults: Input should be less"),
        (["--agent", "nothing"], "nothing is not a model folder"),
        (["--tasks", "tasks.jsonl"], "no task to test on"),
        (["--out", "."], "holds other files"),
    ],
)
def test_mistakes_are_explained(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tasks.jsonl").write_text(blocks("json")[0].splitlines()[0])
    with pytest.raises(UserError, match=message):
        CliRunner().invoke(app, ["train-agent", "real", "--out", "run", *words], catch_exceptions=False)


def test_an_agent_trains_from_logs_alone_and_unsure_episodes_earn_nothing(drilled, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    look = Turn(action='{"name": "get_order", "arguments": {"id": "A1"}}', observation='{"id": "A1", "paid": true}')
    monkeypatch.chdir(tmp_path)
    write_trajectories(Path("logs/a.jsonl"), [Trajectory(id=str(n), domain="shop", turns=[look]) for n in range(3)])
    unlogged = {"action": look.action.replace("A1", "B7"), "contains": "B7"}
    task = {"version": 1, "domain": "shop", "turns": 1, "checks": [unlogged]}
    rows = [task | {"goal": f"Delete oak{n}.txt", "split": ("train", "test")[n % 2]} for n in range(4)]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def train(name, *flags):
        words = shlex.split(FROM_LOGS)[1:]  # of a flag that is given again, the last counts
        words += ["--agent", drilled, "--set", "steps=1", "--set", "prompts=1", "--set", "group=2", *flags]
        result = CliRunner().invoke(app, [*map(str, words), "--out", str(tmp_path / name)])
        assert "Not checked in reality" in result.output, result.output
        return json.loads((tmp_path / name / "report.json").read_text())

    guessing, strict = train("guessing", "--min-confidence", 0), train("strict", "--set", "lora_rank=2")
    assert (guessing["checked_in_reality"], "after" in guessing) == (False, False)
    assert (guessing["training"]["solved"], guessing["training"]["failed"]) == (2, 0)
    assert Path("strict/adapter/adapter_model.safetensors").exists()
    assert (strict["training"]["solved"], strict["training"]["failed"]) == (0, 2)
