"""Loading a checkpoint's tokenizer, and training a byte-level BPE for a model that starts from scratch.

The trained one makes single tokens of boilerplate: JSON keys, prompts, stock errors, the lines of a screen. A small
model learns to copy only after it has learned everything easier, so each token of boilerplate delays that.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from itertools import chain, cycle, groupby
from os.path import commonprefix
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nextstate.data.markup import END_OBSERVATION, END_THINK, OBSERVATION, THINK
from nextstate.data.messages import LOGGED, Messages, Template
from nextstate.data.pools import task_hash
from nextstate.data.reasoning import rule_written
from nextstate.data.shell_phrases import ESCAPES, is_shell, shell_phrases, typed_words
from nextstate.data.system_prompt import for_cpt, for_sft
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError
from nextstate.progress import notice

_END = "<|end|>"
_CONTROL = [_END, "<|system|>", "<|user|>", "<|assistant|>"]
_TAGS = [THINK, END_THINK, OBSERVATION, END_OBSERVATION]
_LOGGED_TAGS = ["<action>", "</action><observation>", "</observation>", "<draft>", "</draft>"]
# A number, or the text of a JSON value other than a tool's name.
_VALUE = re.compile(r'\d+|(?<=": ")(?<!^\{"name": ")(?:[^"\\]|\\.)+')
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# A domain whose turns have more characters than this, on average, shows screens or documents.
_LONG_TURN = 150
# Beside a Qwen config, AutoTokenizer swaps in Qwen's class, which splits text its own way, unless the tokenizer has an
# `auto_map`. This one names no file of the folder, and no code is run.
_KEEP_CLASS = {"AutoTokenizer": [None, "transformers.TokenizersBackend"]}


def load_tokenizer(source: str | Path) -> PreTrainedTokenizerFast:
    """From a folder or a hub id. A base model without a chat template gets ours."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load a tokenizer from {source}: {str(error).splitlines()[0]}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise UserError(f"{source} has no fast tokenizer; convert it to a tokenizer.json first")
    if not tokenizer.chat_template:
        notice(f"{source} has no chat template, so it gets nextstate's own")
        tokenizer.chat_template = _chat_template().replace(_END, tokenizer.eos_token)
    # A saved tokenizer may carry these, and the backend would apply them silently.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def train_tokenizer(
    sample: Sequence[Trajectory], vocab_size: int, template: Template, word_pieces: int | None = None
) -> PreTrainedTokenizerFast:
    """Train on rendered text. Only boilerplate may merge across words."""
    if word_pieces:
        if is_shell(sample) and not _has_long_turns(sample):
            return _for_shell(sample, vocab_size, template, word_pieces)
        return _for_copying(sample, vocab_size, template, word_pieces)
    wordings = cycle(map(Messages, (for_cpt(template), template, *for_sft(template))))
    domains: dict[str, list[Trajectory]] = defaultdict(list)
    for trajectory in sample:
        domains[trajectory.domain].append(trajectory)
    texts, runs, passages = list[str](), list[str](), list[str]()
    for trajectories in domains.values():
        rendered = [_texts(trajectory, next(wordings)) for trajectory in trajectories]
        turns = [turn for trajectory in trajectories for turn in trajectory.turns]
        texts += (own := list(chain(*rendered)))
        if _has_long_turns(trajectories):
            passages += stock_passages(rendered, most=_room_for_passages(vocab_size) // len(domains))
        else:
            runs += common_runs(own, len(turns), most=vocab_size // 8 // len(domains))

    # Merging would spend a dozen tokens on the way to each passage, so passages join the vocabulary afterwards.
    # Runs then go the same way, since taking a passage out of the text could break one.
    if passages:
        runs, passages = [], runs + passages
    return _trained(texts, vocab_size, runs, passages, _splitter(runs + passages))


def _room_for_passages(vocab_size: int) -> int:
    """The bytes come first."""
    return min(vocab_size // 2, (vocab_size - 300) * 3 // 4)


def _has_long_turns(trajectories: Sequence[Trajectory]) -> bool:
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    return sum(len(turn.action) + len(turn.observation) for turn in turns) > _LONG_TURN * len(turns)


def _for_shell(
    sample: Sequence[Trajectory], vocab_size: int, template: Template, word_pieces: int
) -> PreTrainedTokenizerFast:
    """Few pieces of words, so that each is frequent and the model learns to copy them all. Digits stay single."""
    phrases = shell_phrases(sample)
    prompt, count = Counter(map(Messages(template).system, sample)).most_common(1)[0]
    phrases += [line for line in prompt.splitlines(keepends=True) if count > 1 and len(line) > 1]
    words = [word for trajectory in sample for word in dict.fromkeys(typed_words(trajectory))]
    fixed = 256 + len(_CONTROL) + len(_TAGS) + len({*phrases, *ESCAPES})
    splitter = _splitter(phrases, before_units=ESCAPES)
    return _trained(words, max(fixed, min(vocab_size, fixed + word_pieces)), [], phrases + ESCAPES, splitter)


def _for_copying(
    sample: Sequence[Trajectory], vocab_size: int, template: Template, word_pieces: int
) -> PreTrainedTokenizerFast:
    """Passages that many tasks share, and that hold no value. A value is then the same tokens wherever it stands."""
    messages, texts = Messages(template), list[str]()
    tasks = defaultdict[int, list[str]](list)
    for trajectory in sample:
        own = [text for turn in trajectory.turns for text in (messages.user(turn), turn.observation)]
        own = [messages.system(trajectory), *map(messages.markup.escape, own)]
        texts += dict.fromkeys(own)
        tasks[task_hash(trajectory)] += [part for text in own for part in _VALUE.split(text)]
    room = max(0, _room_for_passages(vocab_size) - 1 - len(_LOGGED_TAGS))
    passages = [LOGGED, *_LOGGED_TAGS, *stock_passages(list(tasks.values()), most=room)]
    size = min(vocab_size, 256 + len(_CONTROL) + len(_TAGS) + len(set(passages)) + word_pieces)
    return phrase_tokenizer(texts, passages, size)


def phrase_tokenizer(texts: list[str], phrases: list[str], vocab_size: int) -> PreTrainedTokenizerFast:
    """Each of `phrases` is one token. No other token reaches across words."""
    return _trained(texts, vocab_size, [], phrases, _splitter(phrases))


def _trained(
    texts: list[str], vocab_size: int, runs: list[str], passages: list[str], splitter: pre_tokenizers.PreTokenizer
) -> PreTrainedTokenizerFast:
    """`runs` may be merged into tokens, and each of `passages` is one. The result cuts text with `splitter`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = _splitter(runs, without=passages)
    tags = [AddedToken(tag, normalized=False) for tag in _TAGS]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(tags) - len(set(passages)),
        special_tokens=_CONTROL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if passages:
        vocabulary, merges = tokenizer.get_vocab(), json.loads(tokenizer.to_str())["model"]["merges"]
        for passage in passages:
            vocabulary.setdefault(_BYTES.pre_tokenize_str(passage)[0][0], len(vocabulary))
        tokenizer.model = models.BPE(vocabulary, list(map(tuple, merges)), ignore_merges=True)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_tokens(tags)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_END, pad_token=_END, chat_template=_chat_template(), auto_map=_KEEP_CLASS
    )


def plain_tokenizer(sample: Sequence[Trajectory]) -> PreTrainedTokenizerFast:
    """A BPE of words and single digits, to estimate the token counts of a pretrained tokenizer."""
    tokenizer, messages = Tokenizer(models.BPE()), Messages()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=8192, special_tokens=_CONTROL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((text for trajectory in sample for text in _texts(trajectory, messages)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, chat_template=_chat_template())


def _chat_template() -> str:
    return files("nextstate.data").joinpath("templates/chat.jinja").read_text(encoding="utf-8")


def _texts(trajectory: Trajectory, messages: Messages) -> list[str]:
    written = [*(turn.observation for turn in trajectory.turns), *rule_written(trajectory)]
    return [messages.system(trajectory), *map(messages.user, trajectory.turns), *map(messages.markup.escape, written)]


def _splitter(
    phrases: list[str], without: Sequence[str] = (), before_units: Sequence[str] = ()
) -> pre_tokenizers.PreTokenizer:
    unit = "|".join([*map(re.escape, before_units), UNIT])
    removing = [pre_tokenizers.Split(Regex(longest_of(without)), behavior="removed")] if without else []
    isolating = pre_tokenizers.Split(Regex(f"{longest_of(phrases)}|{unit}" if phrases else unit), behavior="isolated")
    return pre_tokenizers.Sequence([*removing, isolating, _BYTES])


# A word never takes the space before it, so it is the same token wherever it stands, and a small model can copy it.
UNIT = r"[^\W\d_]+|\d{1,3}| +|[\s\S]"
_LONGEST = 200
# The share of turns in which a unit, or a run of units, must occur to count as common.
_COMMON_UNIT, _COMMON_RUN = 0.02, 0.004
# A stock passage is counted by trajectories, not turns, since a name or price can stay on screen for a whole episode.
_STOCK_SHARE, _STOCK_AT_LEAST = 0.1, 5


def common_runs(texts: Sequence[str], turns: int, most: int) -> list[str]:
    """Boilerplate of short texts: maximal runs of common units, such as the text between two file names."""
    split = [re.findall(UNIT, text) for text in texts]
    counts = Counter(unit for units in split for unit in set(units))
    common = {unit for unit, count in counts.items() if count >= _COMMON_UNIT * turns}
    runs = (list(run) for units in split for is_common, run in groupby(units, common.__contains__) if is_common)
    phrases = Counter(phrase for run in runs if len(run) > 1 and len(phrase := "".join(run)) <= _LONGEST)
    return [phrase for phrase, count in phrases.most_common(most) if count >= max(20, _COMMON_RUN * turns)]


def stock_passages(trajectories: Sequence[Sequence[str]], most: int) -> list[str]:
    """For long texts, where a whole run seldom recurs: the longest passages that many trajectories hold.

    Each trajectory or task is given as its texts. They are cut greedily from the left, as the tokenizer will cut them.
    """
    units: list[str] = []
    owners: list[int] = []
    for owner, texts in enumerate(trajectories):
        units += [unit for text in dict.fromkeys(texts) for unit in (*re.findall(UNIT, text), "")]
        owners += [owner] * (len(units) - len(owners))
    lengths = _shared_lengths(units, np.array(owners), max(_STOCK_AT_LEAST, _STOCK_SHARE * len(trajectories)))
    saved, place = Counter[str](), 0
    while place < len(units):
        if (length := lengths[place]) > 1:
            saved["".join(units[place : place + length])] += length - 1
        place += max(1, length)
    return [passage for passage, _ in saved.most_common(most)]


def _shared_lengths(units: list[str], owners: np.ndarray, holders: float) -> list[int]:
    """At each place, the units in the longest passage that starts there and that `holders` trajectories hold.

    An empty unit ends each text. Passages grow by a unit in each round, and those that become rare drop out.
    """
    numbers: dict[str, int] = {}
    ids = np.array([numbers.setdefault(unit, len(numbers)) for unit in units])
    ends, base = np.cumsum([0, *map(len, units)]), owners[-1] + 1
    lengths, starts, kinds = np.zeros(len(units), int), np.arange(len(units)), np.zeros(len(units), int)
    for length in range(1, _LONGEST + 1):
        fits = (ids[starts + length - 1] != numbers[""]) & (ends[starts + length] - ends[starts] <= _LONGEST)
        starts, kinds = starts[fits], kinds[fits]
        kinds = np.unique(kinds * len(numbers) + ids[starts + length - 1], return_inverse=True)[1]
        shared = np.bincount(np.unique(kinds * base + owners[starts]) // base)[kinds] >= holders
        starts, kinds = starts[shared], kinds[shared]
        lengths[starts] = length
    return lengths.tolist()


def longest_of(phrases: Sequence[str]) -> str:
    """A regular expression for the longest of them that does not end inside a word or a number.

    It is nested as a prefix tree, since a flat list of a thousand would be tried one by one at every unit.
    """
    return _after(0, sorted(set(phrases)))


def _after(start: int, phrases: list[str]) -> str:
    """What may follow the `start` characters that these sorted phrases share."""
    branches = []
    for _, group in groupby((phrase for phrase in phrases if phrase[start:]), key=lambda phrase: phrase[start]):
        shared = commonprefix(alike := list(group))  # noqa: RUF071 - these are not paths
        branches.append(re.escape(shared[start:]) + _after(len(shared), alike))
    if len(phrases[0]) == start:
        last = phrases[0][-1]
        branches.append(r"(?![^\W\d_])" if last.isalpha() else r"(?!\d)" if last.isdigit() else "")
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else branches[0]
