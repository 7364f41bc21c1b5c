"""`prepare`: sources in, a prepared folder out. The manifest is written last, so a folder that has one is whole."""

import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from filelock import FileLock

from nextstate.atomic import atomic_path, write_text
from nextstate.data.importers.sources import ImportOptions, Source, split
from nextstate.data.knowledge import split_documents
from nextstate.data.preparation.encode import SHARD, ShardManifest, hash_content, verify_job
from nextstate.data.preparation.jobs import CachedJob, key_of, run_jobs
from nextstate.data.preparation.plan import CACHE, SHARDS, DataInputs, Plan, find_inputs, text_size
from nextstate.data.prepared import MANIFEST, Manifest, Part, Prepared
from nextstate.data.settings import POOLS, DataSettings, Pool
from nextstate.errors import UserError
from nextstate.machine import cores
from nextstate.progress import notice

_MARK = ".nextstate-prepared"


_SAMPLE_BYTES, _SAMPLE_PART = 16 << 20, 1 << 20
Scales = dict[str | None, float]
"""How many times larger than its sample each knowledge corpus is, and under None the sources."""
_QUICK_BYTES = 256 << 20
"""Up to this size, reading all prepared data to verify it takes under a second."""


def prepare(
    settings: DataSettings,
    tokenizer_source: str | None,
    out: Path,
    seed: int,
    thorough: bool = True,
    fingerprint: str = "",
) -> Prepared:
    """Do whatever is not done yet, and rebuild what is damaged. Without `tokenizer_source`, a tokenizer is trained.

    Several processes may call this at once: one works, and the others wait for its result. `thorough` is as for
    `verify_prepared`. If the result would not have the given `fingerprint`, this raises and replaces nothing.
    """
    inputs = find_inputs(settings, tokenizer_source, out, seed)
    if prepared := _finished(out, inputs, thorough):
        return prepared
    _claim(out)
    with FileLock(out / ".lock"):
        if prepared := _finished(out, inputs, thorough):
            return prepared
        manifest = _build(Plan(settings, inputs, out), tokenizer_source, seed, fingerprint)
    manifest.account.show()
    return Prepared(out)


def _build(plan: Plan, tokenizer_source: str | None, seed: int, fingerprint: str = "") -> Manifest:
    out = plan.out
    tokenizer, jobs = _shard_jobs(plan, tokenizer_source, seed, start=0)
    run_jobs("tokenise", jobs)
    manifest = _merge(plan, tokenizer, jobs)
    if fingerprint not in ("", manifest.content):
        raise UserError("the data has changed: the sources no longer give what this run was started with")
    (out / MANIFEST).unlink(missing_ok=True)
    with atomic_path(out / "tokenizer") as scratch:
        shutil.copytree(tokenizer, scratch)
    for stale in {*(out / CACHE).iterdir(), *(out / SHARDS).iterdir(), *out.glob(".partial-*")} - plan.folders:
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    write_text(out / MANIFEST, manifest.model_dump_json())
    return manifest


def verify_prepared(out: Path, thorough: bool) -> Prepared:
    """Open a prepared folder, and raise `Damaged` if one of its files is.

    Unless `thorough`, a large folder has only its files' sizes checked. Each record is checked when it is read.
    """
    prepared = Prepared(out)
    manifest = prepared.manifest
    paths = [part.path for parts in (*manifest.pools.values(), *manifest.corpora.values()) for part in parts]
    shards = sorted({(out / path).parent for path in (*paths, *(each.windows for each in manifest.external.values()))})
    size = sum(file.stat().st_size for shard in shards for file in shard.glob("*"))
    verify_job(prepared.tokenizer_path)
    with ThreadPoolExecutor(cores()) as threads:
        list(threads.map(partial(verify_job, contents=thorough or size <= _QUICK_BYTES), shards))
    return prepared


def prepare_shard(
    settings: DataSettings, tokenizer_source: str | None, out: Path, seed: int, index: int, count: int
) -> None:
    """The work of task `index` (from 0) of an array of `count`. `prepare` merges, once all of them have ended.

    Duplicates are judged on all the data, so a task that has read its share helps with the others' before it tokenises
    its own. It never waits for a task that has not started.
    """
    if not 0 <= index < count:
        raise UserError(f"there is no shard {index} of {count}: shards count from 0 to one less than their number")
    inputs = find_inputs(settings, tokenizer_source, out, seed)
    if not _finished(out, inputs):
        _claim(out)
        _, jobs = _shard_jobs(Plan(settings, inputs, out), tokenizer_source, seed, start=index / count)
        run_jobs("tokenise", jobs[index::count])


def prepare_sample(
    settings: DataSettings, tokenizer_source: str | None, out: Path, seed: int, stand_in: bool = False
) -> tuple[Prepared, Scales] | None:
    """Prepare evenly spaced parts of the inputs, or all of small ones. None if a file is large and cannot be split.

    With `stand_in`, tokens are those of a plain BPE, in place of a pretrained tokenizer that is not at hand.
    """
    inputs, scales = find_inputs(settings, tokenizer_source, out, seed), Scales()

    def sample(name: str | None, parts: list[Source]) -> list[Source]:
        chosen = parts[:: max(1, round(text_size(parts) / _SAMPLE_BYTES))]
        scales[name] = (text_size(parts) or 1) / (text_size(chosen) or 1)
        return chosen

    sources = sample(None, [part for each in inputs.sources for part in split(each, ImportOptions(), _SAMPLE_PART)])
    documents = {
        name: sample(name, [part for each in found for part in split_documents(each, _SAMPLE_PART)])
        for name, found in inputs.documents.items()
    }
    if text_size([*sources, *chain(*documents.values())]) > 8 * _SAMPLE_BYTES * len(scales):
        return None
    _claim(out)
    inputs = replace(inputs, sources=sources, documents=documents)
    _build(Plan(settings, inputs, out, stand_in, sampled=max(scales.values()) > 1), tokenizer_source, seed)
    return Prepared(out), scales


def _finished(out: Path, inputs: DataInputs, thorough: bool = False) -> Prepared | None:
    try:
        return verify_prepared(out, thorough) if Prepared(out).manifest.inputs == inputs.key else None
    except UserError:  # unfinished, damaged, or from another release
        return None


def _claim(out: Path) -> None:
    """Create or reuse `out`. Refuse a folder with other files in it, because preparing deletes stale files."""
    if out.is_file():
        raise UserError(f"{out} is a file. Prepared data needs a folder")
    out.mkdir(parents=True, exist_ok=True)
    names = [path.name for path in out.iterdir()]
    if names and _MARK not in names and not {MANIFEST, SHARDS, "tokenizer"} <= {*names}:
        raise UserError(f"{out} holds other files, such as {min(names)}. Prepare into a new or empty folder")
    (out / _MARK).touch()
    (out / CACHE).mkdir(exist_ok=True)
    (out / SHARDS).mkdir(exist_ok=True)


def _shard_jobs(plan: Plan, tokenizer_source: str | None, seed: int, start: float) -> tuple[Path, list[CachedJob]]:
    with suppress(UserError):  # there is no manifest to compare with
        if Prepared(plan.out).manifest.inputs != plan.inputs.key:
            notice(
                f"The settings or the sources differ from those that {plan.out} was prepared with. Preparing it again."
            )
    # A given tokenizer comes first: a mistake in its name should not wait for hours of reading.
    given = None if tokenizer_source is None else plan.given_tokenizer(tokenizer_source)
    chunks, documents = plan.scan(start)
    verdicts = plan.verdicts(chunks)
    tokenizer = given or plan.trained_tokenizer(chunks, verdicts)
    return tokenizer, plan.shards(chunks, verdicts, documents, tokenizer, seed)


def _merge(plan: Plan, tokenizer: Path, jobs: list[CachedJob]) -> Manifest:
    """Build the manifest that lists the shards' files."""
    pools: dict[Pool, list[Part]] = {pool: [] for pool in POOLS}
    corpora, external, contents = defaultdict[str, list[Part]](list), {}, []
    for job in jobs:
        shard, at = ShardManifest.model_validate_json((job.folder / SHARD).read_bytes()), f"{SHARDS}/{job.folder.name}"
        for pool, part in shard.pools.items():
            pools.setdefault(pool, []).append(part.model_copy(update={"path": f"{at}/{part.path}"}))
        for name, part in shard.corpora.items():
            corpora[name].append(part.model_copy(update={"path": f"{at}/{part.path}"}))
        for name, corpus in shard.external.items():
            external[name] = corpus.model_copy(update={"windows": f"{at}/{corpus.windows}"})
        plan.account.add(shard.account)
        contents.append(shard.content)
    settings, account = plan.settings, plan.account
    if not any(pools.values()):
        account.show()
        raise UserError("no trajectory is left to train on. The table above says why; check data.max_tokens")
    weights = [(name, settings.weights.get(name, 1.0)) for name in sorted([*corpora, *external])]
    return Manifest(
        inputs=plan.inputs.key,
        content=key_of(hash_content(tokenizer), contents, weights),
        settings=settings,
        pools=pools,
        corpora=corpora,
        external=external,
        account=account,
    )
