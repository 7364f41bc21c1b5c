"""From a recipe to trained stages: prepare the data, choose each stage's starting model, train it and write it out."""

import gc
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from nextstate.atomic import atomic_path, lock_folder, write_json
from nextstate.data.preparation.run import prepare, prepare_shard
from nextstate.data.prepared import MANIFEST, Prepared
from nextstate.data.prompting import Prompting, common_starts
from nextstate.data.rendering import Renderer
from nextstate.data.settings import DataSettings
from nextstate.data.system_prompt import for_cpt
from nextstate.data.tokenizer import load_tokenizer
from nextstate.engine.deepspeed_engine import DeepSpeedEngine
from nextstate.engine.engine import Engine
from nextstate.engine.loop import train
from nextstate.engine.settings import ParallelSettings, StageSettings, check_layout
from nextstate.engine.stage import Stage
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks, join_world
from nextstate.envs.jobs import explorer_jobs
from nextstate.envs.recorder import record_real
from nextstate.envs.registry import make_environment
from nextstate.errors import UserError
from nextstate.kernels.paths import kernel_paths
from nextstate.model.loading import hybrid_config, locate, open_merged, open_weights, read_config, skeleton
from nextstate.model.lora import Adapted, add_lora, new_adapter
from nextstate.model.weights import Initial, Weights, read_json
from nextstate.progress import notice
from nextstate.runs.folder import RunFolder
from nextstate.runs.recipe import Recipe
from nextstate.runs.report import evaluate_run
from nextstate.scoring.reward import KINDS, RewardFunction
from nextstate.settings import STAGES, StageName
from nextstate.stages.cpt import Cpt
from nextstate.stages.gspo.prompts import Prompts, check_domains
from nextstate.stages.gspo.stage import Gspo
from nextstate.stages.sft.stage import Sft, TaughtSft
from nextstate.stages.sft.teacher import Teaching


def run_recipe(recipe: Recipe, out: Path) -> None:
    """Prepare the data, train every stage, and report."""
    with join_world() as world, open_run(recipe, out, world, STAGES) as folder:
        Prepared(folder.data).pool("test")  # if it is empty, say so before training
        for stage in STAGES:
            train_stage(recipe, stage, folder, world)
        world.once(lambda: evaluate_run(out, recipe.eval, recipe.seed))


def train_one_stage(recipe: Recipe, stage: StageName, out: Path) -> None:
    with join_world() as world, open_run(recipe, out, world, [stage]) as folder:
        train_stage(recipe, stage, folder, world)


def prepare_run(recipe: Recipe, out: Path, shard: str | None = None, teach: bool = False) -> None:
    """Prepare all the data, or the share `shard` (I/N) of it. `teach` also asks SFT's teacher."""
    if shard is None:
        with open_run(recipe, out, Ranks()) as folder:
            return teach_ahead(recipe, folder) if teach else None
    if teach:
        raise UserError("--teach needs all the data, so give it to the run that merges, without --shard")
    if any(recipe.data.record.values()):
        raise UserError("--shard cannot record. Run `nextstate record` first, and put data.sources for data.record")
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise UserError(f"--shard {shard}: write it as I/N, such as 0/8")
    prepare_shard(recipe.data, tokenizer_source(recipe), RunFolder(out).data, recipe.seed, int(index), int(count))


@contextmanager
def open_run(recipe: Recipe, out: Path, world: Ranks, stages: Sequence[StageName] = ()) -> Iterator[RunFolder]:
    """Check that these stages can run, claim the folder, and see that its data is prepared."""
    run = RunFolder(out)
    # A finished stage needs no layout, so one process can evaluate what a cluster trained.
    unfinished = world.once(lambda: [name for name in stages if getattr(recipe, name).steps and not run.finished(name)])
    check_recipe(recipe, world, unfinished)
    with ExitStack() as held:

        def lock() -> None:
            held.enter_context(lock_folder(out))

        world.once(lock)
        world.once(lambda: run.adopt(recipe))
        world.once(lambda: _prepare(recipe, run, unfinished))
        yield run


def check_recipe(recipe: Recipe, world: Ranks, stages: Sequence[StageName]) -> None:
    """Find now what would otherwise show only when the stages before had finished."""
    init, teacher = recipe.model.init, recipe.sft.teacher
    config = hybrid_config(world.once(lambda: read_config(init))) if init else recipe.model.shape
    if stages and not init and "shape" not in recipe.model.model_fields_set:
        raise UserError("the recipe names no model. Put a shipped one before it, such as quickstart, or set model.init")
    for name in stages:
        check_layout(recipe.parallel, getattr(recipe, name), config, world.size)
    if "sft" in stages and teacher.model and not teacher.url and not teacher.is_student:
        world.once(lambda: read_config(teacher.model))
    if "gspo" in stages and recipe.gspo.reward not in KINDS:
        world.together(lambda: RewardFunction(recipe.gspo.reward).name)


def _prepare(recipe: Recipe, run: RunFolder, stages: Sequence[StageName]) -> None:
    if any(map(run.started, STAGES)) and (run.data / MANIFEST).exists():
        notice(f"Going on with the data in {run.data}. The sources are not read again once training has started.")
        data = Prepared(run.data)
    else:
        data = prepare(with_recordings(recipe.data, run.recorded), tokenizer_source(recipe), run.data, recipe.seed)
    run.adopt_data(data.fingerprint)
    # An empty pool must show now, while the recipe can still change.
    if "cpt" in stages:
        data.documents(recipe.seed)
    if "sft" in stages:
        data.pool("sft")
    if "gspo" in stages:
        check_domains(data.pool("rl"), recipe.gspo.domains)


def tokenizer_source(recipe: Recipe) -> str | None:
    return str(locate(recipe.model.init, weights=False)) if recipe.model.init else None


def train_stage(recipe: Recipe, name: StageName, run: RunFolder, world: Ranks) -> None:
    settings = getattr(recipe, name)
    if world.once(lambda: run.finished(name)) or not settings.steps:
        if world.first:
            notice(f"{name}: {'already finished' if settings.steps else f'left out, as {name}.steps is 0'}")
        return
    data = Prepared(run.data)
    renderer = Renderer(load_tokenizer(data.tokenizer_path), recipe.data.template)
    before = world.once(lambda: run.predecessor(name))
    origin = str(run.model(before)) if before else recipe.model.init
    start = world.once(lambda: locate(origin)) if origin else None
    # GSPO improves the way of answering that it finds: with reasoning, unless the model has had only CPT.
    inherited = name == "gspo" and start is not None and Prompting.read(start).reasoning
    reasoning = recipe.sft.reasoning and (name == "sft" or inherited)
    template = for_cpt(recipe.data.template) if name == "cpt" else recipe.data.template

    def describe(folder: Path) -> None:
        renderer.tokenizer.save_pretrained(folder)
        # A base model's config may not name the token that ends a reply, and a server would write on past it.
        file = folder / "generation_config.json"
        write_json(file, (read_json(file) if file.exists() else {}) | {"eos_token_id": sorted(renderer.stop_tokens)})
        Prompting(template=template, reasoning=reasoning, starts=common_starts(data.sample(100))).write(folder)

    def export(checkpoint: Path) -> None:
        for abandoned in (run.path / name).glob(".partial-*"):  # left by a killed run; the folder's lock is ours
            shutil.rmtree(abandoned, ignore_errors=True)
        with atomic_path(run.model(name)) as folder:
            open_weights(checkpoint).write(folder, engine.shapes)

    with closing(make_stage(recipe, name, data, renderer, reasoning, run.path / name, world)) as stage:
        weights = _pretrained(recipe, start) if start else _from_scratch(recipe, renderer)
        engine = make_engine(weights, settings, recipe.parallel, world)
        if world.first:
            _announce(f"{name}: {settings.steps:,} steps from {origin or 'scratch'}", engine)
        final = train(stage, engine, run.path / name, recipe.logging, describe)
    world.once(lambda: export(final))


def _announce(work: str, engine: Engine) -> None:
    world = engine.world
    notice(f"{work}, in {str(engine.dtype).removeprefix('torch.')} on {world.size} x {world.device.type}")
    if world.device.type == "cuda" and engine.model.shares_prefixes:
        notice("; ".join(f"{op}: {path}" for op, path in kernel_paths(world.device, engine.dtype).items()))


def make_stage(
    recipe: Recipe, name: StageName, data: Prepared, renderer: Renderer, reasoning: bool, folder: Path, world: Ranks
) -> Stage:
    if name == "cpt":
        return Cpt(data, recipe.cpt, recipe.seed)
    if name == "gspo":
        prompts = Prompts(data.pool("rl"), renderer, recipe.gspo, recipe.seed, reasoning)
        return Gspo(prompts, recipe.judge, recipe.fingerprint("gspo"), folder, world)
    if recipe.sft.teacher.model:
        return TaughtSft(_teaching(recipe, data, folder), renderer, world)
    return Sft(data.pool("sft"), renderer, recipe.sft, recipe.seed)


def teach_ahead(recipe: Recipe, run: RunFolder) -> None:
    """Ask a teacher that is not the student now, so that no training hardware waits for it."""
    if not recipe.sft.teacher.model or recipe.sft.teacher.is_student:
        raise UserError("--teach needs sft.teacher.model, and one other than self")
    if not run.started("sft"):
        _teaching(recipe, Prepared(run.data), run.path / "sft").run(Ranks())


def _teaching(recipe: Recipe, data: Prepared, folder: Path) -> Teaching:
    return Teaching(recipe.sft, recipe.judge, recipe.seed, recipe.fingerprint("cpt"), data, folder)


def make_engine(weights: Weights, settings: StageSettings, parallel: ParallelSettings, world: Ranks) -> Engine:
    gc.collect()  # an earlier stage's model refers to itself through its hooks, and holds its memory until now
    return (DeepSpeedEngine if parallel.engine == "deepspeed" else TorchEngine)(weights, settings, parallel, world)


def _from_scratch(recipe: Recipe, renderer: Renderer) -> Weights:
    shape = recipe.model.shape.for_tokens(len(renderer.tokenizer))
    return Initial(shape, recipe.seed, renderer.tokenizer.eos_token_id)


def _pretrained(recipe: Recipe, start: Path) -> Weights:
    """With LoRA, one adapter goes on from stage to stage, on a base that never changes."""
    model = recipe.model
    if not model.lora_rank:
        return open_merged(start)
    weights = open_weights(start)
    if isinstance(weights, Adapted):
        if (weights.rank, weights.peft["lora_alpha"]) != (model.lora_rank, model.lora_alpha):
            raise UserError(
                f"{start} is an adapter with another rank or alpha; merge it with `nextstate convert` first"
            )
        return weights
    adapted = skeleton(weights.config)
    add_lora(adapted, model.lora_rank, 1.0)
    base = str(start.resolve()) if Path(model.init).expanduser().exists() else model.init
    return new_adapter(weights, base, adapted.shapes, model.lora_rank, model.lora_alpha, recipe.seed)


SEED = 0
"""Not the recipe's: runs of several seeds then share their data, and any other seed gives episodes to test on."""


def with_recordings(data: DataSettings, folder: Path) -> DataSettings:
    """Record what `folder` still lacks, and add its files to the sources."""
    # All are made first, so that a missing program does not wait for an hour of recording.
    environments = {domain: make_environment(domain) for domain, episodes in data.record.items() if episodes}
    if live := [environment for environment in environments.values() if environment.live]:
        raise UserError(
            f"data.record.{live[0].domain} would change {live[0].live} for real. "
            "Record it with `nextstate record`, and name that file in data.sources"
        )
    files = []
    for domain, environment in environments.items():
        files.append(file := folder / f"{domain}.jsonl")
        notice(f"{file}: {record_real(environment, explorer_jobs(environment, data.record[domain], SEED), file)}")
    return data.model_copy(update={"sources": [*data.sources, *map(str, files)]})
