import pytest

from nextstate.agents.tasks import Check, Task
from nextstate.data.prompting import Start
from nextstate.errors import UserError
from nextstate.frameworks.client import NoAnswer, ServedEpisode
from tests.scripted import Scripted
from tests.serving.servers import history, serving

TASK = Task(goal="Say b", domain="notes", setup=["a"], checks=[Check(action="?", output="a|b|?")], turns=1)


@pytest.fixture(scope="module")
def http():
    model = Scripted(lambda so_far: None if "fail" in history(so_far) else history(so_far), {"notes": Start()})
    with serving(model, key="secret") as client:
        yield client


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("NEXTSTATE_SERVE_API_KEY", "secret")


def test_a_task_is_set_up_limited_and_checked(http):
    for action, reward in {"b": 1, "c": 0}.items():
        episode = ServedEpisode(http.url, TASK)
        assert (episode.over, episode.step(action)["observation"], episode.over) == (False, f"a|{action}", True)
        assert (episode.reward(), [turn.action for turn in episode.turns]) == (reward, [action])


def test_no_answer_in_the_set_up_a_step_or_a_check_gives_no_reward(http):
    stepped = ServedEpisode(http.url, TASK)
    with pytest.raises(NoAnswer):
        stepped.step("fail")
    changes = [{"setup": ["fail"]}, {"checks": [Check(action="fail", output="")]}]
    for episode in (stepped, *(ServedEpisode(http.url, TASK.model_copy(update=each)) for each in changes)):
        assert (episode.reward(), episode.over, "no observation" in episode.failure) == (None, True, True)


def test_a_step_whose_reply_is_lost_is_taken_once(http, monkeypatch):
    episode = ServedEpisode(http.url, TASK)
    send = episode._opener.open

    def lose(*request, **options):
        monkeypatch.setattr(episode._opener, "open", send)
        send(*request, **options).close()
        raise ConnectionResetError

    monkeypatch.setattr(episode._opener, "open", lose)
    assert (episode.step("b")["observation"], episode.reward()) == ("a|b", 1)


def test_mistakes_say_what_to_do(http, monkeypatch):
    with pytest.raises(UserError, match="simulates notes, not terminal"):
        ServedEpisode(http.url, TASK.model_copy(update={"domain": "terminal"}))
    with pytest.raises(UserError, match="such as http://localhost:8000"):
        ServedEpisode("runs/mine")
    monkeypatch.delenv("NEXTSTATE_SERVE_API_KEY")
    with pytest.raises(UserError, match="Put it in NEXTSTATE_SERVE_API_KEY"):
        ServedEpisode(http.url)
