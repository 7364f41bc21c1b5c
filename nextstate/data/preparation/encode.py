"""The second pass: a chunk becomes a shard, with its trajectories by pool and its CPT documents as masked tokens."""

import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from operator import itemgetter
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from nextstate.checksums import CHECKSUMS, Damaged, verify_folder
from nextstate.data.filters import TOO_SHORT
from nextstate.data.loss_mask import loss_mask
from nextstate.data.messages import Template
from nextstate.data.pools import pools_of
from nextstate.data.preparation.jobs import Tick, hash_files
from nextstate.data.preparation.scan import EXACT, NEAR, Chunk
from nextstate.data.prepared import CRC, CUT_TURNS, UNFIT_TRAJECTORIES, Account, External, Part, document_crc, stamp_of
from nextstate.data.rendering import History, Renderer
from nextstate.data.settings import DataSettings, Pool
from nextstate.data.system_prompt import for_cpt
from nextstate.data.token_store import Document, MegatronCorpus, token_type, windows, write_indexed
from nextstate.data.trajectory import Trajectory
from nextstate.errors import UserError

SHARD = "shard.json"
BATCH_BYTES = 1 << 18
_DUPLICATES = {EXACT: "exact duplicates", NEAR: "near duplicates"}


class ShardManifest(BaseModel):
    """The contents of a shard's folder, with paths relative to it."""

    pools: dict[Pool, Part] = {}
    corpora: dict[str, Part] = {}
    external: dict[str, External] = {}
    account: Account
    content: str


def hash_content(folder: Path) -> str:
    """Hash a shard's or a tokenizer's files, without the manifest and checksums that describe them."""
    return hash_files([file for file in folder.iterdir() if file.name not in (SHARD, CHECKSUMS) and file.suffix != CRC])


def verify_job(folder: Path, contents: bool = True) -> None:
    """Raise `Damaged` if a job's folder is not as it was written. A shard without checksums has its hash checked."""
    if not folder.is_dir():
        raise Damaged(f"{folder} is missing")
    verify_folder(folder, contents)
    if contents and (folder / SHARD).exists() and not (folder / CHECKSUMS).exists():
        try:
            shard = ShardManifest.model_validate_json((folder / SHARD).read_bytes())
        except ValidationError:
            raise Damaged(f"{folder / SHARD} is damaged") from None
        if not shard.external and shard.content != hash_content(folder):
            raise Damaged(f"a file in {folder} is damaged or missing")


@lru_cache(maxsize=1)
def load_renderer(tokenizer: Path, template: Template) -> Renderer:
    from nextstate.data.tokenizer import load_tokenizer  # takes seconds, which a finished preparation need not spend

    return Renderer(load_tokenizer(tokenizer), template)


def _batches(chunk: Chunk, tick: Tick) -> Iterator[list[bytes]]:
    with chunk.lines.open("rb") as file:
        while lines := file.readlines(BATCH_BYTES):
            yield lines
            tick(len(lines))


def encode_trajectories(
    chunk: Chunk,
    verdicts: np.ndarray,
    validation_start: int,
    settings: DataSettings,
    tokenizer: Path,
    seed: int,
    folder: Path,
    tick: Tick,
) -> None:
    """Held-out tasks whose hash is `validation_start` or more go to the validation pool."""
    encoder, tasks = _Encoder(settings, tokenizer), chunk.column("task").view("<u8")[:, 0]
    pools: list[Pool] = [
        "validation" if pool == "test" and task >= validation_start else pool
        for pool, task in zip(pools_of(tasks, settings.pools), tasks.tolist(), strict=True)
    ]
    remaining = zip(verdicts.tolist(), pools, strict=True)
    for lines in _batches(chunk, tick):
        admitted = [row for line in lines if (row := encoder.admit(line, *next(remaining)))]
        histories = encoder.renderer.histories([encoder.within_reach(each, line) for each, _, line in admitted])
        for row, history in zip(admitted, histories, strict=True):
            encoder.add_trajectory(*row, history, seed)
    encoder.write(folder)


def encode_documents(
    chunk: Chunk, name: str, settings: DataSettings, tokenizer: Path, folder: Path, tick: Tick
) -> None:
    encoder = _Encoder(settings, tokenizer)
    for lines in _batches(chunk, tick):
        encoder.add_documents(name, [from_json(line) for line in lines])
    encoder.write(folder)


class _Encoder:
    """Collects one shard in memory, which the size of a chunk bounds."""

    def __init__(self, settings: DataSettings, tokenizer: Path):
        self.settings, self.renderer = settings, load_renderer(tokenizer, for_cpt(settings.template))
        self.dtype = token_type(len(self.renderer.tokenizer))
        self.account = Account()
        self.lines: dict[Pool, list[bytes]] = defaultdict(list)
        self.domains: dict[Pool, Counter[str]] = defaultdict(Counter)
        self.corpora: dict[str, list[Document]] = defaultdict(list)

    def admit(self, line: bytes, verdict: int, pool: Pool) -> tuple[Trajectory, Pool, bytes] | None:
        trajectory, reason = Trajectory.model_validate_json(line), _DUPLICATES.get(verdict)
        if verdict > 0:
            trajectory.demonstrations, trajectory.turns = trajectory.turns[:verdict], trajectory.turns[verdict:]
            self.account.count("few-shot turns, now demonstrations", 0, verdict)
            line, reason = (
                trajectory.to_line(),
                TOO_SHORT if len(trajectory.turns) < self.settings.fewest_turns else None,
            )
        if trajectory.simulated and pool in ("test", "validation"):
            reason = reason or "simulated, with a task of the test pool"
        if reason:
            self.account.count(reason, 1, len(trajectory.turns))
            return None
        return trajectory, pool, line

    def within_reach(self, trajectory: Trajectory, line: bytes) -> Trajectory:
        """Without the turns that cannot fit even as the longest tokens. Tokenising takes 100 times a text's memory."""
        most = self.settings.max_tokens * self.renderer.longest_token
        if len(line) <= most:
            return trajectory
        sizes = accumulate(len(turn.state) + len(turn.action) + len(turn.observation) for turn in trajectory.turns)
        reach = bisect_right(list(sizes), most)
        return (
            trajectory
            if reach == len(trajectory.turns)
            else trajectory.model_copy(update={"turns": trajectory.turns[:reach]})
        )

    def add_trajectory(self, trajectory: Trajectory, pool: Pool, line: bytes, history: History, seed: int) -> None:
        fit = bisect_right(history.answers, self.settings.max_tokens, key=itemgetter(1))
        if not fit:
            self.account.count(UNFIT_TRAJECTORIES, 1, len(trajectory.turns))
            return
        if fit < len(trajectory.turns):
            self.account.cut += 1
            self.account.count(CUT_TURNS, 0, len(trajectory.turns) - fit)
            del trajectory.turns[fit:]
            line = trajectory.to_line()
        length = history.answers[fit - 1][1]
        self.lines[pool].append(line)
        self.domains[pool][trajectory.domain] += 1
        self.account.count(pool, 1, fit)
        self.account.tokens[pool] += length
        if pool != "cpt":
            return
        mask, supervised = bytearray(length), False
        for (start, end), (category, target) in zip(history.answers, loss_mask(trajectory, seed), strict=False):
            self.account.categories[category] += 1
            if target or not self.settings.loss_mask:
                self.account.targets[category] += 1
                mask[start:end], supervised = b"\1" * (end - start), True
        if supervised:
            tokens = np.fromiter(history.tokens, self.dtype, length)
            self.corpora[trajectory.domain].append((tokens, np.frombuffer(mask, np.uint8)))
        else:
            self.account.targetless += 1

    def add_documents(self, name: str, documents: list[str]) -> None:
        texts = [self.renderer.markup.escape(text) for text in documents if text.strip()]
        self.account.documents[name] += len(texts)
        self.account.blank_documents += len(documents) - len(texts)
        end, most = self.renderer.tokenizer.eos_token_id, self.settings.max_tokens
        for ids in self.renderer.encode_all(texts):
            tokens = np.array(ids if end is None else [*ids, end], self.dtype)
            for start in range(0, len(tokens) - 1, most):  # a last window of one token has no target
                window = tokens[start : start + most]
                self.corpora[name].append((window, (np.arange(len(window)) > 0).view(np.uint8)))
                self.account.document_tokens[name] += len(window)

    def write(self, folder: Path) -> None:
        pools, corpora, checksums = {}, {}, {}
        for pool, lines in self.lines.items():
            with (folder / f"{pool}.jsonl").open("wb") as file:
                file.writelines(lines)
            np.cumsum([0, *map(len, lines)], dtype="<i8").tofile(folder / f"{pool}.offsets")
            checksums[f"{pool}{CRC}"] = list(map(zlib.crc32, lines))
            pools[pool] = Part(
                path=pool,
                count=len(lines),
                tokens=self.account.tokens[pool],
                domains=self.domains[pool],
                checksums=True,
            )
        for number, (name, documents) in enumerate(self.corpora.items()):
            path = f"tokens-{number}"  # a domain is any string, so it cannot name a file
            tokens, masks = zip(*documents, strict=True)
            write_indexed(folder / path, tokens)
            write_indexed(folder / f"{path}.mask", masks)
            checksums[f"{path}{CRC}"] = [document_crc(*document) for document in documents]
            corpora[name] = Part(path=path, count=len(tokens), tokens=sum(map(len, tokens)), checksums=True)
        for name, values in checksums.items():
            np.array(values, "<u4").tofile(folder / name)
        shard = ShardManifest(pools=pools, corpora=corpora, account=self.account, content=hash_content(folder))
        (folder / SHARD).write_text(shard.model_dump_json(), encoding="utf-8")


_WINDOWS = "windows.npy"
_SAMPLED_WINDOWS = 256


def index_external(
    name: str, prefix: Path, max_tokens: int, tokenizer: Path, template: Template, folder: Path, tick: Tick
) -> None:
    """Index a user's Megatron corpus for the blend, reading only its index and a sample of its tokens."""
    rows = windows(prefix, max_tokens)
    if not len(rows):
        raise UserError(f"data.documents.{name}: {prefix}.idx lists no document of two tokens or more")
    np.save(folder / _WINDOWS, rows)
    tokens, vocabulary = int(rows[:, 2].sum()), len(load_renderer(tokenizer, template).tokenizer)
    # Reading a sample finds another tokenizer's corpus now, and not hours into training.
    corpus, content = MegatronCorpus(prefix, folder / _WINDOWS, tokens, vocabulary), sha256(rows.tobytes())
    for index in range(0, len(rows), max(1, len(rows) // _SAMPLED_WINDOWS)):
        content.update(corpus[index][0].tobytes())
    account = Account()
    account.documents[name], account.document_tokens[name] = int((rows[:, 1] == 0).sum()), tokens
    external = External(prefix=prefix, stamp=stamp_of(prefix), windows=_WINDOWS, tokens=tokens, vocabulary=vocabulary)
    shard = ShardManifest(external={name: external}, account=account, content=content.hexdigest())
    (folder / SHARD).write_text(shard.model_dump_json(), encoding="utf-8")
