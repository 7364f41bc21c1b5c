"""Drills: supervised steps that teach a model to write commands, and nothing about when to use them.

RL cannot start from a model that never writes a valid command. A drill shows a goal, then commands drawn at random
from the names on the screen, each with a random output. So it teaches syntax and copying, and needs no environment.
"""

import re
from collections.abc import Sequence
from random import Random

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

from nextstate.agents.muon import Muon
from nextstate.agents.policy import Policy, Transcript, system_prompt
from nextstate.agents.task_env import DONE
from nextstate.agents.tasks import Task
from nextstate.data.tokenizer import train_tokenizer
from nextstate.data.trajectory import Trajectory, Turn
from nextstate.envs.policy import WORDS
from nextstate.envs.terminal.explorer import EXTENSIONS
from nextstate.progress import progress

BATCH = 32
_COMMANDS = {"ls": 2, "cat F": 1, "echo V": 2, "rm F": 1, "cp F F": 3, "mv F F": 3, "echo W > F": 2, "echo W >> F": 2}
"""With their weights: commands that need more names can be drawn less often, and are harder to learn."""
_ENDING = 0.25
_OUTPUTS = {"": 3, "F\n": 9, "W\n": 6, "cat: F: No such file or directory\n": 1, "bash: F: Permission denied\n": 1}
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
    """A two-layer Llama with random weights, and a tokenizer made for the drills."""
    random, system = Random(seed), system_prompt("terminal")
    sample = [
        Trajectory(
            id="", domain="terminal", turns=[Turn(action=task.goal, observation=system), *exercise(task, random)]
        )
        for task in random.choices(tasks, k=1000)
    ]
    tokenizer = train_tokenizer(sample, 2048, "compact")
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig.from_dict(
        shape
        | {"vocab_size": len(tokenizer), "head_dim": 48, "tie_word_embeddings": True, "initializer_range": 0.06}
        | {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    )
    return Policy(LlamaForCausalLM(config), tokenizer)


def drill(policy: Policy, tasks: Sequence[Task], steps: int, rate: float, seed: int) -> list[float]:
    """Returns each step's loss."""
    model, random, losses = policy.model.train(), Random(f"drills {seed}"), list[float]()
    torch.manual_seed(seed)
    optimizer = Muon(model, rate, momentum=0.95)
    with progress("drills", steps) as advance:
        for step in range(steps):
            loss = _loss(policy, [_transcript(policy, task, random) for task in random.choices(tasks, k=BATCH)])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = rate * min(1, (step + 1) / 10, 3 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            advance(status=f"loss {losses[-1]:.3f}")
    return losses


def _transcript(policy: Policy, task: Task, random: Random) -> Transcript:
    renderer, transcript = policy.renderer, Transcript()
    asked = renderer.opening(system_prompt(task.domain), task.goal)
    for turn in exercise(task, random):
        transcript.add(asked)
        transcript.add(renderer.reply(turn.action), own=True)
        asked = renderer.observation(turn.observation)
    return transcript


def _loss(policy: Policy, transcripts: list[Transcript]) -> torch.Tensor:
    model = policy.model
    tokens = pad_sequence([torch.tensor(each.tokens) for each in transcripts], batch_first=True).to(model.device)
    own = pad_sequence([torch.tensor(each.own[1:]) for each in transcripts], batch_first=True).to(model.device).bool()
    # Most positions predict nothing, and the head is the largest layer.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][own][None]):
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0]
    return F.cross_entropy(logits.float(), tokens[:, 1:][own])
