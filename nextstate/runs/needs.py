"""The memory that a recipe needs on one rank, for each stage, for GSPO's rollouts and for the evaluation.

Every input is as long as the recipe allows. No weights load.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from nextstate.engine.engine import compute_dtype
from nextstate.engine.memory import RUNTIME, Workload, estimate, sampler_peak, sampling_weights, while_sampling
from nextstate.inference.local import default_answer_tokens
from nextstate.inference.opening import CACHE_BYTES
from nextstate.model import drafting
from nextstate.model.cache_size import MAX_ROWS, CacheCosts, Room, usable
from nextstate.model.loading import hybrid_config, read_config, skeleton, with_adapters
from nextstate.runs.recipe import Recipe
from nextstate.settings import StageName

GIB = 2**30


@dataclass(frozen=True)
class Sampling:
    """Where answers are sampled, and in how much memory."""

    ranks: int
    served: bool
    answer_tokens: int
    peak: float
    """One rank's bytes. For a server, the least that it needs: it takes all that it is given."""
    budget: float
    """Of one rank's bytes, those that its cache may take."""
    fits: bool
    gpus_a_copy: int = 1
    """The GPUs that divide one copy of the weights."""

    def figures(self) -> dict[str, Any]:
        keys = ("ranks", "served", "answer_tokens", "fits")
        return {"memory_gib": self.peak / GIB} | {key: getattr(self, key) for key in keys}


class Needs:
    def __init__(self, recipe: Recipe):
        self.recipe, settings, gpu = recipe, recipe.model, recipe.plan.device == "cuda"
        if settings.init:
            described = read_config(settings.init)
        else:
            described = settings.shape.for_tokens(recipe.data.vocab_size).to_hugging_face()
        self.config, self.model = hybrid_config(described), skeleton(described)
        self.shapes, self._available = self.model.shapes, recipe.plan.memory_gib * GIB
        self.serving_dtype = torch.bfloat16 if gpu else torch.float32
        auto = recipe.parallel.precision == "auto"
        self.dtype = torch.bfloat16 if gpu and auto else compute_dtype(recipe.parallel.precision, torch.device("cpu"))
        if settings.lora_rank:
            with_adapters(self.model, settings.lora_rank, 1.0, self.dtype)

    def ranks(self, name: StageName | Literal["eval"]) -> int:
        return self.recipe.plan.stage_ranks.get(name, self.recipe.plan.ranks)

    def costs(self, dtype: torch.dtype) -> CacheCosts:
        assert self.config
        return CacheCosts.of(self.config, dtype)

    def training(self, name: StageName) -> dict[str, int]:
        """Bytes by part."""
        assert self.config
        return estimate(self.model, self.config, self.recipe.parallel, self._workload(name))

    def rollouts(self) -> Sampling:
        gspo, work = self.recipe.gspo, self._workload("gspo")
        if servers := len(gspo.server.urls) or gspo.server.count:
            return self._served(servers, gspo.server.gpus, self._longest_prompt("gspo"), gspo.max_new_tokens)
        assert work.sampled
        held = while_sampling(self.training("gspo")) + sampling_weights(self.model, self.recipe.parallel, work)
        return self._local(work.ranks, work.sampled, held, self.dtype, 0)

    def evaluation(self) -> Sampling:
        assert self.config
        recipe, context = self.recipe, self.config.max_position_embeddings
        answer = recipe.eval.max_new_tokens or default_answer_tokens(context, recipe.trained_answer_tokens)
        prompt = max(1, min(recipe.data.max_tokens, context - answer))
        if recipe.eval.urls:
            return self._served(len(recipe.eval.urls), recipe.gspo.server.gpus, prompt, answer)
        wanted = Room(MAX_ROWS, answer + drafting.LONGEST, MAX_ROWS, prompt)
        held = RUNTIME[recipe.plan.device] + self._weights()
        return self._local(self.ranks("eval"), wanted, held, self.serving_dtype, CACHE_BYTES)

    def _weights(self) -> int:
        return self.serving_dtype.itemsize * sum(map(math.prod, self.shapes.values()))

    def _local(self, ranks: int, wanted: Room, held: float, dtype: torch.dtype, prefix_cache: int) -> Sampling:
        free, device = self._available - held, self.recipe.plan.device
        _, sampler = sampler_peak(self.costs(dtype), wanted, free, device, prefix_cache)
        answer, budget = wanted.added - drafting.LONGEST, usable(free, device, prefix_cache)
        return Sampling(ranks, False, answer, held + sampler, budget, sampler <= free)

    def _served(self, servers: int, gpus: int, prompt: int, answer: int) -> Sampling:
        """Each server divides the weights and its cache between its GPUs."""
        costs = self.costs(self.serving_dtype)
        held = RUNTIME[self.recipe.plan.device] + self._weights() / gpus
        least = held + costs.cache(Room(1, answer, 1, prompt)) / gpus
        budget = usable(self._available - held, self.recipe.plan.device, 0)
        return Sampling(servers * gpus, True, answer, least, budget, least <= self._available, gpus)

    def _longest_prompt(self, name: StageName) -> int:
        return min(self.recipe.data.max_tokens, self.recipe.gspo.max_prompt_tokens if name == "gspo" else 2**63)

    def _workload(self, name: StageName) -> Workload:
        """A tree is never split, so the largest micro-batch may be one tree of more than `micro_batch_tokens`."""
        recipe, ranks = self.recipe, self.ranks(name)
        gspo, tree, sampled = recipe.gspo, self._longest_prompt(name), None

        def asked(prompts: int, answers: int, answer_tokens: int) -> Room:
            prompts = -(-prompts // ranks)
            return Room(prompts * answers, answer_tokens + drafting.LONGEST, prompts, self._longest_prompt(name))

        if recipe.stage(name).scores:
            turns = min(recipe.validation.turns, recipe.validation.batch_turns * ranks)
            sampled = asked(turns, 1, recipe.validation_answer_tokens)
        if name == "sft":  # each observation is in both the trunk and its branch
            teacher = recipe.sft.teacher
            tree += max(tree, teacher.turns * teacher.max_new_tokens if teacher.model else 0)
        elif name == "gspo":
            rollouts = asked(gspo.prompts, gspo.group_size, gspo.max_new_tokens)
            sampled = None if gspo.server.urls or gspo.server.count else rollouts.widened(sampled or Room())
            tree += gspo.group_size * gspo.max_new_tokens
        tokens, optimizer = max(tree, recipe.parallel.micro_batch_tokens), recipe.stage(name).optimizer
        return Workload(ranks, recipe.plan.device, self.dtype, optimizer, tokens, sampled, self._available)
