"""The offline rubric: five dimensions scored 1 to 5 by counting, with no model and in time linear in the text.

With J the Jaccard index of two multisets, and all but Format taken on the body (see `Frame`):

    format        J of the frame's lines, and J of the body's punctuation
    factuality    J of words and of pairs of neighbouring words
    consistency   J of the words that the history or the action already holds
    realism       J of words and punctuation, any number standing for any other
    quality       J of whole lines and of word pairs; 5 only for the truth itself

J has the prediction's size in its denominator, so text added to an answer lowers it. The last four are scaled down
for an answer no nearer to the truth than the previous observation is, so that copying a page does not pay.

Version 2 adds three rules. Version 1 remains for runs that were started with it.

- An answer that gets success or failure wrong scores 0. Of 100, any true failure earns at least 20 and any true
  success at least 1, so no wording makes up for a wrong outcome.
- JSON is compared in one canonical spelling. Where the truth is JSON, an answer that does not parse loses half.
- Without a verifier, only values that differ on every run are masked. Version 1 masks every new date and time.
"""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

from nextstate.data.actions import kind_of, parse_json, plain, typed_lines
from nextstate.data.outcomes import is_failure, misreports_outcome
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.data.verifiers import FORMATS, verify

VERSION = 2
DIMENSIONS = ("format", "factuality", "consistency", "realism", "quality")
Marks = dict[str, float]
"""A mark from 1 to 5 for each of `DIMENSIONS`."""

_FAILURE_CREDIT, _SUCCESS_CREDIT = 0.2, 0.01
_COPY_CREDIT = 0.25
_INEXACT_QUALITY = 0.8
# These scripts put no space between words, so each character counts as one.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]")
_PUNCTUATION = re.compile(r"[^\w\s]")
_DIGITS = re.compile(r"\d+")
_METADATA = re.compile(
    r"\b(?:" + "|".join(f"(?P<{name}>{FORMATS[name]})" for name in ("uuid", "date", "time", "address")) + r")(?!\d)"
)
_VOLATILE = re.compile(r"(?<=\bat )(?P<address>0x[0-9a-f]{6,})|(?<=\bin )(?P<duration>\d+\.\d+(?= ?(?:m?s|seconds)\b))")
_CLOCK_COMMAND = re.compile(r"""date( -u)?( ['"]?\+[^;|&]*)?|uptime|uuidgen""")
_CLOCK_TOOL = re.compile(r"current[_-]?(date|time)", re.IGNORECASE)
_Context = list[tuple[str, ...]]
_BLOCK = 64
_Item = TypeVar("_Item", bound=Hashable)
_PROMPT = re.compile(r"([$#]|>>>)\s*$")


def overall(scores: Marks) -> float:
    """The five marks as one figure from 0 to 100."""
    return (sum(scores[name] for name in DIMENSIONS) / len(DIMENSIONS) - 1) * 25


def score(trajectory: Trajectory, turn: int, prediction: str | None, version: int = VERSION) -> Marks:
    """Mark a prediction of the observation of `turn`. None, an answer with no tagged observation, gets the floor."""
    now = trajectory.turns[turn]
    truth = now.observation
    if prediction == truth or (prediction is not None and now.verifier and verify(now.verifier, truth, prediction)):
        return dict.fromkeys(DIMENSIONS, 5.0)
    if prediction is None or (truth.strip() and not prediction.strip()):
        return dict.fromkeys(DIMENSIONS, 1.0)

    earlier = trajectory.turns[:turn]
    history = [text for past in earlier for text in (past.action, past.observation)]
    context = _in_blocks([trajectory.initial_state, *history, now.state, now.action])
    previous = now.state or (earlier[-1].observation if earlier else "")
    if version == 1:
        shares = _overlap(now, truth, prediction, previous, context, _METADATA)
    elif misreports_outcome(truth, prediction):
        shares = [0.0] * len(DIMENSIONS)
    else:
        varying = _METADATA if _reads_the_clock(now.action) else _VOLATILE
        real, guess = _canonical_json(truth), _canonical_json(prediction)
        if real and guess:
            shares = _overlap(now, real, guess, _canonical_json(previous) or previous, context, varying)
        else:
            shares = [
                share / 2 if real else share for share in _overlap(now, truth, prediction, previous, context, varying)
            ]
        credit = _FAILURE_CREDIT if is_failure(truth) else _SUCCESS_CREDIT
        shares = [1 - (1 - credit) * (1 - share) for share in shares]
    return {name: 1 + 4 * share for name, share in zip(DIMENSIONS, shares, strict=True)}


def _in_blocks(texts: list[str]) -> _Context:
    """Group the older texts, so that a long history costs few look-ups in the caches of what each group holds."""
    whole = len(texts) - len(texts) % _BLOCK
    return [*(tuple(texts[start : start + _BLOCK]) for start in range(0, whole, _BLOCK)), *zip(texts[whole:])]


def _reads_the_clock(action: str) -> bool:
    return bool(_CLOCK_COMMAND.fullmatch(plain(action).strip()) or _CLOCK_TOOL.search(kind_of(action)))


def _canonical_json(text: str) -> str | None:
    """Sorted keys and a line for each value, or None if the text is not a JSON object or array."""

    def number(written: str) -> float:
        return int(value) if (value := float(written)).is_integer() else value

    if parse_json(text) is None:
        return None
    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True, indent=0, ensure_ascii=False)
    except ValueError:  # an integer with more digits than Python reads
        return None


def _overlap(
    now: Turn, truth: str, prediction: str, previous: str, context: _Context, varying: re.Pattern[str]
) -> list[float]:
    """Each dimension from 0 to 1. What `varying` matches needs only its format, unless the turn has a verifier."""

    def masked(text: str) -> str:
        return text if now.verifier else _mask(text, varying, context)

    truth, prediction = masked(truth), masked(prediction)
    if prediction == truth:
        return [1.0] * len(DIMENSIONS)
    frame = Frame(now.action, truth, previous)
    (real_frame, real), (guess_frame, guess) = frame.cut(truth), frame.cut(prediction)
    framed = _jaccard(real_frame, guess_frame)
    layout = _jaccard(_PUNCTUATION.findall("".join(real)), _PUNCTUATION.findall("".join(guess)))
    if real:
        _, copied = frame.cut(masked(previous))
        content = [share * (0.75 + 0.25 * framed) for share in _content(real, guess, copied, context)]
    else:
        # The whole claim is that nothing was printed, so any output at all is a wrong answer.
        echoed = 0.0 if guess else _jaccard(_pairs(_words(real_frame)), _pairs(_words(guess_frame)))
        content = [echoed * (0.5 + 0.5 * framed)] * 4
    content[-1] *= _INEXACT_QUALITY
    concise = min(1.0, (len(truth) + 1) / (len(prediction) + 1))
    return [((framed + layout) / 2 if real_frame else layout) * concise, *content]


def _content(real: list[str], guess: list[str], copied: list[str], context: _Context) -> list[float]:
    """Factuality, consistency, realism and quality of a body, from 0 to 1."""
    real_words, guess_words = _words(real), _words(guess)
    real_pairs, guess_pairs = Counter(_pairs(real_words)), Counter(_pairs(guess_words))
    words, pairs = _jaccard(real_words, guess_words), _jaccard(real_pairs, guess_pairs)

    used = {*real_words, *guess_words}
    known = set().union(*(used & _vocabulary(texts) for texts in context))
    recalled = [word for word in real_words if word in known]
    # An invented word where a known one belongs is inconsistent too, so the share is of all wrong words.
    guessed = Counter(guess_words)
    invented = len(guess_words) - _shared(guessed, Counter(real_words))
    consistency = _shared(Counter(recalled), guessed) / (len(recalled) + invented) if recalled else words

    realism = _jaccard(_texture(real), _texture(guess))
    scale, copied_words = 1.0, _words(copied)
    copying_pays = _jaccard(real_words, copied_words) > _COPY_CREDIT
    if copying_pays and (change := _distance(real_pairs, Counter(_pairs(copied_words)))):
        progress = max(0.0, 1 - _distance(real_pairs, guess_pairs) / change)
        scale = _COPY_CREDIT + (1 - _COPY_CREDIT) * progress
    shares = ((words + pairs) / 2, consistency, realism, (_jaccard(real, guess) + pairs) / 2)
    return [share * scale for share in shares]


def _mask(text: str, varying: re.Pattern[str], context: _Context) -> str:
    """Replace each varying value by the name of its format, unless the history or the action already holds it."""

    def mask(found: re.Match[str]) -> str:
        known = any(found[0] in _matches(varying, earlier) for earlier in context)
        return found[0] if known else f"_{found.lastgroup}_"

    return varying.sub(mask, text)


@lru_cache(maxsize=1024)
def _matches(pattern: re.Pattern[str], texts: tuple[str, ...]) -> frozenset[str]:
    return frozenset(found[0] for text in texts for found in pattern.finditer(text))


@lru_cache(maxsize=256)
def _vocabulary(texts: tuple[str, ...]) -> frozenset[str]:
    return frozenset(_WORD.findall(" ".join(texts).replace("\\n", " ")))


def _words(lines: list[str]) -> list[str]:
    text = "\n".join(lines)
    return _WORD.findall(text) or text.split()


def _texture(lines: list[str]) -> list[str]:
    text = _DIGITS.sub("0", "\n".join(lines))
    return _WORD.findall(text) + _PUNCTUATION.findall(text)


def _pairs(words: list[str]) -> Iterable[tuple[str, str]]:
    return pairwise(["", *words, ""] if words else [])


def _shared(a: Counter[_Item], b: Counter[_Item]) -> int:
    """The size of `a & b`, several times faster."""
    common = a.keys() & b.keys()
    return sum(map(min, map(a.__getitem__, common), map(b.__getitem__, common)))


def _distance(a: Counter[_Item], b: Counter[_Item]) -> int:
    return a.total() + b.total() - 2 * _shared(a, b)


def _jaccard(a: Iterable[_Item], b: Iterable[_Item]) -> float:
    first, second = Counter(a), Counter(b)
    shared = _shared(first, second)
    union = first.total() + second.total() - shared
    return shared / union if union else 1.0


class Frame:
    """The echo of what was typed and an unchanged prompt, which are trivial to predict. The rest is the body.

    The frame is found in the real observation, and then cut from it and from predictions in the same way.
    """

    def __init__(self, action: str, observation: str, previous: str = ""):
        lines = observation.rstrip().split("\n")
        # A prompt that changed, after `cd` for instance, is new information and belongs to the body.
        unchanged = lines[-1] == previous.rstrip().rpartition("\n")[2] if previous else _PROMPT.search(lines[-1])
        self._prompt = lines[-1] if unchanged and len(lines) > 1 else None
        self._echoes: list[str] = []
        typed = typed_lines(action)
        for line in lines:
            if len(self._echoes) < len(typed) and _is_echo(line, typed[len(self._echoes)]):
                self._echoes.append(typed[len(self._echoes)])

    def cut(self, text: str) -> tuple[list[str], list[str]]:
        """The lines of the frame and of the body. Blank lines are dropped."""
        lines = [line.rstrip() for line in text.split("\n") if line.strip()]
        prompt = [lines.pop()] if lines and lines[-1] == self._prompt else []
        echoes: list[str] = []
        body: list[str] = []
        for number, line in enumerate(lines):
            typed = self._echoes[len(echoes)] if len(echoes) < len(self._echoes) else None
            # A first line that opens with the command is an echo even if mistyped, or its words would pass for output.
            echoed = typed and (_is_echo(line, typed) or (number == 0 and line.split()[0] == typed.split()[0]))
            (echoes if echoed else body).append(line)
        return echoes + prompt, body


def _is_echo(line: str, typed: str) -> bool:
    line = line.strip()
    return line.endswith(typed) and line.removesuffix(typed).rstrip()[-1:] in ("", "$", "#", ">", "%")
