"""The recipe keys that the loop reads (those common to all stages, `[parallel]`, `[logging]`), and their checks."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nextstate.errors import UserError
from nextstate.model.config import ModelConfig
from nextstate.settings import Settings


class StageSettings(Settings):
    steps: NonNegativeInt = 1000
    """0 leaves the stage out."""
    epochs: PositiveFloat | None = None
    """Passes over the stage's data. If set, it decides the number of steps."""
    max_steps: PositiveInt | None = None
    """The most steps that `epochs` may come to."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon takes the hidden matrices and the experts. Everything else stays with AdamW."""
    learning_rate: PositiveFloat = 1e-5
    """The peak rate. Muon's updates are scaled to the size of AdamW's, so one rate serves both."""
    warmup: float = Field(0.05, ge=0, le=1)
    """The share of the steps over which the rate rises from zero."""
    decay: float = Field(0.5, ge=0, le=1)
    """The share of the steps, at the end, over which the rate falls to zero."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    balance_weight: NonNegativeFloat = 0.001
    """The coefficient of the experts' balance loss."""
    checkpoint_every: PositiveInt = 100
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept. A run falls back to an older one if the newest is damaged."""
    validate_every: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """Steps between validations or, below 1, a share of the stage's steps. 0 turns validation off."""
    validate_scores: bool = False
    """Also generate answers to validation turns, and score them."""
    best_by: Literal["loss", "score"] = "loss"
    """The validation figure that `keep_best` and `patience` go by. `score` implies `validate_scores`."""
    keep_best: bool = False
    """Hand on the weights that were best on validation, the stage's start included, instead of the last ones."""
    patience: NonNegativeInt = 0
    """Stop after this many validations in a row without a gain. 0 never stops early."""

    @property
    def scores(self) -> bool:
        """Whether validation generates answers."""
        return bool(self.validate_every) and (self.validate_scores or self.best_by == "score")

    @property
    def selects(self) -> bool:
        """Whether validation can change the stage's result."""
        return bool(self.validate_every and (self.keep_best or self.patience))

    def validates(self, step: int) -> bool:
        """Whether a validation follows this step. The start, which is step 0, and the last step always have one."""
        if not (every := self.validate_every):
            return False
        return step == self.steps or step % (every if every >= 1 else max(1, round(every * self.steps))) == 0

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 1."""
        rising = step / max(1.0, self.warmup * self.steps)
        falling = (self.steps - step + 1) / max(1.0, self.decay * self.steps)
        return self.learning_rate * min(1.0, rising, falling)


class ParallelSettings(Settings):
    """How work is divided between ranks. These change results only by rounding, so they may change on resuming."""

    engine: Literal["torch", "deepspeed"] = "torch"
    """`torch` is FSDP2 with expert and context parallelism; `deepspeed` is ZeRO."""
    precision: Literal["auto", "bf16", "mixed", "fp32"] = "auto"
    """The dtype of arithmetic; trained weights stay in fp32. `auto` is bf16 where the hardware has it.

    `mixed` keeps every tensor in fp32, and lets dense matrix products round their inputs where that is faster.
    """
    micro_batch_tokens: PositiveInt = 16_384
    """The most tokens in one forward pass of a context group. A larger trajectory or GSPO group runs alone."""
    recompute: bool | Literal["selective"] = False
    """Keep only each layer's input, and run it again in the backward pass. `selective` keeps attention's output too."""
    compile: bool = False
    """Run the layers of training through `torch.compile`. Not with LoRA, DeepSpeed or `expert` above 1."""
    expert: PositiveInt = 1
    """Ranks that divide the experts between them."""
    context: PositiveInt = 1
    """Ranks that divide each micro-batch's tokens between them."""
    shard: NonNegativeInt = 0
    """Ranks that share one copy of the weights; further ranks hold replicas (HSDP). 0 means all ranks."""
    offload: bool = False
    """Keep weights, gradients and optimiser state in CPU memory."""
    background_saves: bool = True
    """Write checkpoints from a copy in host memory while training goes on, if there is room for one."""
    zero_stage: Literal[2, 3] = 3
    """For the `deepspeed` engine."""


class LoggingSettings(Settings):
    """Metrics always go to `<stage>/metrics.jsonl`, and to TensorBoard files in `<stage>/tensorboard`."""

    wandb_project: str = ""
    """Also send them to this Weights & Biases project."""
    profile_steps: list[PositiveInt] = Field(default_factory=list)
    """Record these steps of each stage with torch's profiler, in `<stage>/profile`."""
    profile_ranks: list[NonNegativeInt] = Field(default_factory=lambda: [0])
    """The ranks that do so."""


def check_layout(parallel: ParallelSettings, stage: StageSettings, config: ModelConfig | None, ranks: int) -> None:
    """Raise if the parallel layout cannot run on `ranks` ranks. `config` is None for other architectures."""
    if parallel.engine == "deepspeed":
        if stage.optimizer == "muon":
            raise UserError("Muon needs whole matrices, and ZeRO flattens them; use adamw, or parallel.engine=torch")
        for key in ("expert", "context", "shard"):
            if getattr(parallel, key) != ParallelSettings.model_fields[key].default:
                raise UserError(f"parallel.{key} needs parallel.engine=torch; the deepspeed engine is ZeRO alone")
    if parallel.compile and (parallel.engine == "deepspeed" or parallel.expert > 1 or not config):
        raise UserError("parallel.compile needs our own layers, parallel.engine=torch and parallel.expert=1")
    for key, size in (("shard", parallel.shard or ranks), ("context", parallel.context), ("expert", parallel.expert)):
        if ranks % size:
            raise UserError(
                f"parallel.{key}={size} needs a multiple of {size} ranks, and this run has {ranks}. "
                f"Start it with torchrun, or lower parallel.{key}"
            )
    if parallel.shard % parallel.expert:
        raise UserError(f"parallel.expert={parallel.expert} must divide parallel.shard={parallel.shard}")
    if parallel.expert > 1 and not (config and config.num_experts):
        raise UserError("parallel.expert needs a Qwen3.5 or Qwen3-MoE model with experts; set it to 1")
    if parallel.context > 1 and not config:
        raise UserError("parallel.context needs a Qwen3.5, Qwen3, Qwen2 or Llama model; set it to 1")
    if config and config.num_experts % parallel.expert:
        raise UserError(f"parallel.expert={parallel.expert} must divide the model's {config.num_experts} experts")
    value_heads = config.linear_num_value_heads if config and config.recurs else 0
    if config and (config.num_attention_heads % parallel.context or value_heads % parallel.context):
        raise UserError(
            f"parallel.context={parallel.context} must divide the model's {config.num_attention_heads} attention heads"
            + (f" and its {value_heads} Gated DeltaNet value heads" if value_heads else "")
        )
