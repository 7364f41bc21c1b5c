"""The recipe's sections for the stages, and for their validation, grounding, sizing and planning."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nextstate.data.reasoning import Rule
from nextstate.data.settings import StoredTemplate
from nextstate.endpoint.settings import Connection, Url, base_url
from nextstate.engine.settings import StageSettings
from nextstate.scoring.reward import KINDS
from nextstate.settings import Settings, StageName

DomainWeights = dict[str, Literal[0] | Annotated[float, Field(ge=0.01, le=100)]]
FUNCTION = r".+:\w+"
"""A user's function, as `FILE.py:NAME` or `MODULE:NAME`."""


class NextTokenSettings(StageSettings):
    length_discount: float = Field(0.0, ge=0, le=1)
    """At 0 every target token weighs the same, and at 1 every turn does, so that long pages do not drown the rest."""


class CptSettings(NextTokenSettings):
    batch_tokens: PositiveInt = 524_288
    """A step takes whole documents until it has this many tokens."""


class TeacherSettings(Connection):
    """Rejection sampling. Without a `model` there is none, and the reasoning is the data's own or written by rule."""

    model: str = ""
    """Its name at `url`. Without a URL: a folder, a hub id, or `self` for the model that SFT starts from."""
    url: Url = ""
    """An OpenAI-compatible server."""
    template: StoredTemplate | None = None
    """The system prompt for a URL's model. Default: `full`, with a request to reason first."""
    trajectories: PositiveInt | None = None
    """How many of the pool to ask about. Default: as many as SFT's steps can take."""
    turns: NonNegativeInt = 4
    """Drawn at random from each. 0 takes all."""
    rollouts: PositiveInt = 3
    """Answers to each turn, of which the judge picks the best."""
    threshold: float = Field(75, ge=0, le=100)
    """A turn whose best answer scores less is dropped. 75 is a mean mark of 4."""
    temperature: PositiveFloat = 1.0
    """The teacher's sampling temperature."""
    max_new_tokens: PositiveInt = 8192
    """A longer answer, reasoning included, is cut off and dropped."""

    @property
    def is_student(self) -> bool:
        return self.model == "self" and not self.url

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.url and not self.model:
            raise ValueError("a server may hold several models, so name one with sft.teacher.model")
        if "://" in self.model:
            raise ValueError("give the server as sft.teacher.url, and the model's name there as sft.teacher.model")
        if self.template and not self.url:
            raise ValueError("template goes with a url; a local teacher is prompted as it was trained")
        return self


class SftSettings(NextTokenSettings):
    batch_trajectories: PositiveInt = 32
    """Trajectories in a step, each with all of its turns."""
    reasoning: bool = True
    """False trains the model to answer at once, in GSPO too."""
    reasoning_rule: Rule = "quotes"
    """Writes reasoning where the data has none: `quotes` of earlier turns, or the state of a `shell`'s files."""
    learn_rule_reasoning: bool = True
    """False keeps rule-written reasoning out of the loss, so that a model that reasons already keeps its own way."""
    learn_prompts: bool = False
    """Also put actions and logged turns in the loss. That teaches a model from scratch to copy much sooner."""
    weights: DomainWeights = Field(default_factory=dict)
    """How often a trajectory of each domain is drawn, relative to the others. The default is 1, and 0 is never."""
    teacher: TeacherSettings = TeacherSettings()

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if self.teacher.model and set(self.weights.values()) - {1}:
            raise ValueError("a teacher's kept answers are not weighted; leave out sft.weights, or set each to 1")
        return self


class ServerSettings(Connection):
    """Inference servers for GSPO's rollouts. Without `urls`, the trainer samples."""

    urls: list[Annotated[str, AfterValidator(lambda url: base_url(url))]] = Field(default_factory=list)
    """For adapters and for the disk path, each must see the run folder under the same path as the trainer."""
    kind: Literal["vllm", "sglang", "nextstate"] = "vllm"
    """Decides the routes, and what a Slurm job starts. `nextstate serve --rollouts` has vLLM's routes."""
    transfer: Literal["auto", "direct", "disk"] = "auto"
    """`direct` broadcasts the weights, or sends a LoRA adapter alone. `auto` falls back to `disk`, with a warning."""
    count: NonNegativeInt = 0
    """Without `urls`, how many servers a Slurm job starts."""
    gpus: PositiveInt = 1
    """Of each server, for a Slurm job and for `nextstate plan`."""
    command: str = ""
    """The shell command that starts one. Default: that of `kind`."""
    concurrency: int = Field(256, ge=1, le=100_000)
    """Requests at a time to each server."""
    timeout: PositiveFloat = 3600
    """Seconds to wait for one completion, or for new weights to load."""


class GspoSettings(StageSettings):
    learning_rate: PositiveFloat = 1e-6
    """The peak rate."""
    best_by: Literal["loss", "score"] = "score"
    """GSPO does not minimise the loss, which often rises while its answers improve."""
    prompts: PositiveInt = 64
    """Turns in a step."""
    turns: PositiveInt = 1
    """How many of those turns come from one trajectory. The report found that more than one makes training collapse."""
    domains: list[str] = Field(default_factory=list)
    """A short way to give every other domain the weight 0. Default: all."""
    weights: DomainWeights = Field(default_factory=dict)
    """How often a trajectory of each domain is drawn, as in SFT."""
    group_size: int = Field(8, ge=2)
    """Completions sampled for each prompt."""
    minibatches: PositiveInt = 4
    """Updates made from one step's rollouts."""
    max_prompt_tokens: PositiveInt = 131_072
    """The turn is drawn from those whose prompt is no longer than this, or is the first if there is none."""
    max_new_tokens: PositiveInt = 8192
    """A longer completion is cut off, and its reward is 0."""
    temperature: PositiveFloat = 1.0
    """For sampling, and for the log-probs in the objective."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    ratio: Literal["sequence", "token"] = "sequence"
    """`token` is GRPO, which wants a clip range near 0.2."""
    clip_low: NonNegativeFloat = 3e-4
    """How far below 1 the sequence ratio is clipped."""
    clip_high: NonNegativeFloat = 4e-4
    """How far above 1 it is clipped."""
    reward: str = "rubric"
    """`rubric`, `rule`, `reference`, `real-or-simulated`, or your own function as `FILE.py:NAME` or `MODULE:NAME`."""
    rule_weight: float = Field(0.1, ge=0, le=1)
    """The verifier's share, on turns that have one. `reward` has the rest."""
    staleness: int = Field(0, ge=0, le=16)
    """The most steps that rollouts may lag. Above 0, servers sample while the trainer trains."""
    importance_cap: float = Field(2.0, ge=1)
    """The importance weight of a token that older weights may have sampled is truncated here."""
    refill: NonNegativeFloat | None = None
    """Further groups, as a multiple of `prompts`, for those with equal rewards. Default: 2 if overlapped, else 0."""
    server: ServerSettings = ServerSettings()

    @property
    def overlaps(self) -> bool:
        """Whether sampling goes on during training, which takes servers."""
        return bool(self.staleness and self.server.urls)

    @property
    def most_groups(self) -> int:
        """The most groups that a step may sample, refills included."""
        refill = (2 if self.overlaps else 0) if self.refill is None else self.refill
        return self.prompts + round(refill * self.prompts)

    @field_validator("reward")
    @classmethod
    def _known(cls, reward: str) -> str:
        if reward not in KINDS and not re.fullmatch(FUNCTION, reward):
            raise ValueError(f"give one of {', '.join(KINDS)}, or a function as FILE.py:NAME")
        return reward


class ValidationSettings(Settings):
    """What is measured. All stages share it, so that their figures can be compared."""

    trajectories: PositiveInt = 200
    """The most trajectories of the validation pool to use. The loss covers all their turns."""
    turns: PositiveInt = 200
    """The most of those turns to generate an answer to."""
    batch_turns: PositiveInt = 256
    """The most turns that one rank generates at once, which bounds the memory of their keys and values."""
    reward: str = Field("", pattern=f"^({FUNCTION})?$")
    """Your own function, which then decides the score. Default: in GSPO, `gspo.reward` if that is a function."""


class GroundingSettings(Settings):
    enabled: bool = False
    """Show SFT and GSPO the draft and nearest turns from other tasks' logs, and keep the logs in the run folder."""
    log_tokens: NonNegativeInt | None = None
    """Their budget in tokens. Default: twice the mean turn, up to an eighth of `data.max_tokens`."""
    left_out: float = Field(0.2, ge=0, le=1)
    """The share of turns that are shown none, so that the model also works without logs."""
    renamed: float = Field(0.0, ge=0, le=1)
    """The share of SFT's trajectories whose rare words and ids are replaced, so that it cannot learn them by heart."""


class SizingSettings(Settings):
    tokens: NonNegativeInt = 0
    """If set, SFT trains on about this many tokens, and the data decides its batch and the longest answers."""


class PlanSettings(Settings):
    """The hardware that `nextstate plan` checks a recipe against. Training uses what it is started on."""

    ranks: PositiveInt = 1
    """GPUs, or CPU processes."""
    stage_ranks: dict[Literal[StageName, "eval"], PositiveInt] = Field(default_factory=dict)
    """The ranks of stages, or of the evaluation, that run on another number."""
    device: Literal["cuda", "cpu"] = "cuda"
    """What a rank computes on."""
    memory_gib: PositiveFloat = 79
    """Of one rank. An 80 GB H100 has 79 GiB."""
    tokens_per_second: PositiveFloat | dict[StageName, PositiveFloat] | None = None
    """One rank's throughput, for all stages or by stage, from which hours are estimated."""
    measured: str = ""
    """A run folder, such as a short trial's, whose metrics give the throughput where none is stated."""
    tflops: PositiveFloat = 185
    """With neither: the TFLOP/s that a GPU achieves. Megatron-Bridge publishes this figure for the 35B on 16 H100s."""
    bandwidth: PositiveFloat = 2300
    """The GB/s at which decoding reads a GPU's memory: about 70% of an H100's peak."""
    answer_tokens: PositiveInt | None = None
    """A mean answer, reasoning included. Default: the mean turn, plus an eighth of `gspo.max_new_tokens` to reason."""
