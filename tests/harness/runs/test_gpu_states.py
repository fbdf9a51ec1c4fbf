"""Runs and `doctor` on nodes whose GPUs are slow to drain, or partitioned."""

import psutil

from support.gpu_tree import IDLE, IDLE_AT_MOST


def test_cells_follow_each_other_while_vram_drains_to_a_higher_idle_level(node):
    def serving():
        return any(psutil.pid_exists(start["pid"]) for start in node.starts())

    node.write(a=node.process(gpus={"count": 8}), b=node.process(gpus={"count": 8}))
    with node.tree.slow_drain(serving, seconds=1) as found:
        run = node.run()
    assert (run.status, run.verdicts("a"), run.verdicts("b")) == (0, ["passed"], ["passed"])
    assert found == [IDLE, IDLE_AT_MOST]
    assert node.servegate("doctor", "--cell-runtime=process").status == 0


def test_a_partitioned_node_runs_only_cells_that_need_no_gpu(node):
    node.tree.partition("CPX")
    node.write(gpu=node.process(gpus={"count": 8}), cpu=node.process())
    run = node.run()
    assert (run.verdicts("gpu"), run.verdicts("cpu")) == (["node"], ["passed"])
    assert "set SPX" in run.of("gpu")[0].text
    doctor = node.servegate("doctor", "--cell-runtime=process", *node.selection())
    assert (doctor.status, "set SPX" in doctor.output, "dmesg" in doctor.output) == (1, True, False)
