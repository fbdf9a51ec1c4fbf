"""Several runs on one simulated node."""

import json
from itertools import combinations

import pytest

from support.project import POINT, THEN_SERVE


def _lives(project):
    """Each server's start, stop, port and GPUs, as the servers themselves logged them."""
    events = [json.loads(line) for line in project.starts_file.read_text().splitlines()]
    stops = {event["pid"]: event["time"] for event in events if event["event"] == "stop"}
    return [event | {"end": stops[event["pid"]]} for event in events if event["event"] == "start"]


def _overlapping(lives):
    return [(a, b) for a, b in combinations(lives, 2) if a["time"] < b["end"] and b["time"] < a["end"]]


def _gpus(life):
    return set(life["gpus"])


@pytest.mark.engines
def test_small_cells_are_packed_side_by_side(node):
    counts = {"a": 2, "b": 2, "c": 4}
    node.write(**{key: node.process(gpus={"count": n}, standin={"start_s": 6}) for key, n in counts.items()})
    assert node.run("-n", "3").status == 0
    together = _overlapping(_lives(node))
    assert len(together) == 3
    assert all(_gpus(a).isdisjoint(_gpus(b)) for a, b in together)


def test_a_container_gets_only_its_own_render_nodes(node):
    look = "ls /dev/kfd /dev/dri/*" + THEN_SERVE
    node.write(a=node.container(backend="custom", command=["sh", "-c", look], gpus={"count": 2}))
    assert node.run(env={"ROCR_VISIBLE_DEVICES": "4,5"}).status == 0
    assert [line for line in node.log("a").splitlines() if line.startswith("/dev")] == [
        "/dev/dri/renderD160",
        "/dev/dri/renderD168",
        "/dev/kfd",
    ]


@pytest.mark.engines
def test_three_runs_of_forty_cells_never_share_a_gpu_or_a_port(node):
    counts = [1, 2, 4, 2, 8, 4, 1, 2]
    perf = {"short": POINT | {"concurrency": [1, 2]}}
    node.write(**{f"c{i}": node.process(gpus={"count": counts[i % 8]}, perf=perf) for i in range(40)})
    folders = [node.root / f"results{i}" for i in range(3)]
    runs = [node.start("run", *node.selection(), "-n", "4", f"--cell-results={folder}") for folder in folders]
    for process, folder in zip(runs, folders, strict=True):
        run = node.finish(process, results=folder, timeout=900)
        assert (run.status, len(run.cases)) == (0, 80)
    lives = _lives(node)
    assert len(lives) == 120
    assert _overlapping(lives)
    assert all(a["port"] != b["port"] and _gpus(a).isdisjoint(_gpus(b)) for a, b in _overlapping(lives))
    node.assert_clean(containers=False)
