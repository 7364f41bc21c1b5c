"""Pin the release that is checked out: `python -m tests.release.pin 0.1.0`.

It writes releases/VERSION/, which is never changed afterwards:

surface.json     the commands with their flags, and the Python names with their signatures
files.tar.xz     a small file of each format in docs/formats.md, written by the release, and the user's files in user/
expected.json    what the release gave for each function of uses.py. For a stopped run, what the unbroken run gave
"""

import gzip
import io
import json
import lzma
import os
import shutil
import signal
import sys
import tarfile
import threading
import time
from contextlib import chdir
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import nextstate
from tests.release import surface, uses
from tests.release.harness import FOLDER, RELEASES, chat_server, command, differences, read_lines, sets, unpack

PACKAGE = Path(nextstate.__file__).parent
TURN = {"action": "date", "observation": "It is 10:11:12"}
EVERY_FIELD = {
    "version": 1,
    "id": "clock-1",
    "domain": "clock",
    "source": "written for this test",
    "task": "Tell the time in the café",
    "action_space": "One word.",
    "initial_state": "A clock.",
    "instruction": "It runs fast.",
    "tools": [{"name": "date", "description": "The time.", "parameters": {"type": "object"}}],
    "demonstrations": [TURN],
    "meta": {"mine": [1]},
    "turns": [
        TURN | {"state": "Lit.", "instruction": "Be brief.", "reasoning": "It ticks.", "verifier": {"kind": "exact"}},
        TURN | {"tags": ["stateful"], "verifier": {"kind": "fields", "varying": [[6, 14, "time"]]}},
    ],
}


def write_files():
    """Fill the current folder. Returns the figures of the unbroken runs, by the use that resumes each."""
    shutil.copytree(Path(__file__).parent / "user", ".", dirs_exist_ok=True)
    configs = PACKAGE.parent / "configs"
    names = sorted(path.relative_to(configs).with_suffix("").as_posix() for path in configs.rglob("*.toml"))
    Path("shipped-recipes.json").write_text(json.dumps(names))
    with lzma.open(PACKAGE / "data/corpora/terminal.jsonl.xz") as corpus:
        lines = list(islice(corpus, 100))
    Path("terminal.jsonl").write_bytes(b"".join(lines))
    Path("one.jsonl").write_text(json.dumps((one := json.loads(lines[0])) | {"turns": one["turns"][:4]}) + "\n")
    Path("given.jsonl").write_text(json.dumps(EVERY_FIELD))
    command("import", "given.jsonl", "--out=every-field.jsonl.gz")
    assert json.loads(gzip.decompress(Path("every-field.jsonl.gz").read_bytes())) == EVERY_FIELD

    longer = sets("sft.steps=250", "sft.batch_trajectories=4", "sft.learning_rate=1e-2", "sft.decay=0.5")
    command("run", "tiny.toml", *longer, "--set=gspo.learning_rate=1e-4", "--out=run")
    for folder in Path("run").glob("*/checkpoints"):  # a finished stage needs none, and each is three models' size
        shutil.rmtree(folder)
    unbroken = {
        "resume_cpt": stop("stopped-cpt", "cpt"),
        "resume_sft_with_muon": stop("stopped-sft", "sft", "model.init=run"),
        "resume_gspo": stop("stopped-gspo", "gspo", "model.init=run"),
    }
    with chat_server(perfect_teacher()) as teacher:
        taught = f"sft.teacher={{url='{teacher.url}', model='t', rollouts=1, turns=2}}"
        lora = ["model.init=run", "model.lora_rank=2", "model.lora_alpha=4", "sft.optimizer=adamw", taught]
        unbroken["resume_lora_from_a_teachers_answers"] = stop("stopped-lora", "sft", *lora)
    shutil.move("unbroken/sft/model", "adapter")
    for folder in ("unbroken", "stopped-lora/sft/teacher/cache"):  # without the cache, only the answers can be used
        shutil.rmtree(folder)

    command(*uses.EVAL, "--out=evaluated")
    command(*uses.AGENT)
    command("benchmark", "run", "--limit=1", "--out=benchmark")
    command("scale", "one.jsonl", "--count=2", "--out=starts.jsonl")
    command("export", "one.jsonl", "--as-tool", "--out=chat.jsonl")
    command("world", "world.sqlite", "--seed=1", "--rows=40", "--questions=3")
    command("record", "search", "--world=world.sqlite", "--episodes=2", "--out=found.jsonl")
    uses.record_with_the_plugin(2)
    uses.run_the_agents_tests()
    Path("seen.json").unlink()
    return unbroken


def perfect_teacher():
    """It knows the observation that follows the actions so far."""
    truth = {}
    for trajectory in read_lines("terminal.jsonl"):
        actions = ()
        for turn in trajectory["turns"]:
            actions += (turn["action"],)
            truth[actions] = turn["observation"]

    def answer(request):
        actions = tuple(message["content"] for message in request["messages"] if message["role"] == "user")
        return f"<predicted_observation>{truth[actions]}</predicted_observation>"

    return answer


def stop(run, stage, *settings):
    """Train a stage without a break and return its figures. Train it again in `run`, and stop it as Slurm would."""
    line = ["train", "tiny.toml", f"--stage={stage}", *sets(*settings)]
    shutil.rmtree("unbroken", ignore_errors=True)
    command(*line, "--out=unbroken")

    def warn(metrics=Path(run, stage, "metrics.jsonl")):
        while not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGUSR1)

    threading.Thread(target=warn, daemon=True).start()
    command(*line, f"--out={run}", status=75)
    return uses.figures("unbroken", stage)


def pack(folder, archive):
    """Leave out TensorBoard's files, which name the machine, and write `FOLDER` for the folder's own path."""
    with tarfile.open(archive, "w:xz", preset=9) as files:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not {"tensorboard", "__pycache__"} & set(path.parts):
                content = path.read_bytes().replace(bytes(folder), FOLDER)
                assert bytes(PACKAGE.parent) not in content and bytes(Path.home()) + b"/" not in content, path
                member = tarfile.TarInfo(str(path.relative_to(folder)))
                member.size = len(content)
                files.addfile(member, io.BytesIO(content))


def pin(release):
    release.mkdir(parents=True)
    (release / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n")
    with TemporaryDirectory() as folder, chdir(folder):
        unbroken = write_files()
        pack(Path.cwd(), release / "files.tar.xz")
    expected = {}
    for name, use in uses.USES.items():
        print(name, flush=True)
        with TemporaryDirectory() as folder, chdir(folder):
            unpack(release / "files.tar.xz", Path.cwd())
            given = json.loads(json.dumps(use()))
        assert not differences(unbroken.get(name, given), given)
        expected[name] = given | unbroken[name] if name in unbroken else given
    rows = [f"{json.dumps(name)}: {json.dumps(given)}" for name, given in expected.items()]
    (release / "expected.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    pin(RELEASES / sys.argv[1])
