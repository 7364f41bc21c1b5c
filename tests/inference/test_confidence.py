import math
from dataclasses import replace
from random import Random

import pytest
import torch

from nextstate.data.trajectory import Trajectory, Turn
from nextstate.evaluation.results import TurnResult
from nextstate.inference.calibration import Calibration, Likelihood
from nextstate.inference.world_model import Answer, Query
from nextstate.model.completion import LOOP_TOKENS, Completion, Request
from nextstate.model.sampler import Sampler
from nextstate.runs.grounded import leading_domains
from nextstate.scoring.rubric import DIMENSIONS
from tests import tiny


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_a_samples_log_probs_are_those_of_the_full_pass(temperature):
    model = tiny.tiny_model().requires_grad_(False)
    prompt = [5, 6, 7, 8] * 6  # a repeating prompt, so that drafts are verified too
    requests = [Request(prompt, 40, temperature, seed=seed, scored=True) for seed in range(3)]
    for done in Sampler(model, ()).generate(requests):
        expected = model.logprobs([prompt + done.tokens])[0][-len(done.tokens) :].detach()
        torch.testing.assert_close(torch.tensor(done.logprobs), expected, atol=1e-4, rtol=0)


def test_a_loop_ends_early_unless_it_copies_the_prompt():
    def length(text, prompt=(1,)):
        row = Completion(0, Request(list(prompt), len(text), stop_loops=True))
        for token in text:
            row.take(token, 0.0, ())
        return len(row.tokens)

    loop = [*range(100, 140), *list(range(17)) * 60]
    assert LOOP_TOKENS + 40 <= length(loop) < LOOP_TOKENS + 40 + 32
    assert length(loop, prompt=loop) == len(loop)
    assert length(counting := [token for number in range(300) for token in (number, 7, 8)]) == len(counting)


def test_calibration_corrects_an_overconfident_model_and_caps_unfamiliar_actions(tmp_path):
    random, rows = Random(0), []
    for _ in range(3000):
        logit = random.gauss(2, 3)
        right = random.random() < 1 / (1 + math.exp(-(logit / 2 - 1)))
        rows.append(("ls", "a", Likelihood(-math.log1p(math.exp(-logit)), 5), right))
    Calibration.fit(["ls -l"] * 3 + ["secret"], rows).write(tmp_path)
    fitted, sure = Calibration.read(tmp_path), Likelihood(-math.log1p(math.exp(-6)), 5)
    assert fitted.familiar == ["ls"]
    assert fitted.confidence("ls a", "a", sure) == pytest.approx(1 / (1 + math.exp(-2)), abs=0.03)
    assert fitted.confidence("tar x", "a", sure) == fitted.confidence("ls", '{"a": [', sure) == 0.1
    assert Calibration.fit([], []).weights == Calibration().weights
    assert Calibration().confidence("tar x", "a", sure) == pytest.approx(math.exp(sure.logprob))


def test_a_cue_longer_than_a_pass_is_read_whole():
    model, (prompt,) = tiny.tiny_model().requires_grad_(False), tiny.random_tokens(100)
    (pieces,), (whole,) = (
        Sampler(model, (), max_prefill=most).generate([Request(prompt, 5, cue=40)]) for most in (32, 200)
    )
    assert (pieces.tokens, pieces.snapshot.length) == (whole.tokens, 60)


def test_the_model_leads_only_in_domains_where_it_clearly_beats_the_logs():
    def result(domain, episode, mark, usable=True):
        trajectory = Trajectory(id=f"{domain}-{episode}", domain=domain, turns=[Turn(action="a", observation="b")])
        answer = Answer("b", likelihood=Likelihood(-1.0, 1)) if usable else Answer(None)
        return TurnResult(Query(trajectory, 0), answer, dict.fromkeys(DIMENSIONS, mark))

    marks = {"web": [5, 4, 5], "search": [2, 1, 2], "swe": [5, 1, 4], "android": [5]}
    ours = [result(domain, *each) for domain, own in marks.items() for each in enumerate(own)]
    ours += [result("web", episode, 1, usable=False) for episode in (3, 4)]
    logs = [replace(each, scores=dict.fromkeys(DIMENSIONS, 3)) for each in ours]
    assert leading_domains(ours, logs) == ["web"]
