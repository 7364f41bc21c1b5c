"""The LLM judge: a language model marks the rubric or chooses between two answers, given the history and the truth.

The prediction comes from a model that this judge rewards, so it is treated as hostile. Quoted text stands between
fences named by its own hash, so it cannot contain them. Chat control tokens and the verdict's tags are escaped in it,
so it cannot open a new message or plant a verdict.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import jinja2

from nextstate.data.markup import END_THINK, Markup
from nextstate.endpoint.client import Conversation, Endpoint
from nextstate.endpoint.reply import RequestFailed
from nextstate.errors import UserError
from nextstate.hashing import text_digest
from nextstate.scoring.judge import Case
from nextstate.scoring.rubric import DIMENSIONS, Marks

_Verdict = TypeVar("_Verdict")
VERDICT, END_VERDICT = "<final_evaluation>", "</final_evaluation>"
Quote = tuple[str, str]
"""A name and a text."""
PROMPT_FILE = "judge_system_prompt.txt"
_MARKS = {name: {"type": "integer", "enum": [1, 2, 3, 4, 5]} for name in DIMENSIONS}
_OTHER_CONTROLS = ("<s>", "</s>", "[INST]", "[/INST]", "<start_of_turn>", "<end_of_turn>", "<\uff5c")
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_MARKUP = Markup([VERDICT, END_VERDICT, *_OTHER_CONTROLS])


class LlmJudge:
    """Every future raises `EndpointDown` if the server is dead."""

    rubric = None

    def __init__(self, endpoint: Endpoint, prompts: Path | None = None, max_tokens: int | None = None):
        self.name = endpoint.model
        self.endpoint, self.usage = endpoint, endpoint.usage
        self.prompt = JudgePrompt(prompts)
        self.failures: Counter[str] = Counter()
        self._max_tokens = max_tokens

    def submit(self, case: Case) -> Future[Marks | None]:
        """An answer with no observation gets the lowest marks without a request."""
        return self.endpoint.schedule(self._judge(case))

    def prefers(self, case: Case, rival: str) -> Future[float | None]:
        return self.endpoint.schedule(self._choose(case, rival, with_truth=True))

    def takes_for_real(self, case: Case) -> Future[float | None]:
        return self.endpoint.schedule(self._choose(case, case.truth, with_truth=False))

    async def _judge(self, case: Case) -> Marks | None:
        if case.prediction is None:
            return dict.fromkeys(DIMENSIONS, 1.0)
        return await self._ask(self.prompt.messages(case), read_verdict, VERDICT_FORMAT)

    async def _choose(self, case: Case, rival: str, with_truth: bool) -> float | None:
        prediction = case.prediction or ""
        if prediction == rival:
            return 0.5 if with_truth else 1.0
        # Judges have a position bias. Using one order for a whole group keeps it out of the advantages.
        place = text_digest(f"{case.trajectory.id} {case.turn}") % 2
        pair = (rival, prediction) if place else (prediction, rival)
        chosen = await self._ask(choice_messages(case, pair, with_truth), read_choice, CHOICE_FORMAT)
        return None if chosen is None else float(chosen == place)

    async def _ask(
        self, messages: Conversation, read: Callable[[str], _Verdict | None], schema: dict[str, Any]
    ) -> _Verdict | None:
        # Not every server can constrain its output, and a constrained judge cannot reason first, so that comes last.
        tries: list[dict[str, Any]] = [
            {"temperature": 0},
            {"temperature": 0.6, "seed": 1},
            {"temperature": 0.6, "seed": 2, "response_format": schema},
        ]
        reason = f"no readable verdict in {len(tries)} tries"
        for parameters in tries:
            try:
                reply = await self.endpoint.chat(messages, max_tokens=self._max_tokens, **parameters)
            except RequestFailed as error:  # the endpoint has retried already
                reason = f"{reason}: {error}" if "response_format" in parameters else str(error)
                break
            if (verdict := read(reply.content)) is not None:
                return verdict
        self.failures[reason] += 1
        return None


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _format(properties: dict[str, Any]) -> dict[str, Any]:
    """A `response_format` that constrains the verdict to this JSON schema."""
    return {"type": "json_schema", "json_schema": {"name": "verdict", "strict": True, "schema": _object(properties)}}


VERDICT_FORMAT = _format({"scores": _object(_MARKS)})
CHOICE_FORMAT = _format({"choice": {"type": "string", "enum": ["A", "B"]}})


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("nextstate.scoring")
    return jinja2.Environment(loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined, auto_reload=False)


class JudgePrompt:
    def __init__(self, folder: Path | None = None):
        """`folder` replaces our system prompts with its `<domain>/judge_system_prompt.txt`."""
        self.folder = folder
        self._systems: dict[str, str] = {}

    def system(self, domain: str) -> str:
        if domain not in self._systems:
            self._systems[domain] = _read_system(self.folder, domain) if self.folder else _our_system(domain)
        return self._systems[domain]

    def messages(self, case: Case) -> list[dict[str, str]]:
        # AgentWorldBench's judge does not see the world model's system prompt, so its prompts get none of it.
        context = [*quote_history(case, setting=not self.folder), ("ground truth", case.truth)]
        user = quoted("case.jinja", context, [("simulated observation", case.prediction or "")])
        return [{"role": "system", "content": self.system(case.trajectory.domain)}, {"role": "user", "content": user}]


def choice_messages(case: Case, pair: tuple[str, str], with_truth: bool) -> list[dict[str, str]]:
    """Asks which of a pair is nearer to the truth or, without it, which of them the environment returned."""
    context = [*quote_history(case), *([("ground truth", case.truth)] if with_truth else [])]
    system = _templates().get_template("choice.jinja").render(guide=_guide(case.trajectory.domain), truth=with_truth)
    user = quoted("pair.jinja", context, [("observation A", pair[0]), ("observation B", pair[1])])
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def quote_history(case: Case, setting: bool = True) -> list[Quote]:
    """Everything that the world model saw, up to the action of this case."""
    trajectory = case.trajectory
    parts = {
        "action space": trajectory.action_space,
        "tools": "\n".join(json.dumps(tool, ensure_ascii=False) for tool in trajectory.tools),
        "initial state": trajectory.initial_state,
        "simulation instruction": trajectory.instruction,
    }
    quotes = [(name, text) for name, text in parts.items() if text and setting]
    for number, turn in enumerate(trajectory.turns[: case.turn + 1], 1):
        when = "current" if number > case.turn else f"turn {number}"
        optional = {"state": turn.state, "simulation instruction": turn.instruction}
        quotes += [(f"{when} {name}", text) for name, text in optional.items() if text]
        quotes.append((f"{when} action", turn.action))
        if number <= case.turn:
            quotes.append((f"{when} observation", turn.observation))
    return quotes


def quoted(template: str, context: list[Quote], judged: list[Quote]) -> str:
    context, judged = ([(name, _MARKUP.escape(text)) for name, text in quotes] for quotes in (context, judged))
    # The context's fence ignores the prediction, so a server can reuse one prefix for a whole group.
    fences = _fence(context), _fence(context + judged)
    return _templates().get_template(template).render(context=context, judged=judged, fences=fences)


def _fence(quotes: list[Quote]) -> str:
    return sha256("\0".join(text for _, text in quotes).encode()).hexdigest()[:12]


@cache
def _guide(domain: str) -> str:
    return f"domains/{domain if f'domains/{domain}.jinja' in _templates().list_templates() else 'generic'}.jinja"


def _our_system(domain: str) -> str:
    return _templates().get_template("judge.jinja").render(guide=_guide(domain))


def _read_system(folder: Path, domain: str) -> str:
    for root in (folder, folder / "prompts"):
        if (path := root / domain / PROMPT_FILE).is_file():
            return path.read_text(encoding="utf-8-sig", errors="replace")
    raise UserError(f"{folder / domain / PROMPT_FILE} does not exist. Add it, or leave out --judge-prompts")


def _verdict(content: str) -> Any:
    """The last tagged verdict outside the reasoning, or an answer that is a verdict and nothing else."""
    _, tagged, verdict = content.rpartition(END_THINK)[2].rpartition(VERDICT)
    if tagged:
        return json.JSONDecoder(strict=False).raw_decode(verdict, verdict.index("{"))[0]
    return json.loads(re.sub(r"\A```(json)?|```\Z", "", verdict.strip()))


def read_verdict(content: str) -> Marks | None:
    try:
        marks = {name.lower(): mark for name, mark in _verdict(content)["scores"].items()}
        scores = {name: float(str(marks[name])) for name in DIMENSIONS}
    except _UNREADABLE:
        return None
    return scores if all(1 <= mark <= 5 for mark in scores.values()) else None


def read_choice(content: str) -> int | None:
    """0 for A and 1 for B."""
    try:
        return ("A", "B").index(_verdict(content)["choice"].upper())
    except _UNREADABLE:
        return None
