"""Between training checkpoints and Hugging Face folders, and from either to GGUF, a tensor at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nextstate.atomic import atomic_path
from nextstate.engine.saving import Piece, save_checkpoint
from nextstate.engine.world import Ranks
from nextstate.errors import UserError
from nextstate.model.checkpoint import Checkpoint, Progress
from nextstate.model.gguf_weights import GgufType
from nextstate.model.loading import build, locate, open_weights, verified
from nextstate.model.lora import Adapted, Merged
from nextstate.progress import notice, progress
from nextstate.runs.gguf_export import export_gguf


def newest_of(sources: Sequence[str]) -> str:
    """The only source, or the newest of several checkpoints of one stage."""
    paths = [Path(source) for source in sources]
    if len(paths) > 1 and not all(path.parent == paths[0].parent and path.match("step-*") for path in paths):
        raise UserError("give one SRC, or several checkpoints of one stage to convert the newest")
    return max(sources)


def convert(source: str, target: Path, kind: GgufType | None = None) -> None:
    """A checkpoint or a LoRA adapter becomes a Hugging Face folder, and a Hugging Face folder becomes a checkpoint.

    Any of them becomes a GGUF file of this `kind`, if `target` is named as one.
    """
    if target.suffix.lower() == ".gguf":
        export_gguf(source, target, kind)
        return
    if kind:
        raise UserError(f"--type is for a GGUF file; name DST {target}.gguf, or leave --type out")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists; give a new folder")
    weights = open_weights(verified(locate(source)))
    merging = isinstance(weights, Adapted)
    weights = Merged(weights) if isinstance(weights, Adapted) else weights
    shapes = build(weights).shapes
    if merging or isinstance(weights, Checkpoint):
        with atomic_path(target) as folder:
            weights.write(folder, shapes)
        notice(f"wrote a Hugging Face folder{', with the adapter merged in,' if merging else ''} at {target}")
        return

    def pieces() -> Iterator[Piece]:
        with progress("converting", len(shapes)) as advance:
            for name, shape in shapes.items():
                yield name, 0, weights.read(name, shape)
                advance()

    save_checkpoint(target, pieces(), weights, shapes, Progress(), Ranks())
    notice(f"wrote a training checkpoint at {target}")
