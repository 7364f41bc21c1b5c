"""A tokenizer and its chat template in the terms of a GGUF file, and what llama.cpp makes of a text given them.

A GGUF file cannot hold a pre-tokenizer: it names one of llama.cpp's. A pretrained model's is among those. The one that
`tokenizer.py` trains is not, so it is put together from three things that llama.cpp has:

    Llama 3's pre-tokenizer    cuts words and numbers, and looks each up whole before it merges
    user-defined tokens        are found before that, anywhere in the text: our phrases, and the marks between words
    the chat template          ends with `templates/phrases.jinja`, which lets a phrase be found only where we find it
"""

import json
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nextstate.data.messages import Message
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import UNIT
from nextstate.errors import UserError

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(number: str, mark: str = "") -> list[str]:
    word, marks = rf"[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{mark}]+", rf" ?[^\s\p{{L}}{mark}\p{{N}}]+[\r\n]*"
    return [rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{word}|{number}|{marks}|\s*[\r\n]+|\s+(?!\S)|\s+"]


# llama.cpp's pre-tokenizers for the families that we export, by name: the patterns that cut a text, in turn.
_PATTERNS = {
    "qwen2": _words(r"\p{N}"),
    "qwen35": _words(r"\p{N}", r"\p{M}"),
    "llama-bpe": _words(r"\p{N}{1,3}"),
    "smollm": [r"\p{N}", _GPT2],
    "gpt-2": [_GPT2],
}
_TELLS_THEM_APART = "It's 12345 WE'LL a1  (b)\n\n  e\u0301t\u0301e 6 नमस्ते.\n/x\t-y  7"
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_CUT = "\x1f"


@dataclass(frozen=True)
class GgufVocabulary:
    renderer: Renderer
    pre_tokenizer: str | None
    """None for SentencePiece's kind, which has none."""
    tokens: list[str]
    types: list[TokenType]
    merges: list[tuple[str, str]]
    template: str

    def write(self, writer: GGUFWriter) -> None:
        tokenizer = self.renderer.tokenizer
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.pre_tokenizer:
            writer.add_tokenizer_pre(self.pre_tokenizer)
            writer.add_token_merges([" ".join(pair) for pair in self.merges or [(_CUT, _CUT)]])  # it must have one
        else:
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in self.tokens])
            writer.add_add_space_prefix(self._prefixes_space)
        stops = sorted(self.renderer.stop_tokens)
        for add, token in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
        ):
            add(token)
        writer.add_bos_token_id(stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        # llama.cpp then takes the template's own out, so a chat has one either way.
        opening = self.render([{"role": "user", "content": "a"}])
        adds = tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        writer.add_add_bos_token(bool(adds and opening.startswith(tokenizer.bos_token)))
        writer.add_add_eos_token(False)
        writer.add_chat_template(self.template)

    def render(self, messages: Sequence[Message]) -> str:
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": True}
        return str(self.renderer.tokenizer.apply_chat_template(list(messages), chat_template=self.template, **options))

    def encode(self, text: str) -> list[int]:
        """As llama.cpp does: special tokens are found first, the longest first, and the text between them is merged."""
        pieces: list[str | int] = [text]
        for special in filter(text.__contains__, self._specials):
            split: list[str | int] = []
            for piece in pieces:
                if isinstance(piece, str) and special in piece:
                    split += [each for part in piece.split(special) for each in (part, self._specials[special])][:-1]
                else:
                    split.append(piece)
            pieces = split
        texts = [piece for piece in pieces if isinstance(piece, str)]
        merged = iter(self._merger.encode_batch_fast(texts, add_special_tokens=False))
        return [token for piece in pieces for token in (next(merged).ids if isinstance(piece, str) else [piece])]

    @cached_property
    def _specials(self) -> dict[str, int]:
        kinds = (TokenType.CONTROL, TokenType.USER_DEFINED)
        found = [(token, number) for number, token in enumerate(self.tokens) if self.types[number] in kinds]
        return dict(sorted(found, key=lambda pair: -len(pair[0].encode())))

    @cached_property
    def _prefixes_space(self) -> bool:
        """llama.cpp puts one at the start and after every special token, or nowhere. A chat is mostly the second."""
        tokenizer = self.renderer.tokenizer
        return self.tokens[self.renderer.encode(f"{tokenizer.eos_token}a")[1]].startswith("▁")

    @cached_property
    def _merger(self) -> Tokenizer:
        numbers, pre = {token: number for number, token in enumerate(self.tokens)}, self.pre_tokenizer
        merger = Tokenizer(models.BPE(numbers, self.merges, ignore_merges=pre == "llama-bpe", byte_fallback=not pre))
        if pre:
            merger.pre_tokenizer = _cutter(pre)
        else:
            prefix = [normalizers.Prepend("▁")] * self._prefixes_space
            merger.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        return merger


def gguf_vocabulary(renderer: Renderer, size: int, reasoning: bool) -> GgufVocabulary:
    """`size` is the number of the model's embeddings, which may be more than the tokens."""
    backend = renderer.tokenizer.backend_tokenizer
    described, known = json.loads(backend.to_str()), backend.get_vocab()
    if described["model"]["type"] != "BPE":
        raise UserError(f"only BPE tokenizers can be exported to GGUF, and this one is {described['model']['type']}")
    if max(known.values()) >= size:
        raise UserError(f"the tokenizer has {max(known.values()) + 1:,} tokens, but the model only {size:,}")
    tokens, types = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
    sentencepiece = described["model"]["byte_fallback"]
    for token, number in known.items():
        is_byte = sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[number], types[number] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in described["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    merges = [(left, right) for left, right in described["model"]["merges"]]
    # llama.cpp's server turns thinking on by default, and a model trained without it has never seen `<think>`.
    template = "{% set enable_thinking = false %}" * (not reasoning) + renderer.exported_template(reasoning)
    if sentencepiece:  # llama.cpp merges any two tokens that make a third, in the order of what they make
        results = dict.fromkeys(left + right for left, right in merges)
        halves = ((token[:cut], token[cut:]) for token in results for cut in range(1, len(token)))
        merges = [(left, right) for left, right in halves if left in known and right in known]
        return GgufVocabulary(renderer, None, tokens, types, merges, template)
    if json.dumps(UNIT)[1:-1] in json.dumps(described["pre_tokenizer"]):
        return _with_phrases(renderer, tokens, types, merges, template)
    cuts = set(backend.pre_tokenizer.pre_tokenize_str(_TELLS_THEM_APART)) if backend.pre_tokenizer else set()
    nearest = min(_PATTERNS, key=lambda name: len(cuts ^ set(_cutter(name).pre_tokenize_str(_TELLS_THEM_APART))))
    return GgufVocabulary(renderer, nearest, tokens, types, merges, template)


def _cutter(name: str) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in _PATTERNS[name]]
    return pre_tokenizers.Sequence([*splits, _BYTES])


def _with_phrases(
    renderer: Renderer, tokens: list[str], types: list[TokenType], merges: list[tuple[str, str]], template: str
) -> GgufVocabulary:
    """For a tokenizer that `tokenizer.py` trained."""
    backend, spelled = renderer.tokenizer.backend_tokenizer, decoders.ByteLevel()
    whole = [
        token for token, kind in zip(tokens, types, strict=True) if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    phrases, stored, crossing = list[str](), set(tokens), set[str]()
    for number, token in enumerate(tokens):
        text = spelled.decode([token])
        if types[number] != TokenType.NORMAL or "\ufffd" in text:  # part of a character
            continue
        if text == _CUT:
            tokens[number], types[number] = f"[PAD{number}]", TokenType.UNUSED
        elif len(text) == 1 and text in string.punctuation + " \t\r\n":
            tokens[number], types[number] = text, TokenType.USER_DEFINED
        elif len(text) > 1 and not re.fullmatch(r"[^\W\d_]+|\d{1,3}", text):
            crossing.add(token)
            if renderer.encode(text) == [number] and (text == token or text not in stored):
                tokens[number], types[number] = text, TokenType.USER_DEFINED
                phrases.append(text)
    # The other merges build phrases, which are found whole now, and must not act outside one.
    kept = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL} - crossing
    merges = [(left, right) for left, right in merges if {left, right, left + right} <= kept]

    # Escapes such as `\n` are tokens even before a letter, so they end a word.
    cutting = backend.pre_tokenizer.pre_tokenize_str
    escapes = [text for text in phrases if text[-1].isalpha() and cutting(text + "q")[0][1] == (0, len(text))]
    marks = sorted({*string.punctuation, *" \t\r\n", *(c for text in phrases for c in text if not c.isalnum())})
    replacements = [(text, text + _CUT) for text in escapes] + [(mark, _CUT + mark + _CUT) for mark in marks]
    replacements += [(_CUT * 2, _CUT)] * 2

    def units(text: str) -> list[str]:
        text = re.sub("[0-9]+", rf"{_CUT}\g<0>{_CUT}", text)
        for old, new in replacements:
            text = text.replace(old, new)
        return text.strip(_CUT).split(_CUT)

    lengths = defaultdict(set)
    for text in phrases:
        own = units(text)
        lengths[own[0]].add(len(own))
    settings = {
        "cut": _CUT,
        "replacements": replacements + [(_CUT.join(units(text)), text) for text in whole],
        "whole": dict.fromkeys(whole, 1),
        "phrases": dict.fromkeys(phrases, 1),
        "lengths": {unit: sorted(counts, reverse=True) for unit, counts in lengths.items()},
    }
    parts = [f"{{%- set {name} = {_literal(value)} -%}}\n" for name, value in settings.items()]
    scan = files("nextstate.data").joinpath("templates/phrases.jinja").read_text(encoding="utf-8")
    template = "{% set rendered %}" + template.removesuffix("\n") + "{% endset %}" + "".join(parts) + scan
    return GgufVocabulary(renderer, "llama-bpe", tokens, types, merges, template)


def _literal(value: Any) -> str:
    """As Jinja source. llama.cpp's Jinja reads no `\\u` escapes, so other characters stand as they are."""
    if isinstance(value, str):
        return '"' + re.sub(r'[\\"\n\r\t]', lambda found: json.dumps(found[0])[1:-1], value) + '"'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    return "[" + ", ".join(map(_literal, value)) + "]" if isinstance(value, Iterable) else str(value)
