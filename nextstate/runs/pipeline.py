"""From a recipe to trained stages: prepare the data, choose each stage's starting model, train it and write it out."""

import gc
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from nextstate.atomic import lock_folder, write_json
from nextstate.checksums import CHECKSUMS, Damaged
from nextstate.data.pools import held_out_sample
from nextstate.data.prepared import Prepared
from nextstate.data.prompting import FILE as PROMPTING_FILE
from nextstate.data.prompting import Prompting, common_starts, echoing_domains
from nextstate.data.rendering import Renderer
from nextstate.data.system_prompt import for_cpt
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory
from nextstate.engine.deepspeed_engine import DeepSpeedEngine
from nextstate.engine.engine import Engine
from nextstate.engine.loop import train
from nextstate.engine.saving import checkpoints, export_model, verify_together
from nextstate.engine.settings import ParallelSettings, StageSettings, check_layout
from nextstate.engine.stage import Stage
from nextstate.engine.torch_engine import TorchEngine
from nextstate.engine.world import Ranks, join_world, long_timeouts
from nextstate.errors import UserError
from nextstate.inference.world_model import ForgettingModel, WorldModel
from nextstate.kernels.paths import kernel_paths
from nextstate.model.loading import hybrid_config, locate, open_merged, open_weights, read_config, skeleton
from nextstate.model.lora import CONFIG as ADAPTER_CONFIG
from nextstate.model.lora import Adapted, add_lora, new_adapter
from nextstate.model.weights import Initial, Weights, read_json
from nextstate.progress import notice
from nextstate.runs.folder import RunFolder
from nextstate.runs.grounded import calibrate, index_logs, retrieval_for
from nextstate.runs.preparing import check_pools, prepare_data, prepare_share
from nextstate.runs.recipe import Recipe
from nextstate.runs.report import evaluate_run, load_local
from nextstate.runs.sizing import DataSize, fit_to_data
from nextstate.runs.spread import Load, with_all_ranks
from nextstate.scoring.reward import KINDS, RewardFunction
from nextstate.settings import STAGES, StageName
from nextstate.stages.cpt import Cpt
from nextstate.stages.gspo.prompts import Prompts
from nextstate.stages.gspo.stage import Gspo
from nextstate.stages.retrieval import Retrieval
from nextstate.stages.sft.stage import Sft, TaughtSft
from nextstate.stages.sft.teacher import Teaching
from nextstate.stages.validation import Generating, Validation, choose_turns


def run_recipe(recipe: Recipe, out: Path) -> None:
    """Prepare the data, train every stage, and report."""
    with join_world() as world, open_run(recipe, out, world, STAGES) as folder:
        Prepared(folder.data).pool("test")  # if it is empty, say so before training
        for stage in STAGES:
            train_stage(recipe, stage, folder, world)
        if recipe.eval.urls:
            world.once(lambda: _conclude_on_servers(recipe, folder))
        else:
            with_all_ranks(world, load_local, partial(_conclude, recipe, folder))


def _conclude_on_servers(recipe: Recipe, run: RunFolder) -> None:
    from nextstate.inference.served import ServedFolder  # the SDK is slow to import

    server = recipe.gspo.server
    with ExitStack() as last:

        def load(folder: Path) -> WorldModel:
            last.close()
            served = ServedFolder(folder, server.kind, recipe.eval.urls, server.concurrency, server.timeout)
            return ForgettingModel(last.enter_context(served))

        _conclude(recipe, run, load)


def _conclude(recipe: Recipe, run: RunFolder, load: Load) -> None:
    recipe = fit_to_data(recipe, data := Prepared(run.data))
    calibrate(recipe, run, data, load)
    own = sorted({recipe.gspo.reward if "gspo" in recipe.stages else "", recipe.validation.reward} - {"", *KINDS})
    evaluate_run(run.path, recipe.eval, recipe.seed, load, metrics=own, threads=recipe.judge.concurrency)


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
    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal()):
        raise UserError(f"--shard {shard}: write it as I/N, such as 0/8")
    prepare_share(recipe, RunFolder(out), int(index), int(count))


@contextmanager
def open_run(recipe: Recipe, out: Path, world: Ranks, stages: Sequence[StageName] = ()) -> Iterator[RunFolder]:
    """Check that these stages can run, lock the folder, and prepare or repair its data.

    Without `stages` it only prepares, and then verifies all the data however large it is.
    """
    run = RunFolder(out)
    # A finished stage needs no layout, so one process can evaluate what a cluster trained.
    unfinished = world.once(lambda: [name for name in stages if name in recipe.stages and not run.finished(name)])
    check_recipe(recipe, world, unfinished)
    with ExitStack() as held:

        def begin() -> None:
            held.enter_context(lock_folder(out))
            run.remove_leftovers()
            adopted = run.adopt(recipe)
            data = prepare_data(adopted, run, thorough=not stages)
            run.adopt_data(data.fingerprint)
            if shown := unfinished if stages else adopted.stages:
                DataSize.of(data).show(adopted, shown)
            check_pools(adopted, data, unfinished)
            if adopted.grounding.enabled:
                index_logs(adopted, run, data)

        world.once(begin)
        yield run


def check_recipe(recipe: Recipe, world: Ranks, stages: Sequence[StageName]) -> None:
    """Raise now for mistakes that would otherwise show only after the earlier stages had finished."""
    init = recipe.model.init
    config = hybrid_config(world.once(lambda: read_config(init))) if init else recipe.model.shape
    check_files(recipe, world, stages)
    if stages and recipe.parallel.compile and recipe.model.lora_rank:
        raise UserError("parallel.compile does not work with LoRA; set it to false")
    if any(map(recipe.is_judged, stages)):
        recipe.judge.check_started()
    for name in stages:
        check_layout(recipe.parallel, recipe.stage(name), config, world.size)


def check_files(recipe: Recipe, world: Ranks, stages: Sequence[StageName]) -> None:
    """Raise unless the model is named, and the teacher and reward functions that these stages use can be loaded."""
    teacher = recipe.sft.teacher
    if stages and not recipe.model.init and "shape" not in recipe.model.model_fields_set:
        raise UserError("the recipe names no model. Put a shipped one before it, such as quickstart, or set model.init")
    if "sft" in stages and teacher.model and not teacher.url and not teacher.is_student:
        world.once(lambda: read_config(teacher.model))
    if "gspo" in stages and recipe.gspo.reward not in KINDS:
        world.together(lambda: RewardFunction(recipe.gspo.reward).name)
    if recipe.validation.reward and any(recipe.stage(name).scores for name in stages):
        world.together(lambda: RewardFunction(recipe.validation.reward).name)


def train_stage(recipe: Recipe, name: StageName, run: RunFolder, world: Ranks) -> None:
    if (finished := world.once(lambda: run.finished(name))) or name not in recipe.stages:
        if finished:
            _verify_model(run.model(name), world)
        if world.first:
            notice(f"{name}: {'already finished' if finished else f'left out, as {name}.steps is 0'}")
        return
    data = Prepared(run.data)
    recipe = world.once(lambda: fit_to_data(run.with_own_rubric(recipe), data))
    settings, renderer = recipe.stage(name), Renderer(load_tokenizer(data.tokenizer_path), recipe.data.template)
    before = world.once(lambda: run.predecessor(name))
    origin = str(run.model(before)) if before else recipe.model.init
    if before:
        _verify_model(run.model(before), world)
    start = world.once(lambda: locate(origin)) if origin else None
    if start and not before:
        verify_together(start, world, "*.safetensors")
    initial, prompting = _promptings(recipe, name, start, data, renderer)
    if begun := world.once(lambda: checkpoints(run.path / name)):  # one that release 0.1.0 began keeps its cue
        prompting = prompting.model_copy(update={"empty_think": prompting.empty_think and _has_empty_think(begun)})
    renderer = renderer.using(recipe.data.template, prompting.empty_think)

    def describe(folder: Path, prompting: Prompting = prompting) -> None:
        renderer.tokenizer.save_pretrained(folder)
        template = renderer.using(prompting.template, prompting.empty_think).exported_template(prompting.reasoning)
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        # A base model's config may not name the token that ends a reply, and a server would write on past it.
        file = folder / "generation_config.json"
        write_json(file, (read_json(file) if file.exists() else {}) | {"eos_token_id": sorted(renderer.stop_tokens)})
        prompting.write(folder)

    retrieval = retrieval_for(recipe, run, data) if name != "cpt" else None
    with closing(
        make_stage(recipe, name, data, renderer, prompting.reasoning, run.path / name, world, retrieval)
    ) as stage:
        weights = _pretrained(recipe, start, run.path / name) if start else _from_scratch(recipe, renderer)
        engine = make_engine(weights, settings, recipe.parallel, world)
        if world.first:
            _announce(f"{name}: {settings.steps:,} steps from {origin or 'scratch'}", engine)
        validation = None
        if settings.validate_every:
            held_out = held_out_sample(data.pool("validation"), recipe.validation.trajectories, recipe.seed)
            generating = _generating(recipe, stage, held_out, renderer) if settings.scores else None
            validation = Validation(
                held_out, renderer, initial, prompting, generating, retrieval, recipe.sft.reasoning_rule
            )
        chosen = train(stage, engine, run.path / name, recipe.logging, describe, validation)
    unchanged = partial(describe, prompting=initial) if chosen is engine.source else None
    export_model(chosen, run.model(name), engine.shapes, world, unchanged)


def _verify_model(folder: Path, world: Ranks) -> None:
    try:
        verify_together(folder, world)
    except Damaged as fault:
        raise Damaged(
            f"{fault}. Delete {folder}, and `nextstate run` writes it again from the stage's checkpoint. "
            f"If you changed it on purpose, delete {folder / CHECKSUMS}"
        ) from None


def _promptings(
    recipe: Recipe, name: StageName, start: Path | None, data: Prepared, renderer: Renderer
) -> tuple[Prompting, Prompting]:
    """How to prompt the model that a stage starts from, and the model that it trains."""
    # GSPO answers as its starting model does: with reasoning, unless that model has had only CPT.
    inherited = name == "gspo" and start is not None and Prompting.read(start).reasoning
    stored = Prompting.read(start) if start and (start / PROMPTING_FILE).exists() else None
    empty_think = not recipe.sft.reasoning and renderer.closed_think is not None
    trained = Prompting(
        template=for_cpt(recipe.data.template) if name == "cpt" else recipe.data.template,
        reasoning=recipe.sft.reasoning and (name == "sft" or inherited),
        # CPT's documents open each reply as history does, and GSPO goes on with the cue that its start answers to.
        empty_think=stored.empty_think
        if name == "gspo" and stored and not stored.reasoning
        else empty_think and name != "cpt",
        answer_tokens=recipe.trained_answer_tokens,
        starts=common_starts(data.sample(100)),
        log_tokens=(recipe.grounding.log_tokens or 0) if recipe.grounding.enabled and name != "cpt" else 0,
        echoing=echoing_domains(data.sample(100)) if recipe.model.force_echo else [],
    )
    if start is None:
        return trained, trained
    foreign = {"template": recipe.data.template, "reasoning": recipe.sft.reasoning, "empty_think": empty_think}
    return stored or trained.model_copy(update=foreign), trained


def _has_empty_think(begun: list[Path]) -> bool:
    """The cue of a stage's checkpoints. A damaged one has no say."""
    for folder in begun:
        with suppress(UserError):
            if (folder / PROMPTING_FILE).exists():
                return Prompting.read(folder).empty_think
    return True


def _generating(recipe: Recipe, stage: Stage, held_out: list[Trajectory], renderer: Renderer) -> Generating:
    """GSPO's validation keeps to its prompt limit, and uses its reward function and rollout servers."""
    reward, limit, servers = recipe.validation.reward, math.inf, None
    if isinstance(stage, Gspo):
        reward = reward or ("" if recipe.gspo.reward in KINDS else recipe.gspo.reward)
        limit, servers = recipe.gspo.max_prompt_tokens, stage.policy if stage.served else None

    def fitting(trajectory: Trajectory) -> int:
        return max(1, bisect_right(renderer.history(trajectory).asked, limit))

    function = RewardFunction(reward) if reward else None
    turns = choose_turns(held_out, recipe.validation.turns, recipe.seed, fitting)
    return Generating(turns, recipe.validation.batch_turns, recipe.validation_answer_tokens, function, servers)


def _announce(work: str, engine: Engine) -> None:
    world = engine.world
    notice(f"{work}, in {str(engine.dtype).removeprefix('torch.')} on {world.size} x {world.device.type}")
    if world.device.type == "cuda" and engine.model.shares_prefixes:
        notice("; ".join(f"{op}: {path}" for op, path in kernel_paths(world.device, engine.dtype).items()))


def make_stage(
    recipe: Recipe,
    name: StageName,
    data: Prepared,
    renderer: Renderer,
    reasoning: bool,
    folder: Path,
    world: Ranks,
    retrieval: Retrieval | None = None,
) -> Stage:
    if name == "cpt":
        return Cpt(data, recipe.cpt, recipe.seed)
    if name == "gspo":
        prompts = Prompts(data.pool("rl"), renderer, recipe.gspo, recipe.seed, reasoning, retrieval)
        return Gspo(prompts, recipe.judge, recipe.fingerprint("gspo"), folder, world)
    if recipe.sft.teacher.model:
        return TaughtSft(_teaching(recipe, data, folder), renderer, world, retrieval)
    return Sft(data.pool("sft"), renderer, recipe.sft, recipe.seed, retrieval)


def teach_ahead(recipe: Recipe, run: RunFolder) -> None:
    """Ask a teacher that is not the student now, so that no training hardware waits for it."""
    if not recipe.sft.teacher.model or recipe.sft.teacher.is_student:
        raise UserError("--teach needs sft.teacher.model, and one other than self")
    if not run.started("sft"):
        data = Prepared(run.data)
        _teaching(fit_to_data(run.with_own_rubric(recipe), data), data, run.path / "sft").run(Ranks())


def _teaching(recipe: Recipe, data: Prepared, folder: Path) -> Teaching:
    return Teaching(recipe.sft, recipe.judge, recipe.seed, recipe.fingerprint("cpt"), data, folder)


def make_engine(weights: Weights, settings: StageSettings, parallel: ParallelSettings, world: Ranks) -> Engine:
    gc.collect()  # an earlier stage's model refers to itself through its hooks, and holds its memory until now
    with long_timeouts():
        return (DeepSpeedEngine if parallel.engine == "deepspeed" else TorchEngine)(weights, settings, parallel, world)


def _from_scratch(recipe: Recipe, renderer: Renderer) -> Weights:
    shape = recipe.model.shape.for_tokens(len(renderer.tokenizer))
    if not recipe.model.shape.states_context:
        logged = (recipe.grounding.log_tokens or 0) if recipe.grounding.enabled else 0
        shape = shape.model_copy(update={"max_position_embeddings": recipe.data.max_tokens + logged})
    return Initial(shape, recipe.seed, renderer.tokenizer.eos_token_id, recipe.model.copying)


def _pretrained(recipe: Recipe, start: Path, stage_folder: Path) -> Weights:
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
    # A stage goes on with the adapter that it began with, which in release 0.1.0 left Qwen3-MoE's experts alone.
    experts = True
    for file in stage_folder.glob(f"checkpoints/step-*/{ADAPTER_CONFIG}"):
        with suppress(UserError):  # a damaged checkpoint is reported when the stage resumes
            experts = bool(read_json(file).get("target_parameters"))
    add_lora(adapted, model.lora_rank, 1.0, experts)
    base = str(start.resolve()) if Path(model.init).expanduser().exists() else model.init
    return new_adapter(weights, base, adapted.shapes, model.lora_rank, model.lora_alpha, recipe.seed)
