"""Nightly runs for tests of the history. Every figure and failure here is model-written."""

from hashlib import sha256

from servegate.record.verdict import Verdict
from servegate.reports.junit import to_xml
from servegate.reports.rows import rows_of

from support.results import failed, fault, point, result, scored, write

CAUSES = (
    "the server exited with code 1 while starting: RuntimeError: no MoE kernel for tile {0}x128 at 0x7f{0}a0",
    "a GPU memory access fault (the server was killed by SIGABRT, exit code 134)",
    "the server exited with code 1: KeyError: 'layers.{0}.mlp.gate.weight_scale'",
)
CONCURRENCIES = (1, 8, 32)


def image(night):
    return f"example/engine:nightly-{night}@sha256:{sha256(str(night).encode()).hexdigest()}"


def healthy(*speeds, samples=0):
    """gsm8k, and a perf point for each speed."""
    own = zip(CONCURRENCIES, speeds, strict=False)
    return [scored(), *(point(level, speed=speed, floor=100, samples=samples) for level, speed in own)]


def broken(cause, figure=0, verdict=Verdict.CRASHED, **fields):
    why = fault(verdict, cause.format(figure), **fields)
    return [failed(why=why), *(failed(f"8k1k-c{level}", why, "perf") for level in CONCURRENCIES)]


def cell_run(cell, night, outcomes, *, node=1, used=None, **fields):
    own = {"host": f"node-{node}", "image": image(night), "image_digest": image(night)}
    own |= {"components": {"aiter": f"0.1.{night // 2}", "triton": "3.5.1"}, "argv": ["vllm", "serve", "m"]}
    return result(*outcomes, cell=cell, day=night, used=own | (used or {}), **fields)


def write_night(folder, results, *, junit=True, folders=True):
    folder.mkdir(parents=True, exist_ok=True)
    for each in results if folders else ():
        write(folder, each)
    if junit:
        text = to_xml([row for each in results for row in rows_of(each, folder / each.cell)])
        (folder / "junit.xml").write_text(text, encoding="utf-8")
    return folder
