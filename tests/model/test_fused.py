"""The C kernels for decoding equal the modules."""

import platform

import pytest
import torch

import nextstate
from nextstate.kernels import compiled, paths
from nextstate.kernels.checks import CASES, measure_errors
from nextstate.model import fused
from nextstate.model.completion import Request
from nextstate.model.decoding import DecodingBatch
from nextstate.model.loading import load_for_sampling
from nextstate.model.lora import add_lora
from nextstate.model.sampler import Sampler
from nextstate.model.state import extend
from tests import tiny

# No size is a multiple of any vector's width, and some are more than a block.
RAGGED = tiny.CONFIG.model_copy(
    update={
        "vocab_size": 323,
        "hidden_size": 83,
        "head_dim": 88,
        "linear_key_head_dim": 7,
        "linear_value_head_dim": 21,
        "linear_conv_kernel_dim": 3,
        "num_experts": 11,
        "moe_intermediate_size": 19,
        "shared_expert_intermediate_size": 5,
        "initializer_range": 0.1,
    }
)


def forget_libraries():
    for cached in (compiled.library, compiled.fault, paths._announced, fused._builds):
        cached.cache_clear()


@pytest.fixture(autouse=True)
def fresh_libraries(need_program):
    need_program("cc")
    yield
    forget_libraries()


def play(batch, model):
    """Rows join and leave, and step and try drafts. Yields every result."""
    first, second, third = tiny.random_tokens(70, 1, 9)
    feed = torch.Generator().manual_seed(0)
    batch.join(extend(model, [None] * 3, [first, first, second]))
    for length, counts in [(1, None), (9, (1, 9, 4)), (2, (2, 2, 2)), (1, None), (40, (2, 40, 1)), (1, None)]:
        tokens = torch.randint(320, (3, length), generator=feed)
        if counts:
            yield batch.trial(tokens)
            batch.accept(counts)
        else:
            batch.step(tokens[:, 0])
        yield batch.logits
        if length == 2:
            batch.reserve(batch.room._replace(rows=5, prompts=4))
            batch.keep([2, 1])
            batch.join(extend(model, [None], [third]))


def assert_equal_to_modules(model, tolerance=1e-4):
    batch = fused.decoding_batch(model)
    assert isinstance(batch, fused.FusedBatch)
    for found, expected in zip(play(batch, model), play(DecodingBatch(model), model), strict=True):
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("config", [tiny.CONFIG, tiny.DENSE, RAGGED], ids=["experts", "dense", "ragged"])
def test_fused_blocks_equal_the_modules(config, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_equal_to_modules(tiny.tiny_model(config))


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_other_families_too(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert_equal_to_modules(nextstate.load_model(tiny.save_family(name, tmp_path), "cpu"))


def in_bf16(config, arithmetic):
    model = tiny.tiny_model(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16() if parameter.ndim > 1 else parameter.data
    model.compute_dtype = arithmetic
    return model


def assert_bf16_is_as_near_as_the_modules(config):
    """Both round, at different places. So each is compared with fp32 arithmetic on the same weights."""
    exact, half = in_bf16(config, torch.float32), in_bf16(config, torch.bfloat16)
    batch = fused.decoding_batch(half)
    assert isinstance(batch, fused.FusedBatch)
    results = [play(DecodingBatch(exact), exact), play(batch, half), play(DecodingBatch(half), half)]
    expected, ours, modules = (torch.cat([each.flatten() for each in result]) for result in results)
    assert (ours - expected).abs().mean() < (modules - expected).abs().mean() < 0.1 * expected.std()


@pytest.mark.parametrize("config", [tiny.CONFIG, RAGGED], ids=["experts", "ragged"])
def test_bf16_weights(config):
    assert_equal_to_modules(in_bf16(config, torch.float32))
    assert_bf16_is_as_near_as_the_modules(config)


def test_a_model_stored_in_bf16_is_sampled_from_as_it_is_with_the_results_of_fp32(tmp_path):
    tiny.save(tiny.tiny_model(tiny.DENSE).bfloat16(), tmp_path)
    narrow, wide = load_for_sampling(tmp_path), nextstate.load_model(tmp_path, "cpu")
    assert narrow.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    results = (list(play(fused.FusedBatch(model), model)) for model in (narrow, wide))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    tiny.save(tiny.tiny_model(tiny.DENSE), tmp_path)
    assert load_for_sampling(tmp_path).layers[0].mlp.up_proj.weight.dtype == torch.float32


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors_too(flag, monkeypatch):
    monkeypatch.setattr(compiled, "_FLAGS", [*compiled._FLAGS, flag, "-O1"])
    forget_libraries()
    assert_equal_to_modules(tiny.tiny_model(RAGGED))
    assert_equal_to_modules(in_bf16(RAGGED, torch.float32))
    assert_bf16_is_as_near_as_the_modules(RAGGED)
    assert max(measure_errors(CASES["experts"][0], "cpu", torch.float32).values()) < 1e-4


def test_weights_that_are_not_finite_give_logits_that_are_not():
    model = tiny.tiny_model()
    batch = fused.decoding_batch(model)
    batch.join(extend(model, [None], [[1, 2]]))
    model.layers[0].mlp.gate.weight.data.fill_(torch.nan)
    batch.step(torch.tensor([3]))
    assert batch.logits.isnan().all()


def test_adapters_and_fp32_weights_in_bf16_arithmetic_use_the_modules():
    adapted, half = tiny.tiny_model(), tiny.tiny_model()
    add_lora(adapted, 2, 1.0)
    half.compute_dtype = torch.bfloat16
    assert [type(fused.decoding_batch(model)) for model in (adapted, half)] == [DecodingBatch] * 2


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_sampling_is_the_same_and_says_so(compiler, monkeypatch):
    model, said = tiny.tiny_model(), []

    def sample():
        return [each.tokens for each in Sampler(model, ()).generate([Request([1, 2], 9, 1.0)])]

    expected = sample()
    forget_libraries()
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(paths, "notice", said.append)
    assert sample() == sample() == expected
    operations = [message.split()[0] for message in said]
    assert {"decoding", "experts", "delta_rule"} <= set(operations) and len(set(operations)) == len(operations)
    assert all("slower path" in message and compiler in message for message in said)
