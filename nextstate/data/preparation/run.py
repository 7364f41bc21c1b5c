"""`prepare`: sources in, a prepared folder out. The manifest is written last, so a folder that has one is whole."""

import shutil
from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from nextstate.atomic import atomic_path, write_text
from nextstate.data.preparation.encode import SHARD, ShardManifest
from nextstate.data.preparation.jobs import CachedJob, hash_files, key_of, run_jobs
from nextstate.data.preparation.plan import CACHE, SHARDS, DataInputs, Plan, find_inputs
from nextstate.data.prepared import MANIFEST, Manifest, Part, Prepared
from nextstate.data.settings import POOLS, DataSettings, Pool
from nextstate.errors import UserError
from nextstate.progress import notice

_MARK = ".nextstate-prepared"


def prepare(settings: DataSettings, tokenizer_source: str | None, out: Path, seed: int) -> Prepared:
    """Do whatever is not done yet. Without `tokenizer_source`, a tokenizer is trained on the training pools.

    Several processes may call this at once: one works, and the others wait for its result.
    """
    inputs = find_inputs(settings, tokenizer_source, out, seed)
    if prepared := _finished(out, inputs):
        return prepared
    _claim(out)
    with FileLock(out / ".lock"):
        if prepared := _finished(out, inputs):
            return prepared
        plan = Plan(settings, inputs, out)
        tokenizer, jobs = _shard_jobs(plan, tokenizer_source, seed, start=0)
        run_jobs("tokenise", jobs)
        manifest = _merge(plan, tokenizer, jobs)
        (out / MANIFEST).unlink(missing_ok=True)
        with atomic_path(out / "tokenizer") as scratch:
            shutil.copytree(tokenizer, scratch)
        for stale in {*(out / CACHE).iterdir(), *(out / SHARDS).iterdir(), *out.glob(".partial-*")} - plan.folders:
            shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
        write_text(out / MANIFEST, manifest.model_dump_json())
    manifest.account.show()
    return Prepared(out)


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


def _finished(out: Path, inputs: DataInputs) -> Prepared | None:
    try:
        prepared = Prepared(out)
    except UserError:  # unfinished, or from another release
        return None
    return prepared if prepared.manifest.inputs == inputs.key else None


def _claim(out: Path) -> None:
    """Create or reuse `out`. Refuse a folder with other files in it, because preparing deletes stale files."""
    if out.is_file():
        raise UserError(f"{out} is a file. Prepared data needs a folder")
    out.mkdir(parents=True, exist_ok=True)
    names = [path.name for path in out.iterdir()]
    if names and _MARK not in names:
        raise UserError(f"{out} holds other files, such as {min(names)}. Prepare into a new or empty folder")
    (out / _MARK).touch()
    (out / CACHE).mkdir(exist_ok=True)
    (out / SHARDS).mkdir(exist_ok=True)


def _shard_jobs(plan: Plan, tokenizer_source: str | None, seed: int, start: float) -> tuple[Path, list[CachedJob]]:
    if (plan.out / MANIFEST).exists():
        notice(f"The settings or the sources differ from those that {plan.out} was prepared with. Preparing it again.")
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
            pools[pool].append(part.model_copy(update={"path": f"{at}/{part.path}"}))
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
        content=key_of(hash_files(list(tokenizer.iterdir())), contents, weights),
        settings=settings,
        pools=pools,
        corpora=corpora,
        external=external,
        account=account,
    )
