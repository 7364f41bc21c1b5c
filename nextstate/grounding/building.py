"""Build a stored index: keep the episodes, learn the rules of state, index every turn, and fit the ranker."""

import gzip
import heapq
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nextstate.data.pools import task_hash
from nextstate.data.prompting import Start, common_starts
from nextstate.data.trajectory import Trajectory, Turn, read_trajectories
from nextstate.data.verifiers import verify
from nextstate.envs.mcp.structured import OutputSchemas
from nextstate.grounding.calls import read_call
from nextstate.grounding.candidates import Question
from nextstate.grounding.failures import by_name
from nextstate.grounding.history import EpisodeState, turn_failed
from nextstate.grounding.index import TurnIndex
from nextstate.grounding.library import Library, LoggedRows, write_episode
from nextstate.grounding.ranking import Ranker, Trial, closeness, features
from nextstate.grounding.state.find_tables import Example
from nextstate.grounding.state.learning import learn_rules
from nextstate.grounding.state.rules import Rules
from nextstate.grounding.suggesting import gather
from nextstate.progress import progress

VERSION = 3
"""Of the index. It is rebuilt from `EPISODES` when this differs, so raise it with any change to keys or features."""
MANIFEST, EPISODES = "index.json", "episodes.jsonl.gz"
_SAMPLED_TURNS = 6000
_CALLS_OF_A_TOOL = 30
"""An episode also joins the sample if it calls a tool that the sample has fewer calls of."""
_TRIALS = 4000
_TRIAL_CHARACTERS = 1_200_000
"""Long observations are slow to compare, so fewer of those are tried."""
_FEWEST_TASKS = 3
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class IndexManifest(BaseModel):
    version: int = VERSION
    sources: str = ""
    """The fingerprint of the files that it was built from, if it was."""
    fingerprint: str
    episodes: int
    turns: int
    starts: dict[str, Start]
    declared_tools: list[dict[str, Any]]
    inferred_tools: list[dict[str, Any]]
    """A schema for each tool that the logs call without declaring it."""
    output_schemas: dict[str, dict[str, Any] | None] = {}
    """As `OutputSchemas.found` gives them."""
    examples: dict[str, list[str]]
    """By domain, an action of each kind, the commonest kind first."""
    rules: Rules
    ranker: Ranker = Ranker()


class Toolbox:
    """The tools that episodes declare, and a schema for each that they only call."""

    def __init__(self, declared: Sequence[dict[str, Any]] = (), inferred: Sequence[dict[str, Any]] = ()) -> None:
        self.declared, self.inferred = by_name(declared), by_name(inferred)
        self._calls: Counter[str] = Counter()
        self._types: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, trajectory: Trajectory) -> None:
        self.declared |= {name: tool for name, tool in by_name(trajectory.tools).items() if name not in self.declared}
        for turn in () if trajectory.tools else trajectory.turns:
            # A call that failed may have had a wrong name or wrong arguments.
            if (call := read_call(turn.action)).is_tool_call and not turn_failed(turn):
                self._calls[call.tool] += 1
                for name, value in call.arguments.items():
                    self._types[call.tool][name][_JSON_TYPES.get(type(value), "null")] += 1

    def infer(self) -> None:
        self.inferred |= {tool: self._inferred(tool) for tool in self._calls if tool not in self.inferred}
        self.inferred = {name: tool for name, tool in self.inferred.items() if name not in self.declared}

    def to_check(self, trajectory: Trajectory) -> dict[str, dict[str, Any]]:
        """The tools that an episode may call. An inferred schema is only a guess, so calls are not held to it."""
        tools = by_name(trajectory.tools) or self.declared | self.inferred
        return {name: {} if tool == self.inferred.get(name) else tool for name, tool in tools.items()}

    def _inferred(self, tool: str) -> dict[str, Any]:
        types = self._types[tool]
        properties = {name: {"type": min(seen)} if len(seen) == 1 else {} for name, seen in types.items()}
        required = sorted(name for name, seen in types.items() if seen.total() == self._calls[tool])
        return {"name": tool, "parameters": {"type": "object", "properties": properties, "required": required}}


def task_key(task: int) -> int:
    """A `task_hash` as the index holds it."""
    return task >> 1


def build_index(trajectories: Iterable[Trajectory], folder: Path, sources: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    manifest, sample = _keep_episodes(trajectories, folder / EPISODES)
    manifest.sources = sources
    manifest.rules = learn_rules([_examples(trajectory) for trajectory in sample])
    index, toolbox = TurnIndex(folder, create=True), Toolbox(manifest.declared_tools, manifest.inferred_tools)
    with index.writing(), progress("Indexing the logs", manifest.turns) as advance:
        for trajectory in read_trajectories(folder / EPISODES):
            write_episode(
                index, manifest.rules, trajectory, task_key(task_hash(trajectory)), toolbox.to_check(trajectory)
            )
            advance(len(trajectory.turns))
    manifest.ranker = _fit_ranker(Library(manifest.rules, index, manifest.turns), sample, toolbox)
    index.close()
    (folder / MANIFEST).write_text(json.dumps(manifest.model_dump(mode="json")), encoding="utf-8")


def _fit_ranker(library: Library, sample: list[Trajectory], toolbox: Toolbox) -> Ranker:
    """Where the logs have too few tasks to hold one out, episodes are held out of an index of the sample instead."""
    tasks = [task_key(task_hash(trajectory)) for trajectory in sample]
    if len(set(tasks)) < min(_FEWEST_TASKS, len(sample)):
        tasks, index = list(range(len(sample))), TurnIndex(None, create=True)
        with index.writing():
            for task, trajectory in enumerate(sample):
                write_episode(index, library.rules, trajectory, task, toolbox.to_check(trajectory))
        library = Library(library.rules, index, index.next_id)
    return Ranker.fit(list(_trials(library, sample, tasks, toolbox)))


def _keep_episodes(trajectories: Iterable[Trajectory], path: Path) -> tuple[IndexManifest, list[Trajectory]]:
    """Write the episodes to `path`. Return what they hold, and a sample of them to learn from."""
    digest, toolbox, outputs, sample = sha256(), Toolbox(), OutputSchemas(), _Sample()
    episodes = turns = 0
    with gzip.open(path, "wb", compresslevel=1) as file, progress("Reading the logs") as advance:
        for trajectory in (trajectory for trajectory in trajectories if trajectory.turns):
            file.write(line := trajectory.to_line())
            digest.update(line)
            toolbox.add(trajectory)
            outputs.add(trajectory)
            sample.offer(trajectory)
            episodes, turns = episodes + 1, turns + len(trajectory.turns)
            advance(len(trajectory.turns))
    kept = sample.episodes()
    toolbox.infer()
    manifest = IndexManifest(
        fingerprint=digest.hexdigest()[:16],
        episodes=episodes,
        turns=turns,
        starts=common_starts(kept),
        declared_tools=list(toolbox.declared.values()),
        inferred_tools=list(toolbox.inferred.values()),
        output_schemas=outputs.found(),
        examples=_example_actions(kept),
        rules=Rules(),
    )
    return manifest, kept


class _Sample:
    """A random sample of episodes, and those with the first calls of each tool and the first of each domain."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._drawn: list[tuple[float, int, Trajectory]] = []
        self._rare: dict[int, Trajectory] = {}
        self._seen: Counter[str] = Counter()
        self._offered = self._drawn_turns = self._rare_turns = 0

    def offer(self, trajectory: Trajectory) -> None:
        self._offered += 1
        heapq.heappush(self._drawn, (self._random.random(), self._offered, trajectory))
        self._drawn_turns += len(trajectory.turns)
        while self._drawn_turns - len(self._drawn[0][2].turns) >= _SAMPLED_TURNS:
            self._drawn_turns -= len(heapq.heappop(self._drawn)[2].turns)
        if self._rare_turns < _SAMPLED_TURNS:
            calls = [read_call(turn.action) for turn in trajectory.turns]
            kinds = [f"domain {trajectory.domain}", *(call.tool for call in calls if call.is_tool_call)]
            if any(self._seen[kind] < _CALLS_OF_A_TOOL for kind in kinds):
                self._seen.update(kinds)
                self._rare[self._offered] = trajectory
                self._rare_turns += len(trajectory.turns)

    def episodes(self) -> list[Trajectory]:
        kept = self._rare | {number: trajectory for _, number, trajectory in self._drawn}
        return [kept[number] for number in sorted(kept)]


def _example_actions(trajectories: Sequence[Trajectory]) -> dict[str, list[str]]:
    actions: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for trajectory in trajectories:
        for turn in trajectory.turns:
            if turn.action.strip() and len(turn.action) <= 300 and not turn_failed(turn):
                actions[trajectory.domain][read_call(turn.action).tool].append(turn.action)
    return {
        domain: [Counter(group).most_common(1)[0][0] for group in sorted(kinds.values(), key=len, reverse=True)[:20]]
        for domain, kinds in actions.items()
    }


def _examples(trajectory: Trajectory) -> list[Example]:
    turns = [(read_call(turn.action), turn) for turn in trajectory.turns if not turn.instruction]
    return [Example(call, turn.observation, turn_failed(turn)) for call, turn in turns if call.is_tool_call]


def _trials(library: Library, sample: Sequence[Trajectory], tasks: list[int], toolbox: Toolbox) -> Iterator[Trial]:
    """Answer some of the sample's turns without their own task's logs."""
    places = [(episode, number) for episode, each in enumerate(sample) for number in range(len(each.turns))]
    length = sum(min(len(turn.observation), 3000) for each in sample for turn in each.turns) / max(1, len(places))
    chosen = set(random.Random(0).sample(places, min(_TRIALS, len(places), int(_TRIAL_CHARACTERS / (200 + length)))))
    with progress("Fitting the confidence", len(chosen)) as advance:
        for episode, trajectory in enumerate(sample):
            task, tools = tasks[episode], toolbox.to_check(trajectory)
            history = EpisodeState(library.rules, trajectory.initial_state, LoggedRows(library, task))
            for number, turn in enumerate(trajectory.turns):
                if (episode, number) in chosen:
                    yield _trial(Question(library, history, turn, tools, {}, task), turn)
                    advance()
                history.add(turn)


def _trial(question: Question, turn: Turn) -> Trial:
    candidates, truth = gather(question), turn.observation
    texts = [candidate.observation for candidate in candidates]
    right = [text == truth or bool(turn.verifier and verify(turn.verifier, truth, text)) for text in texts]
    close = [1.0 if hit else closeness(truth, text) for hit, text in zip(right, texts, strict=True)]
    return Trial([candidate.rule for candidate in candidates], features(question, candidates), right, close)
