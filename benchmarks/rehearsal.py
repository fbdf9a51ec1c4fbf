"""What a rehearsal adds to a healthy start of real vLLM and real SGLang, and how soon it refuses a cell.

python benchmarks/rehearsal.py
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "harness"))

from support.real_engines import BROKEN_CODE, real_project, shipped, with_tokenizer_code

TARGET = 0.5
BRIEF = ["accuracy=null", "quick_check=false", "perf.short.concurrency=[1]", "perf.short.requests=1"]


def result(project, engine, verdict, *changes):
    with redirect_stdout(io.StringIO()):
        flags = [f"--cell-set={change}" for change in (*BRIEF, *changes)]
        run = project.servegate("run", *shipped(engine), *flags, timeout=1200)
    assert run.verdicts(engine) == [verdict], run.output
    return project.result(engine)


def rows(project, engine):
    healthy = result(project, engine, "passed")
    start = healthy["phases"]["start"]
    yield "a healthy cell", healthy["phases"]["rehearse"], start
    checkpoint = next(word for word in healthy["used"]["argv"] if Path(word, "config.json").exists())
    broken = with_tokenizer_code(checkpoint, project.root / f"broken-{engine}", BROKEN_CODE)
    faults = {
        "a flag that it lacks": ["args.--no-such-flag=1"],
        "a bad choice": ["args.--dtype=float33"],
        "broken tokenizer code": [
            f"model.repo={broken}",
            "model.revision=null",
            "args.--trust-remote-code=true",
        ],
    }
    for name, changes in faults.items():
        yield name, sum(result(project, engine, "config", *changes)["phases"].values()), start


def main():
    print("| engine | cell | seconds | its start, seconds | ratio |\n|---|---|---|---|---|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        project = real_project(Path(folder))
        for engine in ("vllm", "sglang"):
            for name, seconds, start in rows(project, engine):
                ratios.append(seconds / start)
                print(f"| {engine} | {name} | {seconds:.0f} | {start:.0f} | {ratios[-1]:.2f} |", flush=True)
    return int(max(ratios) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
