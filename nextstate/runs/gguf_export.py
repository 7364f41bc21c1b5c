"""`nextstate convert SRC DST.gguf`: one file with the weights, the tokenizer and the chat template, for llama.cpp."""

from collections.abc import Iterator
from contextlib import closing
from importlib.resources import files
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gguf import GGUFWriter
from rapidfuzz.distance import Levenshtein

from nextstate.atomic import atomic_path
from nextstate.data.gguf_vocabulary import GgufVocabulary, gguf_vocabulary
from nextstate.data.prepared import find_prepared
from nextstate.data.prompting import Prompting
from nextstate.data.rendering import Renderer
from nextstate.data.tokenizer import load_tokenizer
from nextstate.data.trajectory import Trajectory, read_trajectories
from nextstate.errors import UserError
from nextstate.model import gguf_weights
from nextstate.model.loading import hybrid_config, locate, open_merged, read_config, skeleton, verified
from nextstate.progress import notice

_PROMPTS, _CHARACTERS, _TURNS = 150, 500_000, 16  # the most that the tokens are compared on


class TokenAgreement(NamedTuple):
    prompts: int
    differing_prompts: int
    tokens: int
    differing_tokens: int


def export_gguf(source: str, target: Path, kind: gguf_weights.GgufType | None = None) -> TokenAgreement:
    """Without `kind`, the file is in BF16 if most of the source's tensors are, and else in F32."""
    if target.exists():
        raise UserError(f"{target} already exists; give a new file")
    if not (config := hybrid_config(read_config(source))):
        raise UserError(
            f"{source} does not run on nextstate's own layers, so it cannot be written as GGUF. Convert it to a "
            "Hugging Face folder, and give that to llama.cpp's convert_hf_to_gguf.py"
        )
    architecture = gguf_weights.architecture(config)
    weights = open_merged(folder := verified(locate(source)))
    dtypes = list(weights.layout.dtypes.values())
    kind = kind or ("bf16" if 2 * dtypes.count("bfloat16") > len(dtypes) else "f32")
    with TemporaryDirectory() as scratch:  # an adapter may leave its tokenizer with its base
        weights.write_descriptions(described := Path(scratch))
        if not any(described.glob("tokenizer*")):
            raise UserError(f"{folder} has no tokenizer, and a GGUF file holds one. Copy the model's into it")
        prompting = Prompting.read(described)
        renderer = Renderer(load_tokenizer(described), prompting.template, prompting.empty_think)
    vocabulary = gguf_vocabulary(renderer, config.vocab_size, prompting.reasoning)
    origin, trajectories = _sample(folder)
    agreement = compare_tokens(vocabulary, trajectories, prompting.reasoning)

    try:
        with atomic_path(target) as file, closing(GGUFWriter(file, architecture)) as writer:
            writer.add_name(target.stem)
            gguf_weights.describe(writer, config, kind)
            vocabulary.write(writer)
            types = gguf_weights.write_weights(writer, weights, config, skeleton(weights.config).shapes, kind)
    except OSError as error:
        raise UserError(f"cannot write {target}: {error}") from error
    counts = ", ".join(f"{count:,} in {name}" for name, count in types.most_common())
    notice(f"wrote {target}: {architecture}, {target.stat().st_size / 1e6:,.1f} MB. Tensors: {counts}")
    prompts, differing, tokens, differing_tokens = agreement
    if differing:
        notice(
            f"warning: by its rules, llama.cpp tokenises {differing:,} of {prompts:,} chats from {origin} differently "
            f"({differing_tokens:,} of {tokens:,} tokens), so its answers to such chats may differ from nextstate's"
        )
    else:
        notice(f"by its rules, llama.cpp tokenises all {prompts:,} chats from {origin} as we do ({tokens:,} tokens)")
    return agreement


def _sample(folder: Path) -> tuple[str, Iterator[Trajectory]]:
    if prepared := find_prepared(folder.parents[1] if folder.match("step-*") else folder):
        return "the run's data", prepared.sample(_PROMPTS // 3)
    corpus = Path(str(files("nextstate.data").joinpath("corpora/terminal-open.jsonl.xz")))
    return "builtin:terminal-open", read_trajectories(corpus)


def compare_tokens(vocabulary: GgufVocabulary, trajectories: Iterator[Trajectory], reasoning: bool) -> TokenAgreement:
    """Our tokens for each trajectory's prompt, beside those that llama.cpp's chat route would make of its messages."""
    renderer, counts, characters = vocabulary.renderer, list[tuple[int, int]](), 0
    for trajectory in islice(trajectories, _PROMPTS):
        messages = renderer.messages.prompt(trajectory, min(len(trajectory.turns), _TURNS) - 1)
        ours = renderer.chat(messages, reasoning)[0]
        counts.append((len(ours), Levenshtein.distance(ours, vocabulary.encode(vocabulary.render(messages)))))
        if (characters := characters + sum(len(message["content"]) for message in messages)) > _CHARACTERS:
            break
    sizes, edits = [size for size, _ in counts], [edit for _, edit in counts]
    return TokenAgreement(len(counts), sum(map(bool, edits)), sum(sizes), sum(edits))
