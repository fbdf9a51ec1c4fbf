"""The file in which a CI runner's pod is told its GPUs."""

import pytest

from servegate.node.gpus import granted
from servegate.node.pod import GRANT, pod_grant
from servegate.node.preflight import check_gpus, detect
from servegate.record.verdict import Verdict

from support.gpu_tree import GIB, GpuTree
from support.project import Project

TWO = "--group-add 110 --device /dev/dri/renderD144 --device /dev/dri/renderD168\n"


def grant(tree, text):
    (file := tree.root / GRANT).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        (TWO, [2, 5]),
        ("--device=/dev/kfd\r\n--device=/dev/dri/card1\r\n--device=/dev/dri/renderD136\r\n", [1]),
        ('--device "/dev/dri/renderD136:/dev/dri/renderD128:rw"', [1]),
        ("--device /dev/dri", range(8)),
        ("--device /dev/dri/", range(8)),
    ],
)
def test_the_grant_is_read_as_docker_would_read_it(tree, gpus, text, indices):
    grant(tree, text)
    assert [gpu.index for gpu in granted(gpus, {}, pod_grant(gpus, tree.root))] == list(indices)


@pytest.mark.parametrize(
    ("environ", "indices"), [({"ROCR_VISIBLE_DEVICES": "1"}, [5]), ({"SLURM_JOB_GPUS": "1,2"}, [2])]
)
def test_variables_narrow_the_grant_and_never_widen_it(tree, gpus, environ, indices):
    grant(tree, TWO)
    assert [gpu.index for gpu in granted(gpus, environ, pod_grant(gpus, tree.root))] == indices


def test_render_nodes_of_unused_partitions_are_passed_over(tree, gpus):
    (tree.root / "dev/dri/renderD129").touch()
    grant(tree, "--device /dev/dri/renderD128 --device /dev/dri/renderD129")
    assert pod_grant(gpus, tree.root) == gpus[:1]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (" \n", "is empty"),
        ("--group-add 110", "holds '--group-add 110', which grants no render node"),
        ("0,1", "holds '0,1'"),
        (f"{TWO} --device /dev/dri/renderD999", "names renderD999, and this node has no such GPU"),
        (None, "is not a file"),
    ],
)
def test_a_bad_grant_is_the_nodes_fault_and_names_the_file_and_the_fix(tree, source, site, text, says):
    file = grant(tree, text or "")
    if text is None:
        file.unlink()
        file.mkdir()
    check = check_gpus(source, site)
    assert (check.ok, check.verdict) == (False, Verdict.NODE)
    assert f"{file} {says}" in check.text
    assert "--device /dev/dri/renderD<N>" in check.advice


def test_a_pod_without_gpus_may_have_an_empty_grant(tmp_path):
    tree = GpuTree(tmp_path, 0)
    grant(tree, "")
    assert check_gpus(detect(tree.site()), tree.site()).ok


def test_a_pod_that_sees_only_its_own_gpus_is_not_a_node_that_lost_some(tmp_path):
    tree = GpuTree(tmp_path, 1)
    grant(tree, "--device /dev/dri/renderD128")
    assert check_gpus(detect(tree.site()), tree.site(gpus=8)).ok


def test_a_run_and_doctor_keep_to_the_pods_gpus(tmp_path):
    node = Project(tmp_path, gpus=8)
    file = grant(node.tree, TWO)
    node.tree.set_vram_used(0, 200 * GIB)
    node.write(fits=node.process(gpus={"count": 2}), big=node.process(gpus={"count": 4}))
    run = node.run()
    assert (run.verdicts("fits"), run.verdicts("big")) == (["passed"], ["skipped"])
    assert [gpu["index"] for gpu in node.result("fits")["used"]["gpus"]] == [2, 5]
    assert f"{file} grants 2" in run.of("big")[0].text
    doctor = node.servegate("doctor", "--cell-runtime=process").output
    assert f"{file} grants 2" in doctor
    assert ("GPU 2" in doctor, "GPU 0" in doctor) == (True, False)


def test_an_empty_grant_stops_only_the_cells_that_need_a_gpu(tmp_path):
    node = Project(tmp_path, gpus=8)
    file = grant(node.tree, "")
    node.write(gpu=node.process(gpus={"count": 1}), cpu=node.process())
    run = node.run()
    assert (run.verdicts("gpu"), run.verdicts("cpu")) == (["node"], ["passed"])
    for command in ("doctor", "plan"):
        done = node.servegate(command, *node.selection("gpu"))
        assert (done.status, f"{file} is empty" in done.output) == (1, True)
        assert "--device /dev/dri/renderD<N>" in done.output
