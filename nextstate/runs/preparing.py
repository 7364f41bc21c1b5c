"""A run's data: recording `data.record`, preparing the sources, repairing damage, and checking the pools."""

from collections.abc import Sequence

from filelock import FileLock

from nextstate.checksums import Damaged
from nextstate.data.preparation.run import prepare, prepare_shard, verify_prepared
from nextstate.data.prepared import MANIFEST, Prepared
from nextstate.data.settings import DataSettings
from nextstate.envs.jobs import explorer_jobs
from nextstate.envs.real import RealEnvironment
from nextstate.envs.recorder import record_real
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.model.loading import locate
from nextstate.progress import notice
from nextstate.runs.folder import RunFolder
from nextstate.runs.recipe import Recipe
from nextstate.settings import STAGES, StageName
from nextstate.stages.order import check_domains

RECORDING_SEED = 0
"""Fixed, so that runs with different seeds share their recordings, and any other seed gives episodes to test on."""


def prepare_data(recipe: Recipe, run: RunFolder, thorough: bool) -> Prepared:
    """Prepare the run's data or, once training has started, verify it and rebuild what is damaged."""

    def build() -> Prepared:
        settings, fingerprint = with_recordings(recipe, run), run.data_fingerprint()
        return prepare(settings, tokenizer_source(recipe), run.data, recipe.seed, thorough, fingerprint)

    if not any(map(run.started, STAGES)):
        return build()
    try:
        if not (run.data / MANIFEST).exists():
            raise Damaged(f"{run.data / MANIFEST} is missing")
        data = verify_prepared(run.data, thorough)
    except Damaged as fault:
        notice(f"warning: {fault}. Preparing the data again")
        try:
            return build()
        except UserError as error:
            raise Damaged(f"{fault}, and cannot be rebuilt: {error}. Restore it or the sources") from error
    notice(f"Going on with the data in {run.data}. The sources are not read again once training has started.")
    return data


def prepare_share(recipe: Recipe, run: RunFolder, index: int, count: int) -> None:
    """Do share `index` of `count` of the preparation, as one task of a job array."""
    if any(map(run.started, STAGES)):
        return notice(f"Training has started in {run.path}, so its data is kept. A plain `prepare` verifies it.")
    prepare_shard(with_recordings(recipe, run, index), tokenizer_source(recipe), run.data, recipe.seed, index, count)


def tokenizer_source(recipe: Recipe) -> str | None:
    return str(locate(recipe.model.init, weights=False)) if recipe.model.init else None


def check_pools(recipe: Recipe, data: Prepared, stages: Sequence[StageName]) -> None:
    """Raise if one of these stages has nothing to train on, while the recipe can still change."""
    if "cpt" in stages:
        data.documents(recipe.seed)
    if "sft" in stages:
        check_domains("sft", data.pool("sft"), recipe.sft.weights)
    if "gspo" in stages:
        check_domains("gspo", data.pool("rl"), recipe.gspo.weights, recipe.gspo.domains)


def recording_environments(data: DataSettings) -> dict[str, RealEnvironment]:
    """Make every environment of `data.record`, so that a missing program shows before any recording starts."""
    environments = {domain: make_environment(domain) for domain, episodes in data.record.items() if episodes}
    if live := [environment for environment in environments.values() if environment.live]:
        raise UserError(
            f"data.record.{live[0].domain} would change {live[0].live} for real. "
            "Record it with `nextstate record`, and name that file in data.sources"
        )
    return environments


def with_recordings(recipe: Recipe, run: RunFolder, task: int = 0) -> DataSettings:
    """Record the episodes that the run still lacks, and add their files to the sources.

    The tasks of an array start at different domains. One records a domain, and the others wait for it.
    """
    data, files = recipe.data, run.recordings(recipe)
    environments = list(recording_environments(data).items())
    first = task % max(1, len(environments))
    for domain, environment in environments[first:] + environments[:first]:
        jobs = explorer_jobs(environment, data.record[domain], RECORDING_SEED)
        with FileLock(run.recorded / f".{domain}.lock"):
            notice(f"{files[domain]}: {record_real(environment, jobs, files[domain])}")
    return data.model_copy(update={"sources": [*data.sources, *map(str, files.values())]})
