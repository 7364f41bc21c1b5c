"""A model that starts with the copying circuit copies before any training."""

import numpy as np
import pytest
import torch

from nextstate.errors import UserError
from nextstate.model.loading import materialize
from nextstate.model.weights import Initial
from nextstate.runs.recipe import load_recipe


def shape_of(recipe, **changes):
    return load_recipe([recipe], []).model.shape.for_tokens(1000).model_copy(update=changes)


@torch.no_grad()
def copied_share(shape, copying):
    """Of 40 random tokens that come again after 1,000 others."""
    tokens = np.random.default_rng(0).integers(1000, size=1040).tolist()
    model = materialize(Initial(shape, seed=0, copying=copying), torch.device("cpu"))
    return (model.logprobs([tokens + tokens[:40]])[0][-38:] > np.log(0.1)).float().mean()


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": False, "num_key_value_heads": 4}], ids=str)
def test_it_copies_from_far_back(changes):
    shape = shape_of("own-logs", num_experts=8, **changes)
    assert copied_share(shape, copying=True) > 0.7
    assert copied_share(shape, copying=False) == 0


def test_a_shape_without_room_for_the_circuit_is_refused():
    with pytest.raises(UserError, match=r"model\.copying=false"):
        Initial(shape_of("own-logs", partial_rotary_factor=1.0), seed=0, copying=True)
