"""Hours on GPUs from arithmetic alone, for a plan with no measured throughput. None of this was calibrated on a GPU.

Training and reading prompts are bound by arithmetic, at `plan.tflops`. A decoding step reads its weights and its
cache at `plan.bandwidth`, and has a fixed cost for each layer. A batch lasts as long as its slowest answer.
"""

import math

from nextstate.engine.metrics import flops_of
from nextstate.model.cache_size import Room
from nextstate.runs.grounded import CALIBRATION_TURNS
from nextstate.runs.needs import Needs, Sampling
from nextstate.runs.recipe import Recipe
from nextstate.runs.sizing import DataSize
from nextstate.settings import StageName

_LAYER_SECONDS = {False: 1e-3, True: 1.5e-4}
"""By whether a server decodes: we launch about sixty kernels a layer from Python, and it replays a CUDA graph."""
_SLOWEST = 4
"""The longest answer of a batch, in mean answers."""


def assumed_size(recipe: Recipe) -> DataSize:
    """For data that cannot be read yet: trajectories of an eighth of `data.max_tokens`, in 32 turns."""
    tokens = recipe.data.max_tokens / 8
    return DataSize(1, tokens, {}, tokens, turn_tokens=tokens / 32, turns_kept=0, turns_too_long=0)


class Speeds:
    def __init__(self, recipe: Recipe, needs: Needs, size: DataSize):
        """`recipe` is the one that `size` has filled in."""
        assert needs.config
        self._recipe, self._needs, self._size, self._config = recipe, needs, size, needs.config
        self._costs, self._prompt = needs.costs(needs.serving_dtype), size.trajectory_tokens / 2
        usual = size.turn_tokens + recipe.sft.reasoning * recipe.gspo.max_new_tokens / 8
        self._answer = recipe.plan.answer_tokens or min(usual, recipe.gspo.max_new_tokens)

    def assumptions(self, data_known: bool) -> str:
        plan, size = self._recipe.plan, self._size
        data = "" if data_known else f"trajectories of {size.trajectory_tokens:,.0f} tokens in 32 turns, "
        return (
            f"Arithmetic assumes {data}answers of {self._answer:,.0f} tokens, and {plan.tflops:g} TFLOP/s and "
            f"{plan.bandwidth:,g} GB/s a GPU. It leaves out judges and validation."
        )

    def stage(self, name: StageName, steps: int) -> float:
        """Hours, with GSPO's rollouts."""
        ranks, gspo = self._needs.ranks(name), self._recipe.gspo
        if name != "gspo":
            tokens = self._size.step_tokens(self._recipe, name)
            return steps * self._seconds(tokens, tokens / 2, self._prompt) / ranks / 3600
        prompt, answers = min(self._prompt, gspo.max_prompt_tokens), gspo.group_size * self._answer
        group = self._seconds(prompt, 0, prompt / 2) + self._seconds(answers, answers, prompt + self._answer / 2)
        # A mini-batch takes one more forward pass for its old log-probs. Without servers, the first needs none.
        served = self._needs.rollouts().served
        training = steps * gspo.prompts * group * (1 + (1 - (not served) / gspo.minibatches) / 3) / ranks / 3600
        return (max if served and gspo.staleness else sum)([training, self.rollouts(steps)])

    def rollouts(self, steps: int) -> float:
        gspo, where = self._recipe.gspo, self._needs.rollouts()
        return steps * self._sampling(where, gspo.prompts / where.ranks, gspo.group_size, self._prompt) / 3600

    def evaluation(self) -> float:
        """Each stage, the last again with the logs, the last two sampled, and the fit of the confidence."""
        recipe, size, where = self._recipe, self._size, self._needs.evaluation()
        settings, turns = recipe.eval, size.trajectory_tokens / max(1, size.turn_tokens)
        passes = [(settings.trajectories, 1)] * (len(recipe.stages) + bool(settings.log_turns))
        if "gspo" in recipe.stages[1:] and settings.sampled_trajectories:
            passes += [(settings.sampled_trajectories, settings.samples)] * 2
        if recipe.data.validation:
            passes.append((math.ceil(CALIBRATION_TURNS / max(1, turns)), 1))
        shares = ((count / where.ranks if where.served else -(-count // where.ranks), group) for count, group in passes)
        return sum(self._sampling(where, share * turns, group, size.turn_tokens) for share, group in shares) / 3600

    def _sampling(self, where: Sampling, prompts: float, group: int, read: float) -> float:
        """One GPU's seconds to read `read` new tokens of each of `prompts`, and answer each `group` times."""
        costs, answer, rows = self._costs, min(self._answer, where.answer_tokens), prompts * group
        if where.served:  # a paged cache holds each answer at its own length
            at_once = min(rows, max(1, where.budget / (costs.state + (self._prompt / group + answer) * costs.token)))
        else:
            wanted = Room(math.ceil(rows), where.answer_tokens, math.ceil(prompts), round(2 * self._prompt))
            at_once = costs.largest(wanted, where.budget).rows
        # Continuous batching keeps the batch full until the last answers, which run on alone.
        steps = max(0, rows - at_once) * answer / at_once + min(where.answer_tokens, _SLOWEST * answer)
        gpus = where.gpus_a_copy
        weights = steps * self._weights_read(gpus * rows * answer / steps) / gpus
        cache = rows * answer * (2 * costs.state + (self._prompt / group + answer / 2) * costs.token)
        fixed = steps * self._config.num_hidden_layers * _LAYER_SECONDS[where.served]
        reading = prompts * self._seconds(read, 0, self._prompt - read / 2) / 3
        return fixed + (weights + cache) / (self._recipe.plan.bandwidth * 1e9) + reading

    def _weights_read(self, rows: float) -> float:
        """The bytes of bf16 weights that one step touches, with even routing."""
        config, shapes = self._config, self._needs.shapes
        touched = 1 - (1 - config.num_experts_per_tok / config.num_experts) ** rows if config.num_experts else 0
        return 2 * sum(math.prod(shape) * (touched if ".experts." in name else 1) for name, shape in shapes.items())

    def _seconds(self, tokens: float, targets: float, context: float) -> float:
        """One GPU's forward and backward pass over tokens that each attend to `context` others."""
        flops = flops_of(self._config, self._needs.shapes, tokens, targets, tokens * context)
        return flops / (self._recipe.plan.tflops * 1e12)
