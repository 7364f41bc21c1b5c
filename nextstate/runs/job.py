"""A stage's Slurm job: how many GPUs its recipe needs, and where its trainers, rollout servers and judge run.

On one node they share its GPUs. On several, the servers are packed onto nodes of their own, after the trainers'.
"""

import shlex
from dataclasses import dataclass
from pathlib import Path

from nextstate.errors import UserError
from nextstate.runs.recipe import Recipe
from nextstate.settings import StageName

GPUS_PER_NODE = 8
_VLLM = (
    'vllm serve "$MODEL" --host "$HOST" --port "$PORT" --tensor-parallel-size "$GPUS" --nnodes "$NODES" '
    '--node-rank "$NODE_RANK" --master-addr "$HEAD" --master-port "$((PORT + 1))" $( ((NODE_RANK)) && echo --headless)'
)
_ROLLOUTS = {
    "vllm": f"VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {_VLLM} --dtype bfloat16 --language-model-only "
    """--weight-transfer-config '{"backend": "nccl"}'""",
    "sglang": 'sglang serve --model-path "$MODEL" --host "$HOST" --port "$PORT" --tp-size "$GPUS" --nnodes "$NODES" '
    '--node-rank "$NODE_RANK" --dist-init-addr "$HEAD:$((PORT + 1))" --dtype bfloat16',
    "nextstate": 'nextstate serve "$MODEL" --rollouts --no-logs --host "$HOST" --port "$PORT"',
}
_LORA = {
    "vllm": " --enable-lora --max-lora-rank {rank} --enable-mixed-moe-lora-format",
    "sglang": " --enable-lora --max-lora-rank {rank} --lora-target-modules all",
    "nextstate": "",
}
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class PlacedServer:
    role: str
    node: int
    nodes: int
    gpu: int
    """The first of its GPUs on each of those nodes."""
    gpus: int
    """In all."""


@dataclass(frozen=True)
class JobLayout:
    nodes: int
    gpus_per_node: int
    training_nodes: int
    ranks_per_node: int
    servers: list[PlacedServer]


def lay_out(
    recipe: Recipe,
    stage: StageName,
    gpus_per_node: int | None = None,
    nodes: int | None = None,
    training_nodes: int | None = None,
    with_servers: bool = True,
) -> JobLayout:
    """Lay out a job of `nodes`, or one whose trainers have `training_nodes`, or else one of the recipe's own size."""
    wanted = _servers(recipe, stage) if with_servers else []
    ranks, serving = recipe.plan.stage_ranks.get(stage, recipe.plan.ranks), sum(gpus for _, gpus in wanted)
    asked = nodes or training_nodes
    per_node = gpus_per_node or (GPUS_PER_NODE if asked else min(GPUS_PER_NODE, ranks + serving))
    if asked == 1 or (not asked and ranks + serving <= per_node):
        layout = JobLayout(1, per_node, 1, per_node - serving, _pack(wanted, per_node, 0, per_node - serving))
    else:
        serving_nodes = max((each.node + each.nodes for each in _pack(wanted, per_node, 0, 0)), default=0)
        training = nodes - serving_nodes if nodes else training_nodes or -(-ranks // per_node)
        each_node = per_node if training > 1 else min(per_node, ranks)
        layout = JobLayout(
            training + serving_nodes, per_node, training, each_node, _pack(wanted, per_node, training, 0)
        )
    if layout.training_nodes < 1 or layout.ranks_per_node < 1:
        raise UserError(
            f"{stage}'s servers take {serving} GPUs, which leaves none of {layout.nodes} x {per_node} to train on. "
            "Ask for more, or lower gspo.server.count, gspo.server.gpus or judge.gpus"
        )
    return layout


def show_job(
    recipe: Recipe,
    stage: StageName,
    out: Path,
    gpus_per_node: int | None,
    nodes: int | None,
    training_nodes: int | None,
) -> None:
    """Print the layout as bash assignments. With `nodes` the job is running, so also say how to start its servers."""
    pending = stage in recipe.stages and not (out / stage / "model").is_dir()
    layout = lay_out(recipe, stage, gpus_per_node, nodes, training_nodes, pending)
    places = [f"{each.role} {each.node} {each.nodes} {each.gpu} {each.gpus}" for each in layout.servers]
    values: dict[str, object] = {key: value for key, value in vars(layout).items() if key != "servers"}
    values["planned_ranks"] = recipe.plan.stage_ranks.get(stage, recipe.plan.ranks) if pending else 0
    values["eval_ranks"] = 1 if recipe.eval.urls else recipe.plan.stage_ranks.get("eval", recipe.plan.ranks)
    values["logs"] = out / "slurm"
    roles = {each.role for each in layout.servers} if nodes else set()
    if "rollouts" in roles:
        values |= {"rollouts_model": _served_model(recipe, out), "rollouts_command": rollouts_command(recipe)}
    if "judge" in roles:
        values |= {"judge_model": recipe.judge.model, "judge_command": recipe.judge.command or _VLLM}
    print(*(f"{key}={shlex.quote(str(value))}" for key, value in values.items()), sep="\n")
    print(f"servers=({shlex.join(places)})")


def _servers(recipe: Recipe, stage: StageName) -> list[tuple[str, int]]:
    """Each one's role and GPUs, the largest first."""
    server, wanted = recipe.gspo.server, []
    if stage == "gspo" and not server.urls:
        if server.count and server.kind == "nextstate" and server.gpus > 1 and not server.command:
            raise UserError("`nextstate serve` uses one GPU, so set gspo.server.gpus=1 and raise gspo.server.count")
        wanted += [("rollouts", server.gpus)] * server.count
    if recipe.judge.unstarted and recipe.is_judged(stage):
        wanted.append(("judge", recipe.judge.gpus))
    return sorted(wanted, key=lambda each: -each[1])


def _pack(wanted: list[tuple[str, int]], per_node: int, node: int, gpu: int) -> list[PlacedServer]:
    """Fill nodes from this GPU of this node on. A server lies within one node, or takes several whole."""
    placed = []
    for role, gpus in wanted:
        if gpus > per_node and gpus % per_node:
            raise UserError(f"a {role} server of {gpus} GPUs must fill whole nodes of {per_node}")
        if gpu and gpu + gpus > per_node:
            node, gpu = node + 1, 0
        placed.append(PlacedServer(role, node, -(-gpus // per_node), gpu, gpus))
        node, gpu = divmod(node * per_node + gpu + gpus, per_node)
    return placed


def rollouts_command(recipe: Recipe) -> str:
    server, rank = recipe.gspo.server, recipe.model.lora_rank
    most = next((each for each in _VLLM_LORA_RANKS if each >= rank), rank)
    return server.command or _ROLLOUTS[server.kind] + (_LORA[server.kind].format(rank=most) if rank else "")


def _served_model(recipe: Recipe, out: Path) -> str:
    """The model that GSPO starts from or, if that is an adapter, its base."""
    from nextstate.model import lora  # only a job with servers pays for importing torch
    from nextstate.model.loading import locate
    from nextstate.model.weights import read_json
    from nextstate.runs.folder import RunFolder

    before = (run := RunFolder(out)).predecessor("gspo")
    if not (source := str(run.model(before)) if before else recipe.model.init):
        raise UserError("the rollout servers have no model to start on. Finish an earlier stage, or set model.init")
    if (adapter := locate(source, weights=False) / lora.CONFIG).exists():
        source = read_json(adapter)["base_model_name_or_path"]
    return str(locate(source).resolve()) if Path(source).expanduser().exists() else source
