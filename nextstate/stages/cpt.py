"""CPT: packed trajectories and documents, with the loss on the turns that `data.loss_mask` kept."""

from collections.abc import Iterator

from nextstate.data.prepared import Prepared
from nextstate.engine.engine import Engine
from nextstate.engine.stage import NextToken, Stage, Update
from nextstate.model.forest import Sample
from nextstate.stages.settings import CptSettings


class Cpt(Stage):
    def __init__(self, data: Prepared, settings: CptSettings, seed: int):
        self.documents, self.settings = data.documents(seed), settings

    def updates(self, step: int, engine: Engine, metrics: dict[str, float]) -> Iterator[Update]:
        trees, size = [], 0
        while size < self.settings.batch_tokens:
            tokens, supervised = self.documents[self.position]
            trees.append([Sample(tokens, supervised)])
            size += len(tokens)
            self.position += 1
        yield NextToken(trees, self.settings.length_discount)
