"""SFT by rejection sampling."""

import json
import os
import re
import shutil
import signal
from collections import Counter

import pytest
from typer.testing import CliRunner

from nextstate.cli.main import app
from nextstate.data.prompting import Prompting
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, write_trajectories
from nextstate.engine.stage import NextToken
from nextstate.errors import Interrupted, UserError
from nextstate.stages.sft import teacher as teacher_module
from tests.chat_server import ChatServer, Raw, completion, quotation, tagged, verdict
from tests.ranks import on_ranks
from tests.runs import metrics, small_recipe, small_settings, train_alone, train_stages

VERBS = ("add", "get", "drop")
ALL_FOR_SFT = ["data.pools={cpt=0, sft=1, rl=0, test=0}", "data.max_tokens=2000", "sft.batch_trajectories=6"]


@pytest.fixture
def data(tmp_path):
    """An environment that answers in capitals: four episodes of one domain, and two of another."""
    trajectories = []
    for number, word in enumerate(["apple", "bread", "cheese", "dates", "euro", "franc"]):
        turns = [Turn(action=f"{verb} {word}", observation=f"{verb} {word}".upper()) for verb in VERBS]
        trajectories.append(Trajectory(id=word, domain="shop" if number < 4 else "bank", turns=turns))
    write_trajectories(tmp_path / "data.jsonl", trajectories)
    return tmp_path / "data.jsonl"


def asked(request):
    return request["messages"][-1]["content"]


def perfect(request):
    return f"It shouts. {tagged(asked(request).upper())}"


def settings_for(teacher, *more):
    return [*ALL_FOR_SFT, "sft.steps=1", f"sft.teacher.url={teacher.url}", "sft.teacher.model=t", *more]


def retention(run):
    return json.loads((run / "sft/teacher/retention.json").read_text())


@pytest.fixture
def targets(monkeypatch):
    """Given a run, the prompt and the target of every sample that SFT trained on."""
    seen, real = [], NextToken.__init__
    monkeypatch.setattr(NextToken, "__init__", lambda self, *given: (seen.extend(given[0]), real(self, *given))[1])

    def decoded(run):
        decode = load_tokenizer(run / "data/tokenizer").decode
        samples = [sample for tree in seen for sample in tree]
        return [(decode(each.tokens[~each.supervised]), decode(each.tokens[each.supervised])) for each in samples]

    return decoded


def test_kept_answers_that_lost_a_line_are_named_and_asked_for_again(data, tmp_path):
    with ChatServer(perfect) as teacher:
        recipe = small_recipe(data, *settings_for(teacher))
        run = train_alone(recipe, tmp_path / "run", ["sft"])
        (part,) = run.glob("sft/teacher/part-*")
        whole = part.read_text()
        part.write_text(whole.partition("\n")[2])
        shutil.rmtree(run / "sft/model")
        with pytest.raises(UserError, match=f"{part.name} is damaged"):
            train_alone(recipe, run, ["sft"])
        (run / "sft/teacher/retention.json").unlink()
        train_alone(recipe, run, ["sft"])
    assert part.read_text() == whole


def test_the_best_of_three_is_trained_on_and_every_other_fate_is_counted(data, tmp_path, targets, capsys):
    tries = Counter()

    def teach(request):
        action = asked(request)
        tries[action] += 1
        faults = {
            "add euro": Raw(400, "too long"),
            "get euro": completion("<think>and so", "length"),
            "drop euro": "I would rather not.",
            "add franc": tagged("ADD FRANC"),
            "get franc": f"Unsure. {tagged('poor')}",
            "drop franc": f"Unsure. {tagged('unjudgeable')}",
        }
        answers = [
            f"A guess. {tagged('fair')}",
            completion(tagged(f"best {action}"), reasoning_content="Because <|end|> of it."),
            f"<think>Hm.</think>{tagged('poor')}",
        ]
        return faults.get(action) or answers[tries[action] - 1]

    def mark(request):
        marks = {"best": 5, "fair": 4, "poor": 3}.get(quotation(request, "simulated observation").split()[0])
        return verdict(marks) if marks else "No idea."

    with ChatServer(teach) as teacher, ChatServer(mark) as judge:
        judging = f"judge.url={judge.url}", "judge.model=j", "sft.teacher.concurrency=1"
        run = train_alone(small_recipe(data, *settings_for(teacher, *judging)), tmp_path / "run", ["sft"])
    assert (len(tries), set(tries.values())) == (18, {3})
    for request in teacher.requests:
        assert asked(request).upper() not in json.dumps(request)
        assert "must reason first" in request["messages"][0]["content"]

    fates = ["the teacher failed", "cut off", "no tagged observation", "no reasoning", "below the threshold"]
    assert retention(run)["domains"] == {
        "bank": {"turns": 6, "kept": 0, "dropped": dict.fromkeys([*fates, "the judge failed"], 1)},
        "shop": {"turns": 12, "kept": 12, "dropped": {}},
    }
    assert re.search(r"all +18 +12 \(67%\)", capsys.readouterr().out)
    assert len(set(targets(run))) == 12
    for prompt, target in targets(run):
        action = prompt.rpartition("<|user|>")[2].partition("<|assistant|>")[0]
        assert target == f"Because <\\|end|> of it.</think>{tagged(f'best {action}')}<|end|>"
        assert "best" not in prompt  # the history is the real one


def test_a_restart_pays_nothing_twice_even_if_the_teacher_has_moved(data, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_module, "_TRAJECTORIES_A_PART", 2)
    answered, run = [], tmp_path / "run"

    def dying(request):
        return Raw(503) if len(answered) == 25 else (answered.append(request), perfect(request))[1]

    with ChatServer(dying) as teacher, pytest.raises(UserError, match=r"the teacher at .* does not answer"):
        train_alone(small_recipe(data, *settings_for(teacher, "sft.teacher.concurrency=1")), run, ["sft"])
    with ChatServer(perfect) as teacher:
        sets = [word for each in small_settings(data, *settings_for(teacher)) for word in ("--set", each)]
        CliRunner().invoke(app, ["prepare", "smoke", "--out", str(run), "--teach", *sets], catch_exceptions=False)
        assert len(teacher.requests) == 54 - 25
        train_alone(small_recipe(data, *settings_for(teacher, "sft.teacher.threshold=100")), run, ["sft"])
        assert len(teacher.requests) == 54 - 25
    assert retention(run)["overall"] == {"turns": 18, "kept": 18, "dropped": {}}


def test_slurms_warning_stops_the_asking_after_a_part(data, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_module, "_TRAJECTORIES_A_PART", 2)
    teacher = ChatServer(lambda request: (os.kill(os.getpid(), signal.SIGUSR1), perfect(request))[1])
    with teacher, pytest.raises(Interrupted, match="the teacher's answers are saved so far"):
        train_alone(small_recipe(data, *settings_for(teacher)), tmp_path / "run", ["sft"])
    assert (len(teacher.requests), len(list(tmp_path.glob("run/sft/teacher/part-*")))) == (18, 1)


def test_a_teacher_that_gives_nothing_stops_the_run_and_is_asked_again(data, tmp_path, targets, capsys):
    with ChatServer(lambda _: Raw(400, "context too small")) as teacher:
        recipe = small_recipe(data, *settings_for(teacher, "sft.teacher.turns=1", "sft.reasoning=false"))
        with pytest.raises(UserError, match="no answer of the teacher was kept"):
            train_alone(recipe, tmp_path / "run", ["sft"])
        assert "failed 6 times: HTTP 400: context too small" in capsys.readouterr().out
        teacher.answer = perfect
        run = train_alone(recipe, tmp_path / "run", ["sft"])
    assert len(targets(run)) == 6
    assert not any("think" in prompt + target or "shouts" in target for prompt, target in targets(run))
    assert not Prompting.read(run / "sft/model").reasoning


def test_a_mended_judge_is_asked_again_and_more_trajectories_keep_the_answers_so_far(data, tmp_path):
    def teach(count):
        sets = settings_for(teacher, f"judge.url={judge.url}", "judge.model=j", f"sft.teacher.trajectories={count}")
        sets = [word for each in small_settings(data, *sets) for word in ("--set", each)]
        return CliRunner().invoke(app, ["prepare", "smoke", "--out", str(tmp_path / "run"), "--teach", *sets])

    with ChatServer(perfect) as teacher, ChatServer(lambda _: completion("Hmm")) as judge:
        failed = teach(2)
        assert isinstance(failed.exception, UserError) and "no readable verdict" in failed.output
        judge.answer = lambda _: completion(verdict(5))
        assert teach(2).exit_code == 0
        shutil.rmtree(tmp_path / "run/sft/teacher/cache")  # as a local teacher has none
        for count, asked in [(3, 27), (1, 27)]:
            assert teach(count).exit_code == 0
            assert (len(teacher.requests), retention(tmp_path / "run")["overall"]["kept"]) == (asked, 3 * count)


def test_a_model_teaches_itself_on_any_number_of_ranks_as_its_folder_would(corpus, base_run, tmp_path):
    def recipe(teacher, *more):
        teaching = f"sft.teacher={{model='{teacher}', threshold=10, max_new_tokens=40, trajectories=3}}"
        return small_recipe(corpus, f"model.init={base_run}", teaching, "sft.steps=2", *more)

    alone = train_alone(recipe("self"), tmp_path / "alone", ["sft"])
    folder = train_alone(recipe(base_run), tmp_path / "folder", ["sft"])
    on_ranks(2, train_stages, recipe("self", "parallel.expert=2"), tmp_path / "ranks", ["sft"])
    assert retention(alone)["overall"]["kept"] > 0
    for other in (folder, tmp_path / "ranks"):
        part = "sft/teacher/part-000000.jsonl"
        assert (other / part).read_text() == (alone / part).read_text()
        losses = [[line["loss"] for line in metrics(run, "sft")] for run in (other, alone)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
