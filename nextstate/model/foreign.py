"""Any other causal language model of transformers, behind our interface. It shares no prefixes."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, Cache

from nextstate.errors import UserError
from nextstate.model.forest import Sample
from nextstate.model.language_model import LanguageModel, Scores
from nextstate.model.weights import Layout, Weights, read_descriptions


def load_with_transformers(folder: Path, dtype: torch.dtype | str) -> Any:
    """Load from safetensors, without remote code. A missing tensor is an error."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot load {folder} as a causal language model: {str(error).splitlines()[0]}") from error
    model, report = loaded
    if report["missing_keys"]:
        raise UserError(f"{folder} has no tensor {min(report['missing_keys'])}; is the checkpoint complete?")
    return model


class ForeignWeights(Weights):
    """Loaded by transformers, which knows how each architecture's checkpoints rename and fuse their tensors."""

    def __init__(self, folder: Path):
        model = load_with_transformers(folder, "auto")
        self.folder, self.config = folder, model.config.to_diff_dict()
        state = model.state_dict()
        self._tensors = {
            name: state[name] for name, _ in (*model.named_parameters(), *model.named_buffers()) if name in state
        }
        self.layout = Layout({name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self._tensors.items()})

    def read(self, name: str, shape: tuple[int, ...], rows: slice = slice(None)) -> Tensor:
        return self._tensors[name][rows]

    def read_carried(self, key: str) -> Tensor:
        return self._tensors[key]

    def descriptions(self) -> dict[str, bytes]:
        return read_descriptions(self.folder) | super().descriptions()


class ForeignModel(LanguageModel):
    shares_prefixes = False
    inner: Any

    def __init__(self, config: dict[str, Any]):
        super().__init__()
        with init_empty_weights(include_buffers=False):
            inner = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
        inner.tie_weights()
        # Dropout stays off: GSPO compares two passes over the same tokens.
        self.__dict__["inner"] = inner.eval()
        for name, child in inner.named_children():  # adopted one by one, so that parameters keep their names
            self.add_module(name, child)
        for layer in self.layers:
            layer.forward = partial(self._run_layer, layer.forward)

    @property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if type(module).__name__ in (self.inner._no_split_modules or ())]

    def forward(self, rows: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """The fp32 logits at `rows` of the flattened batch, and the cache.

        The rows are picked just before the head, so that whatever the model does to its logits still applies.
        """
        head = self.inner.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, hidden: hidden[0].flatten(0, 1)[rows][None]),
            torch.autocast(rows.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16),
        ):
            output = self.inner(**inputs)
        return output.logits[0].float(), next((each for each in output.values() if isinstance(each, Cache)), None)

    def score(self, samples: Sequence[Sample], temperature: float = 1.0) -> Scores:
        # Padding goes on the right, where a causal model cannot see it.
        tokens = pad_sequence([torch.as_tensor(sample.tokens) for sample in samples], batch_first=True).to(self.device)
        places = [row * tokens.shape[1] + np.flatnonzero(sample.supervised[1:]) for row, sample in enumerate(samples)]
        rows = torch.as_tensor(np.concatenate(places), device=self.device)
        logprobs = (self(rows, input_ids=tokens, use_cache=False)[0] / temperature).log_softmax(-1)
        entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
        return Scores(logprobs.gather(1, tokens.flatten()[rows + 1, None])[:, 0], entropy)

    @torch.no_grad()
    def decode(self, prompts: Sequence[Sequence[int]]) -> Generator[Tensor, Tensor, None]:
        """Yield each row's next logits [B, V], and be sent the tokens [B] that were drawn from them."""
        rows = [torch.tensor(prompt, device=self.device) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        # transformers is renaming this argument, one architecture at a time.
        cache_name, cache = "cache" if "cache" in signature(self.inner.forward).parameters else "past_key_values", None
        while True:
            width = tokens.shape[1]
            logits, cache = self(
                torch.arange(1, len(rows) + 1, device=self.device) * width - 1,
                input_ids=tokens,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
                use_cache=True,
                **{cache_name: cache},
            )
            tokens = (yield logits)[:, None]
            mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)

    def _run_layer(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(forward, *inputs, use_reentrant=False, **options)
        return forward(*inputs, **options)
