"""CPT: packed trajectories and documents, with the loss on the turns that `data.loss_mask` kept."""

from nextstate.data.blend import Corpus
from nextstate.data.prepared import Prepared
from nextstate.engine.engine import Engine, Tree
from nextstate.engine.reading import NextTokenStage
from nextstate.model.forest import Sample
from nextstate.stages.settings import CptSettings


class Cpt(NextTokenStage):
    def __init__(self, data: Prepared, settings: CptSettings, seed: int):
        super().__init__(settings.steps, settings.length_discount)
        self.documents, self.settings = data.documents(seed), settings

    def read(self, step: int, position: int, engine: Engine) -> tuple[list[Tree], int]:
        documents, size = list[tuple[Corpus, int, int]](), 0
        while size < self.settings.batch_tokens:
            corpus, index = self.documents.locate(position + len(documents))
            documents.append((corpus, index, length := corpus.length(index)))
            size += length
        own = (documents[place] for place in engine.own_places([length for *_, length in documents]))
        return [[Sample(*corpus[index])] for corpus, index, _ in own], position + len(documents)
