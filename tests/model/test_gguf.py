"""llama.cpp's server computes from our GGUF files what we do, and cuts text into the same tokens."""

from itertools import islice
from pathlib import Path

import gguf
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import nextstate
from benchmarks.llama_cpp import EXACT, compare_answers, llama_server
from nextstate.data.gguf_vocabulary import gguf_vocabulary
from nextstate.data.prompting import Prompting
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import train_tokenizer
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories
from nextstate.errors import UserError
from nextstate.model.state import extend
from nextstate.runs import gguf_export
from nextstate.runs.convert import convert
from nextstate.runs.recipe import load_recipe
from tests import tiny
from tests.command_line import run

TRAJECTORIES = list(
    islice(read_trajectories(Path(nextstate.__file__).parent / "data/corpora/terminal-open.jsonl.xz"), 200)
)
# Phrases inside words, and phrases that overlap.
AWKWARD = "ls | cat  tools > a.txtx; bobcat .shell\n~$ é ‘x’ 12345 -l <think>"  # noqa: RUF001
SHAPE = tiny.CONFIG.model_copy(update={"linear_key_head_dim": 16, "num_experts": 16, "max_position_embeddings": 1024})
CHAT_ML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def serve(need_program):
    need_program("llama-server")
    return lambda file: llama_server(file, *EXACT, "--threads", "1", "--parallel", "1", "--no-warmup")


def pretrained_tokenizer(pattern=QWEN2):
    """Byte-level with this pattern, or with None of SentencePiece's kind."""
    tokenizer, special = Tokenizer(models.BPE()), ["<|im_end|>", "<|im_start|>", "<s>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet() if pattern else []
    if pattern:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(cuts), decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((turn.action for each in TRAJECTORIES[:20] for turn in each.turns), trainer)
    if not pattern:
        known = tokenizer.get_vocab()
        halves = ((token[:cut], token[cut:]) for token in sorted(known, key=known.get) for cut in range(len(token)))
        merges = [(left, right) for left, right in halves if left in known and right in known]  # as transformers has it
        known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
        tokenizer.model = models.BPE(known, merges, byte_fallback=True)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=special[0],
        bos_token=special[2],
        chat_template=CHAT_ML,
        auto_map={"AutoTokenizer": [None, "transformers.TokenizersBackend"]},
    )


@pytest.fixture(autouse=True)
def few_prompts(monkeypatch):
    monkeypatch.setattr(gguf_export, "_PROMPTS", 3)


@pytest.fixture(scope="module")
def tokenizer():
    return pretrained_tokenizer()


def saved(name, tokenizer, folder, **options):
    if name in tiny.FAMILIES:
        tiny.save_family(name, folder, max_position_embeddings=1024, **options)
    else:
        dense = {"num_experts": 0, "tie_word_embeddings": True} if name == "qwen35" else {}
        tiny.save(tiny.tiny_model(SHAPE.model_copy(update=dense | options)), folder)
    tokenizer.save_pretrained(folder)
    return folder


def chats(renderer, count):
    awkward = Trajectory(id="a", domain="terminal", turns=[Turn(action=AWKWARD, observation=AWKWARD)] * 2)
    return [renderer.messages.prompt(each, min(2, len(each.turns) - 1)) for each in (awkward, *TRAJECTORIES[-count:])]


@pytest.mark.parametrize(
    ("name", "kind", "tolerance"),
    [
        *((name, "f32", 2e-3) for name in ("qwen35moe", "qwen35", "llama", "llama3", "qwen2", "qwen3", "qwen3-moe")),
        ("qwen35", "bf16", 0.15),
        ("qwen2", "q8_0", 0.4),
    ],
)
def test_llama_cpp_gives_our_logprobs(name, kind, tolerance, tokenizer, serve, tmp_path):
    convert(str(saved(name, tokenizer, tmp_path)), file := tmp_path / "model.gguf", kind)
    assert kind.upper() in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    (prompt,) = tiny.random_tokens(90)
    expected = extend(nextstate.load_model(tmp_path, "cpu"), [None], [prompt])[0].logits.log_softmax(-1)
    with serve(file) as server:  # a bias on what is drawn keeps the reply valid text, and changes no log-prob
        reply = server.post("/completion", prompt=prompt, n_predict=1, n_probs=20, logit_bias=[[70, 100]])
    found = reply["completion_probabilities"][0]["top_logprobs"]
    logprobs = torch.tensor([each["logprob"] for each in found])
    torch.testing.assert_close(logprobs, expected[[each["id"] for each in found]], atol=tolerance, rtol=0)
    assert logprobs[0] - logprobs[-1] > 2 * tolerance


def test_the_chat_route_gives_the_greedy_answers_of_the_quickstarts_shape_and_tokenizer(serve, tmp_path):
    recipe = load_recipe(["quickstart"])
    tokenizer = train_tokenizer(TRAJECTORIES[:150], recipe.data.vocab_size, "compact", recipe.data.word_pieces)
    sharp = {"initializer_range": 0.1, "max_position_embeddings": 1024}
    model = tiny.tiny_model(recipe.model.shape.for_tokens(len(tokenizer)).model_copy(update=sharp))
    for token in range(model.config.vocab_size):  # silence what is not text: llama.cpp would leave it out, or refuse
        text = tokenizer.decode([token], skip_special_tokens=True)
        model.model.embed_tokens.weight.data[token] *= bool(text) and text.isascii() and text.isprintable()
    tokenizer.save_pretrained(tiny.save(model, tmp_path))
    Prompting(template="compact", reasoning=False).write(tmp_path)
    convert(str(tmp_path), file := tmp_path / "model.gguf")
    with serve(file) as server:
        counts = compare_answers(tmp_path, server, chats(Renderer(tokenizer, "compact"), 4), 12)
    assert counts == {"chats": 5, "same tokens": 5, "same answer": 5}


@pytest.mark.parametrize("kind", ["qwen2", "llama-bpe", "sentencepiece", "trained"])
def test_llama_cpp_cuts_chats_as_we_do(kind, serve, tmp_path):
    patterns = {"qwen2": QWEN2, "llama-bpe": QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "sentencepiece": None}
    tokenizer = (
        pretrained_tokenizer(patterns[kind]) if kind in patterns else train_tokenizer(TRAJECTORIES[:50], 640, "compact")
    )
    convert(str(saved("llama", tokenizer, tmp_path, vocab_size=640)), file := tmp_path / "model.gguf")
    renderer = Renderer(tokenizer, "compact")
    vocabulary = gguf_vocabulary(renderer, 640, True)
    assert vocabulary.pre_tokenizer == {"sentencepiece": None, "trained": "llama-bpe"}.get(kind, kind)
    with serve(file) as server:
        for chat in chats(renderer, 2):
            assert (
                server.chat_tokens(chat) == vocabulary.encode(vocabulary.render(chat)) == renderer.chat(chat, True)[0]
            )


def test_tokens_that_would_differ_are_counted_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_export, "notice", (said := []).append)
    agreement = gguf_export.export_gguf(
        str(saved("llama", pretrained_tokenizer(r"[^\n]+"), tmp_path)), tmp_path / "a.gguf"
    )
    assert 0 < agreement.differing_tokens < agreement.tokens
    assert said[-1].startswith("warning") and "3 of 3 chats" in said[-1]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3-moe-unnormalised", {}, "norm_topk_prob"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen35", {"linear_key_head_dim": 8}, "linear_key_head_dim"),
        ("llama", {"mlp_bias": True}, "convert_hf_to_gguf"),
        ("llama", {"vocab_size": 300}, "320 tokens, but the model only 300"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(name, options, message, tokenizer, tmp_path):
    with pytest.raises(UserError, match=message):
        convert(str(saved(name, tokenizer, tmp_path, **options)), tmp_path / "model.gguf")
    assert not list(tmp_path.glob("*.gguf"))


def test_the_command_takes_a_run_or_a_checkpoint_and_overwrites_nothing(base_run, tmp_path):
    files = [tmp_path / "run/model.gguf", tmp_path / "checkpoint/model.gguf"]
    for source, file in zip((base_run, base_run / "sft/checkpoints/step-00000100"), files, strict=True):
        assert "from the run's data" in run("convert", source, file, "--type", "Q8_0").stderr
    assert files[0].read_bytes() == files[1].read_bytes()
    with pytest.raises(UserError, match="already exists"):
        convert(str(base_run), files[0])
    with pytest.raises(UserError, match="--type is for a GGUF file"):
        convert(str(base_run), tmp_path / "folder", "bf16")
