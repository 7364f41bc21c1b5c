"""Drills: supervised steps that teach a model to write commands, and nothing about when to use them.

RL cannot start from a model that never writes a valid command. A drill shows a goal, then commands drawn at random
from the names on the screen, each with a random output. So it teaches syntax and copying, and needs no environment.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from nextstate.agents.policy import AgentRenderer, Policy, Transcript, system_prompt
from nextstate.agents.tasks import DONE, Task
from nextstate.atomic import atomic_path
from nextstate.data.tokenizer import phrase_tokenizer
from nextstate.data.trajectory import Turn
from nextstate.engine.engine import Engine
from nextstate.engine.loop import train
from nextstate.engine.settings import LoggingSettings, ParallelSettings, StageSettings
from nextstate.engine.stage import NextToken, Stage, Update
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks
from nextstate.envs.policy import WORDS
from nextstate.envs.terminal.explorer import EXTENSIONS
from nextstate.model.forest import Sample
from nextstate.model.loading import open_weights

BATCH = 32
_COMMANDS = {"ls": 2, "cat F": 1, "echo V": 2, "rm F": 1, "cp F F": 3, "mv F F": 3, "echo W > F": 2, "echo W >> F": 2}
"""Command forms and their weights. Those with more names are harder and less often possible, so they weigh more."""
_ENDING = 0.25
_OUTPUTS = {"": 3, "F\n": 9, "W\n": 6, "cat: F: No such file or directory\n": 1, "bash: F: Permission denied\n": 1}
_PHRASES = [*(f"{program} " for program in ("cat", "echo", "rm", "cp", "mv")), " > ", " >> ", " the only file", "\n~$"]
_PHRASES += [": No such file or directory", ": Permission denied"]
_NAMES = {"F": re.compile(r"\w+\.\w+"), "V": re.compile(r"\$\w+"), "W": re.compile(r'(?<=")\w+(?=")|^\w+$')}
"""Files, variables and words."""


def exercise(task: Task, random: Random) -> list[Turn]:
    seen = {kind: pattern.findall(task.goal) for kind, pattern in _NAMES.items()}
    turns: list[Turn] = []
    while len(turns) < task.turns:
        if len(turns) > 1 and random.random() < _ENDING:
            return [*turns, Turn(action=DONE, observation="")]
        forms = [form for form in _COMMANDS if all(len(names) >= form.count(kind) for kind, names in seen.items())]
        (form,) = random.choices(forms, [_COMMANDS[form] for form in forms])
        names = {kind: random.sample(names, len(names)) for kind, names in seen.items()}
        command = " ".join(names[part].pop() if part in names else part for part in form.split())
        (form,) = random.choices(list(_OUTPUTS), list(_OUTPUTS.values()))
        kind = "F" if "F" in form else "W"
        name = random.choice(WORDS) + (f".{random.choice(EXTENSIONS)}" if kind == "F" else "")
        if form == f"{kind}\n":
            seen[kind].append(name)
        turns.append(Turn(action=command, observation=f"{command}\n{form.replace(kind, name)}~$"))
    return turns


def fresh_policy(tasks: Sequence[Task], seed: int) -> Policy:
    """A two-layer Llama with random weights, and a tokenizer made for the drills.

    A file's name is the same tokens in a goal, in a listing and in a command, so that the model can copy it.
    """
    random, texts = Random(seed), list[str]()
    for task in random.choices(tasks, k=1000):
        texts += [task.goal, *(turn.observation or turn.action for turn in exercise(task, random))]
    phrases = [system_prompt("terminal"), *_PHRASES, *(f".{extension}" for extension in EXTENSIONS)]
    tokenizer = phrase_tokenizer(texts, phrases, 2048)
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig.from_dict(
        shape
        | {"vocab_size": len(tokenizer), "head_dim": 48, "tie_word_embeddings": True, "initializer_range": 0.06}
        | {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    )
    return Policy(LlamaForCausalLM(config), tokenizer)


def drill(policy: Policy, tasks: Sequence[Task], steps: int, rate: float, seed: int, out: Path) -> None:
    """Train `policy` on drills in the engine's loop, and write the result to `out` as a Hugging Face folder."""
    if not steps:
        return policy.save(out)
    settings = StageSettings(
        steps=steps, optimizer="muon", learning_rate=rate, warmup=min(1, 10 / steps), decay=1 / 3, balance_weight=0
    )
    work, world = out.with_name(f"{out.name}-drills"), Ranks(device=policy.model.device)
    if (work / "initial").exists():  # drills go on with the tokenizer that they began with
        policy = Policy.load(work / "initial")
    else:
        policy.save(work / "initial")
    policy.model.to("meta")  # the engine loads its own copy
    engine = TorchEngine(open_weights(work / "initial"), settings, ParallelSettings(precision="fp32"), world)
    final = train(Drills(policy.renderer, tasks, seed), engine, work / "drills", LoggingSettings())
    with atomic_path(out) as folder:
        final.write(folder, engine.shapes)
    shutil.rmtree(work)


class Drills(Stage):
    """Next-token loss on the agent's commands in freshly drawn exercises."""

    def __init__(self, renderer: AgentRenderer, tasks: Sequence[Task], seed: int):
        self._renderer, self._tasks, self._seed = renderer, tasks, seed

    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        random = Random(f"drills {self._seed} {step}")
        yield NextToken([[self._sample(task, random)] for task in random.choices(self._tasks, k=BATCH)])

    def _sample(self, task: Task, random: Random) -> Sample:
        renderer, transcript = self._renderer, Transcript()
        asked = renderer.opening(system_prompt(task.domain), task.goal)
        for turn in exercise(task, random):
            transcript.add(asked)
            transcript.add(renderer.reply(turn.action), own=True)
            asked = renderer.observation(turn.observation)
        return Sample(np.array(transcript.tokens), np.array(transcript.own, dtype=bool))
