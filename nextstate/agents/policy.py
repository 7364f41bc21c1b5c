"""The agent: a transformers causal language model, and its episode rendered as a chat.

The goal and the observations are user messages, and actions are replies. Tokens are only ever appended, so training
sees exactly the tokens that were sampled.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jinja2
import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast

from nextstate.atomic import atomic_path
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.envs.real import clip
from nextstate.errors import UserError
from nextstate.model.foreign import load_with_transformers
from nextstate.model.loading import default_device, locate

MAX_OBSERVATION = 2000
_PROMPTS = jinja2.Environment(loader=jinja2.PackageLoader("nextstate.agents", "prompts"), trim_blocks=True)
_FENCED = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)


def system_prompt(domain: str, **opening: Any) -> str:
    return _PROMPTS.get_template("system.jinja").render(domain=domain, **opening).strip()


@dataclass
class Transcript:
    tokens: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)
    """1 for each token that the agent wrote. Only those are trained on."""

    def add(self, tokens: list[int], own: bool = False) -> None:
        self.tokens += tokens
        self.own += [int(own)] * len(tokens)


class AgentRenderer(Renderer):
    """Renders the agent's chat. Replies start as they do in history, without a reasoning block."""

    def opening(self, system: str, goal: str) -> list[int]:
        escape = self.markup.escape
        return self.encode(self._before_system + escape(system) + self._before_first + escape(goal)) + self.cues[False]

    def observation(self, text: str) -> list[int]:
        return self.encode(self._before_next + self.markup.escape(clip(text, MAX_OBSERVATION))) + self.cues[False]

    def reply(self, action: str) -> list[int]:
        return self.encode(self.markup.escape(action) + self._end)

    def action(self, reply: list[int]) -> str | None:
        """The action in a reply, without any code fence that a chat model added. None if the reply was cut off."""
        if not reply or reply[-1] not in self.stop_tokens:
            return None
        text = self.markup.unescape(self.decode(reply[:-1]))
        return (fenced[1] if (fenced := _FENCED.search(text)) else text).strip()


class Policy:
    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerFast):
        self.model, self.renderer = model.to(default_device()), AgentRenderer(tokenizer)
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", 1 << 20)
        # A checkpoint's own top-k or penalties would sample from another policy than the one that is trained.
        stops = sorted(self.renderer.stop_tokens)
        model.generation_config = GenerationConfig(do_sample=True, top_k=0, eos_token_id=stops, pad_token_id=stops[0])

    @classmethod
    def load(cls, source: str | Path, frozen: bool = False) -> Self:
        """From a model folder, a hub id or a run folder.

        Weights are fp32, or small updates would round away. On a GPU, `frozen` ones are bf16.
        """
        folder = locate(source)
        if not (folder / "config.json").exists():
            raise UserError(f"{source} is an adapter; merge it first with: nextstate convert {source} merged/")
        dtype = torch.bfloat16 if frozen and default_device().type == "cuda" else torch.float32
        return cls(load_with_transformers(folder, dtype), load_tokenizer(folder))

    def save(self, folder: Path) -> None:
        with atomic_path(folder) as scratch:
            self.model.save_pretrained(scratch)
            self.renderer.tokenizer.save_pretrained(scratch)

    @torch.no_grad()
    def reply(self, prompts: Sequence[list[int]], max_tokens: int) -> list[list[int]]:
        """Samples at temperature 1. Each reply ends with a stop token, unless `max_tokens` came first."""
        width, device, stops = max(map(len, prompts)), self.model.device, self.renderer.stop_tokens
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        training = self.model.training
        self.model.eval()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            written = self.model.generate(tokens, attention_mask=mask, max_new_tokens=max_tokens, use_cache=True)
        self.model.train(training)
        rows = written[:, width:].tolist()
        return [row[: next((place + 1 for place, token in enumerate(row) if token in stops), None)] for row in rows]
