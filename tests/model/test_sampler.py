from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nextstate.model import drafting
from nextstate.model.cache_size import CacheCosts, Room
from nextstate.model.completion import Completion, Request, draw
from nextstate.model.decoding import DecodingBatch
from nextstate.model.fused import decoding_batch
from nextstate.model.guide import FORCING, Follower, Guide
from nextstate.model.loading import materialize, skeleton
from nextstate.model.sampler import Sampler
from nextstate.model.state import extend
from nextstate.model.weights import Initial
from tests import tiny


@pytest.fixture(scope="module")
def model():
    return tiny.tiny_model().requires_grad_(False)


def next_logprob(model, tokens, token):
    return model.logprobs([[*tokens, token]])[0][-1]


def test_cached_decoding_equals_the_full_pass_while_rows_join_and_leave(model):
    first, second, third, feed = tiny.random_tokens(70, 1, 9, 45)
    batch, rows = DecodingBatch(model), [list(first), list(first), list(second)]
    batch.join(extend(model, [None] * 3, rows))
    for step, token in enumerate(feed):
        if step == 5:
            batch.join(extend(model, [None], [third]))
            rows.append(list(third))
        if step in (9, 40):
            batch.keep(range(1, len(rows)))
            rows = rows[1:]
        tokens = [(token + row) % 320 for row in range(len(rows))]
        cached = batch.logits.log_softmax(-1)[range(len(rows)), tokens]
        rows = [[*row, token] for row, token in zip(rows, tokens, strict=True)]
        torch.testing.assert_close(cached, torch.stack([each[-1] for each in model.logprobs(rows)]), atol=1e-4, rtol=0)
        batch.step(torch.tensor(tokens))


def test_a_state_can_be_extended_forked_and_gone_back_to(model):
    start, one, two, other = tiny.random_tokens(20, 1, 66, 5)
    (state,) = extend(model, [None], [start])
    list(Sampler(model, ()).generate([Request(other, 6, state=state)]))  # must leave the state as it was
    left, right, fresh = extend(model, [state, state, None], [one, two, one])
    (deeper,) = extend(model, [left], [other])
    for got, tokens in [(left, start + one), (right, start + two), (fresh, one), (deeper, start + one + other)]:
        assert got.length == len(tokens)
        torch.testing.assert_close(got.logits.log_softmax(-1)[7], next_logprob(model, tokens, 7), atol=1e-4, rtol=0)


def sample(model, requests, stop=(), **limits):
    done = {completion.index: completion.tokens for completion in Sampler(model, stop, **limits).generate(requests)}
    return [done[index] for index in range(len(requests))]


@pytest.mark.parametrize("limits", [{}, {"max_rows": 4}, {"max_tokens": 50}, {"max_prefill": 12}, {"max_bytes": 1}])
def test_batching_changes_no_sample(model, limits):
    requests = [
        Request(prompt, 4 + 3 * seed, temperature, top_p, seed)
        for prompt in tiny.random_tokens(1, 65, 12)
        for seed, (temperature, top_p) in enumerate([(0, 1), (1, 1), (0.7, 0.9)])
    ]
    stop = range(0, 320, 12)
    together = sample(model, requests, stop, **limits)
    assert together == [sample(model, [request], stop)[0] for request in requests]
    assert any(tokens[-1] in stop for tokens in together)
    assert all(token not in stop for tokens in together for token in tokens[:-1])


def test_greedy_text_equals_transformers(model, tmp_path):
    (prompt,) = tiny.random_tokens(30)
    expected = tiny.load_oracle(tiny.save(model, tmp_path)).generate(torch.tensor([prompt]), max_new_tokens=12)
    assert sample(model, [Request(prompt, 12)]) == [expected[0, 30:].tolist()]


def test_a_group_reads_its_prompt_once_and_finished_rows_retire(model):
    sizes = []
    hook = model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    sample(model, [Request(tiny.random_tokens(50)[0], 2 if seed else 5, 1.0, seed=seed) for seed in range(8)])
    hook.remove()
    assert sizes[:5] == [50, 8, 1, 1, 1]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.6, 0.3]), (0.5, 1, [1 / 46, 36 / 46, 9 / 46]), (1, 0.8, [0, 2 / 3, 1 / 3])],
)
def test_draws_follow_the_distribution(temperature, top_p, expected):
    rows = [Completion(0, Request([0], 1, temperature, top_p, seed)) for seed in range(4000)]
    counts = Counter(draw(torch.tensor([0.1, 0.6, 0.3]).log().expand(4000, 3), rows).tolist())
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(expected, abs=0.025)


def test_a_snapshot_ends_before_the_cue_however_the_prompt_is_cut(model):
    (prompt,) = tiny.random_tokens(26)
    for max_prefill in (5, 12, 23, 25, 100):
        (done,) = Sampler(model, (), max_prefill=max_prefill).generate([Request(prompt, 4, cue=3)])
        assert done.snapshot.tokens.tolist() == prompt[:23]
        assert [done.tokens] == sample(model, [Request(prompt[23:], 4, state=done.snapshot)])


def test_any_part_of_a_trial_can_be_kept(model):
    first, second, *feeds = tiny.random_tokens(30, 2, 9, 70, 3)
    batch, rows = DecodingBatch(model), [list(first), list(first), list(second)]
    batch.join(extend(model, [None] * 3, rows))
    for feed, counts in zip(feeds, [(1, 9, 4), (70, 70, 70), (2, 1, 3)], strict=True):
        tried = [[(token + row) % 320 for token in feed] for row in range(3)]
        found = batch.trial(torch.tensor(tried)).log_softmax(-1)[:, :-1].gather(2, torch.tensor(tried)[:, 1:, None])
        full = model.logprobs([row + more for row, more in zip(rows, tried, strict=True)])
        torch.testing.assert_close(found[..., 0], torch.stack([x[1 - len(feed) :] for x in full]), atol=1e-4, rtol=0)
        batch.accept(counts)
        batch.step(torch.tensor([5, 5, 5]))
        rows = [[*row, *more[:count], 5] for row, more, count in zip(rows, tried, counts, strict=True)]
        expected = torch.stack([next_logprob(model, row, 7) for row in rows])
        torch.testing.assert_close(batch.logits.log_softmax(-1)[:, 7], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 3])
def test_drafts_save_passes_and_change_no_sample(model, monkeypatch, rows):
    settings = [(1, 0.9), (0, 1), (0.7, 1)][:rows]
    prompts = tiny.random_tokens(*range(10, 10 + rows))
    requests = [Request(prompt, 60, *each, len(prompt)) for prompt, each in zip(prompts, settings, strict=True)]
    monkeypatch.setattr(drafting, "LONGEST", 0)
    plain = dict(zip(map(len, prompts), sample(model, requests), strict=True))
    stop = {plain[10][50]} - set(plain[10][:50])
    expected = sample(model, requests, stop)

    def mostly_right(drafter, completion):
        truth = plain[drafter.known]
        return [token + (at % (drafter.known - 3) == 0) for at, token in enumerate(truth)][len(completion) :][:12]

    monkeypatch.setattr(drafting.Drafter, "__init__", lambda drafter, before: setattr(drafter, "known", len(before)))
    monkeypatch.setattr(drafting.Drafter, "draft", lambda *given: [token % 320 for token in mostly_right(*given)])
    passes = []
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        assert sample(model, requests, stop) == expected
    assert len(passes) < 20


@pytest.mark.parametrize("bonus", [1.5, 100])
def test_a_guided_sample_is_the_same_with_and_without_drafts(model, monkeypatch, bonus):
    *prompts, tokens = tiny.random_tokens(10, 12, 14, 40)
    guides = [Guide(tokens, bonus), Guide(tokens[:9], bonus), None]
    requests = [Request(prompt, 30, guide=guide) for prompt, guide in zip(prompts, guides, strict=True)]
    drafted = sample(model, requests)
    monkeypatch.setattr(drafting, "MOST_ROWS", 0)
    assert drafted == sample(model, requests)
    assert (drafted[0] == tokens[:30]) == (bonus == 100)
    assert drafted[2:] == sample(model, requests[2:])


def test_after_a_forced_start_one_of_the_allowed_tokens_follows_and_then_the_model_is_free(model, monkeypatch):
    prompt, start = tiny.random_tokens(10, 6)
    requests = [Request(prompt, 30, guide=Guide(start, FORCING, then=[7, 8]))]
    (drafted,) = sample(model, requests)
    monkeypatch.setattr(drafting, "MOST_ROWS", 0)
    assert [drafted] == sample(model, requests)
    assert drafted[:7] in ([*start, 7], [*start, 8])
    assert [drafted[7:]] == sample(model, [Request([*prompt, *drafted[:7]], 23)])


def test_a_completion_takes_its_guide_up_again_after_an_edit_and_never_goes_back():
    def ahead(*completion):
        return Follower(Guide([1, 2, 3, 4, 5, 6, 7, 8], 1)).ahead(completion, 2)

    assert ahead() == [1, 2]
    assert ahead(1, 2, 9) == ahead(1, 2, 9, 4) == []
    assert ahead(1, 2, 9, 4, 5) == ahead(1, 4, 5) == [6, 7]
    assert ahead(1, 2, 9, 9, 3, 4) == [5, 6]
    assert ahead(1, 2, 3, 4, 1, 2) == []


def test_a_draft_continues_the_longest_match():
    page, decoy = list(range(100, 200)), [*range(116, 120), 7, 7, 7]
    drafter = drafting.Drafter(np.array(page + decoy))
    assert drafter.draft([1, 100, 101]) == []
    assert drafter.draft([1, *page[:20]]) == page[20:52]
    assert drafter.draft([1, *page[:20], 9]) == []
    assert drafter.draft([1, *page[:20], 9, *page[30:32]]) == []
    copying = drafting.Drafter(np.array(page))
    assert copying.draft(page[:32]) == page[32:96]
    assert copying.draft([*page[:40], 9, *page[41:43]]) == page[43:47]


@pytest.mark.parametrize("sharded", [False, True])
def test_only_a_sharded_model_makes_a_pass_when_idle(model, monkeypatch, sharded):
    monkeypatch.setattr(model, "sharded", sharded)
    passes = []
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        idle = Sampler(model, ())
        idle.tick()
        idle.tick()
    assert len(passes) == 2 * sharded


def cache_of(batch):
    return [*batch._own.values(), *batch._shared.values(), *(each for pair in batch._memory.values() for each in pair)]


def test_the_cache_follows_free_memory_is_allocated_once_and_changes_no_sample(model, monkeypatch):
    prompts = tiny.random_tokens(*[40] * 24)
    requests = [Request(prompts[seed], 30, 1.0, seed=seed) for seed in range(24)]
    stop, costs = range(0, 320, 16), CacheCosts.of(model.config, torch.float32)
    expected = sample(model, requests, stop)
    monkeypatch.setattr("nextstate.model.sampler.decoding_batch", DecodingBatch)
    for rows in (4, 10):
        budget = costs.peak(Room(rows, 30 + drafting.LONGEST, rows, 50), 256)
        limited, stores, batches, done = Sampler(model, stop), {}, [], {}
        monkeypatch.setattr(
            "nextstate.model.sampler.free_bytes", lambda _, s=limited, b=budget: 2 * b - costs.cache(s._batch.room)
        )
        limited.reserves_answers = True  # as on a GPU
        for index, request in enumerate(requests):
            limited.add(request, index)
        while limited.busy:
            done |= {each.index: each.tokens for each in limited.tick()}
            cache = cache_of(limited._batch)
            assert sum(each.nbytes for each in cache) == costs.cache(limited._batch.room)
            assert costs.peak(limited._batch.room, 256) <= budget
            stores[cache[0].data_ptr()] = cache
            batches.append(len(limited._batch))
        assert [done[index] for index in range(24)] == expected
        assert rows <= max(batches) < 24
        assert len(stores) == 1


@pytest.mark.parametrize("fused", [True, False])
def test_long_states_share_their_history(model, monkeypatch, fused):
    monkeypatch.setattr("nextstate.model.state._SHARED_RUN", 8)
    pieces, states = tiny.random_tokens(20, 3, 4, 5, 9), [None]
    for piece in pieces:
        states += extend(model, states[-1:], [piece])
    assert [len(run[3][0]) for run in states[-1].attended] == [20, 12, 9]
    assert states[-1].attended[0] is states[1].attended[0]
    whole = [token for piece in pieces for token in piece]
    batch = (decoding_batch if fused else DecodingBatch)(model)
    batch.join([states[-1], *extend(model, [None], [whole])])
    batch.step(torch.tensor([7, 7]))
    torch.testing.assert_close(batch.logits[0], batch.logits[1], atol=1e-4, rtol=0)


class Recording(TorchDispatchMode):
    """Each operator, with its tensors' shapes and its other arguments. It refuses any tensor on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = tree_leaves((args, kwargs))
        assert all(each.is_meta for each in given if isinstance(each, torch.Tensor)), operator
        self.calls.append((operator, [getattr(each, "shape", each) for each in given]))
        return operator(*args, **kwargs or {})


def ready_batch(model):
    first, second = tiny.random_tokens(30, 9)
    batch = DecodingBatch(model)
    batch.reserve(Room(4, 300, 2, 40))
    batch.join(extend(model, [None] * 3, [first, first, second]))
    return batch


def test_decoding_steps_run_the_same_operators_and_never_meet_the_host():
    """A meta tensor has no values, so a step that read one would raise."""
    batch = ready_batch(skeleton(tiny.CONFIG.to_hugging_face()))
    cache, steps, tokens = cache_of(batch), [], torch.zeros(3, dtype=torch.long, device="meta")
    for _ in range(3):
        with Recording() as recording:
            batch.step(tokens)
        steps.append(recording.calls)
    assert len(steps[1]) > 200
    assert steps[1] == steps[2]
    assert all(before is after for before, after in zip(cache, cache_of(batch), strict=True))


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_replays_a_decoding_step():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("grouped_mm reads the experts' loads on the host on this GPU")
    model = materialize(Initial(tiny.CONFIG, 0), torch.device("cuda"), torch.bfloat16)
    eager, replayed, graph = ready_batch(model), ready_batch(model), torch.cuda.CUDAGraph()
    tokens = torch.tensor([1, 2, 3], device="cuda")
    for batch in (eager, replayed):
        batch.step(tokens)  # compiles the kernels
    with torch.cuda.graph(graph):
        logits = replayed._forward(tokens[:, None])
    for _ in range(5):
        eager.step(tokens.add_(7))
        graph.replay()
        torch.testing.assert_close(logits, eager.logits, atol=0.05, rtol=0)
