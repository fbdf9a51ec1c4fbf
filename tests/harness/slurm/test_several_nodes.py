"""A cell whose roles do not fit one node, on a real Slurm whose nodes have addresses of their own."""

import os
import shlex
import shutil
import signal

import psutil
import pytest

from support.images import standin_image
from support.network import INTERFACE, hosts
from support.project import POINT, SERVEGATE, SUMS, Project, until
from support.roles import midway, processes, roles, started
from support.runtimes import load_into_podman, podman
from support.slurm import GPUS, private_slurm

BUSY = {"busy": POINT | {"requests": 100000}}
ALLOCATION = ("--nodes=2", f"--gres=gpu:{GPUS}", "--nodelist=n1,n2")

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs slurmctld and slurmd"),
    pytest.mark.skipif(bool(os.geteuid()), reason="needs root, to make network namespaces"),
]


class Cluster(Project):
    """Its commands run on the login host. Each node has its own locks, as it would on its own disk."""

    def __init__(self, root, slurm):
        super().__init__(
            root, gpus=GPUS, site="[slurm]\npoll = 0.3", node=f'gpus = {GPUS}\ninterface = "{INTERFACE}"'
        )
        self.slurm = slurm
        self.env |= slurm.env
        self.amend('"locks"', '"locks/$SLURMD_NODENAME"')

    def amend(self, old, new):
        site = self.root / "servegate.toml"
        site.write_text(site.read_text().replace(old, new))

    def start(self, *arguments, env=None, program=SERVEGATE):
        return super().start(*arguments, env=env, program=(*self.slurm.hosts["login"].prefix, *program))

    def pair(self, perf=BUSY, **fields):
        fields = {"roles": roles(GPUS, decode={"standin": {"kv": "follow"}}), "rehearse": False} | fields
        return self.engine("sglang", perf=perf, timeouts={"stall": 15, "stop": 5}, **fields)

    def contained(self):
        """Podman's containers are outside the job, as Docker's are."""
        load_into_podman(standin_image())
        return self.container(
            backend="atom",
            runtime="podman",
            perf=BUSY,
            roles=roles(GPUS),
            rehearse=False,
            timeouts={"stall": 15},
        )

    def program(self, node, word):
        ours = (each for each in psutil.process_iter(["environ", "cmdline"]) if each.info["cmdline"])
        return next(
            each
            for each in ours
            if (each.info["environ"] or {}).get("SERVEGATE_SITE") == self.env["SERVEGATE_SITE"]
            and each.info["environ"].get("SLURMD_NODENAME") == node
            and "python" in each.info["cmdline"][0]
            and word in " ".join(each.info["cmdline"])
        )

    def assert_clean(self):
        until(lambda: not self.slurm.queue(), 60)
        super().assert_clean(containers=False)
        assert not shutil.which("podman") or self.model not in podman("ps", "-a", "--format={{.Labels}}")


@pytest.fixture
def cluster(tmp_path, tmp_path_factory):
    with (
        hosts("login", "n1", "n2", "n3") as made,
        private_slurm(tmp_path_factory.mktemp("slurm"), kill_wait=30, hosts=made) as slurm,
    ):
        yield Cluster(tmp_path, slurm)


def submit(cluster):
    return started(cluster, "submit", *cluster.selection(), "--no-probe")


def test_submit_takes_one_allocation_and_each_worker_listens_at_its_nodes_address(cluster):
    bad = roles(GPUS, decode={"args": {"--no-such-flag": 1}})
    cluster.write(
        pair=cluster.pair({"short": POINT}, accuracy={"sums": SUMS}, rehearse=True),
        typo=cluster.pair(roles=bad, rehearse=True),
    )
    run = cluster.servegate("submit", *cluster.selection())
    assert run.verdicts("pair") == ["passed"] * 3
    placed = processes(cluster, "pair")
    first, second = placed["prefill"]["host"], placed["decode"]["host"]
    assert (placed["router"]["host"], first != second) == (first, True)
    addresses = {start["role"]: start["host"] for start in cluster.starts()}
    assert addresses == {
        "prefill": cluster.slurm.hosts[first].address,
        "decode": cluster.slurm.hosts[second].address,
    }
    assert "NumNodes=2" in cluster.slurm.call("scontrol", "show", "job", run.cases[0]["slurm_job"])
    point = run.of("pair")[-1]
    assert float(point["total_tok_s_gpu"]) == pytest.approx(float(point["total_tok_s"]) / 4)
    folder = cluster.results / cluster.id("pair")
    assert "Shutting down" in (folder / "decode.log").read_text()
    assert f"--nodelist={second}" in (folder / "repro.sh").read_text()
    assert cluster.result("pair")["outcomes"][-1]["activity"]["energy"]["mean_power_w"] == pytest.approx(
        4 * 239
    )

    typo = run.of("typo")[0]
    assert (typo["verdict"], typo["role"], len(cluster.starts())) == ("config", "decode", 2)
    assert typo["cause"].startswith(f"on node {typo['node']}: decode: ")
    cluster.assert_clean()


def test_run_and_doctor_use_the_allocation_that_they_are_in_even_from_the_login_host(cluster):
    cluster.write(pair=cluster.pair({"short": POINT}, rehearse=True))
    inside = {"program": ("salloc", *ALLOCATION, *SERVEGATE)}
    run = cluster.finish(cluster.start("run", *cluster.selection(), "--cell-profile", **inside))
    assert (run.status, run.verdicts("pair")) == (0, ["passed"] * 2)
    used = cluster.result("pair")["used"]
    assert (used["host"], [each["host"] for each in used["processes"]]) == ("login", ["n1", "n2", "n1"])
    assert (used["runtime"], used["revision"], len(used["gpus"])) == ("process", "a" * 40, 4)
    assert len(list(cluster.results.glob("*/profiles/short-c2/*/*.gz"))) == 2

    cluster.slurm.hosts["n2"].run("ip link add other0 type bridge")
    cluster.slurm.hosts["n1"].run("ip link add other0 type bridge; ip address add 10.214.0.1/32 dev other0")
    cluster.amend(INTERFACE, "other0")
    doctor = cluster.finish(cluster.start("doctor", *cluster.selection(), **inside))
    assert "on node n2: there is no interface other0" in doctor.output

    cluster.slurm.hosts["n2"].run("ip address add 10.214.0.2/32 dev other0")
    before = len(cluster.starts())
    run = cluster.finish(cluster.start("run", *cluster.selection(), "--cell-set=rehearse=false", **inside))
    assert (run.verdicts("pair"), len(cluster.starts())) == (["node"] * 2, before)
    assert "node n2 cannot be reached at 10.214.0.2" in run.cases[0]["cause"]
    cluster.assert_clean()


def test_a_worker_that_is_killed_on_the_other_node_is_named_with_it(cluster):
    cluster.write(pair=cluster.pair())
    with submit(cluster) as process:
        midway(cluster, "pair", process)
        node = processes(cluster, "pair")["decode"]["host"]
        cluster.program(node, "launch_server").kill()
    case = cluster.finish(process).cases[-1]
    assert (case["verdict"], case["role"], case["node"]) == ("crashed", "decode", node)
    assert case["cause"].startswith(f"the decode worker on {node} was killed by SIGKILL")
    cluster.assert_clean()


@pytest.mark.parametrize("how", ["scancel", "kill pytest", "freeze the step"])
@pytest.mark.docker
def test_every_node_is_left_clean(cluster, how):
    cluster.amend("[slurm]", "[slurm]\nretries = 0")
    cluster.write(pair=cluster.contained())
    with submit(cluster) as process:
        midway(cluster, "pair", process)
        placed = processes(cluster, "pair")
        if how == "scancel":
            cluster.slurm.call("scancel", cluster.result("pair")["used"]["slurm_job"])
        elif how == "kill pytest":
            cluster.program(placed["router"]["host"], "-m pytest").kill()
        else:
            cluster.program(placed["decode"]["host"], "node_step").suspend()
    assert cluster.finish(process).cases[-1]["verdict"] == ("cancelled" if how == "scancel" else "node")
    cluster.assert_clean()


@pytest.mark.docker
def test_a_job_of_the_users_own_that_is_cancelled_leaves_nothing_either(cluster):
    cluster.write(pair=cluster.contained())
    script = cluster.root / "job.sh"
    script.write_text(f"#!/bin/sh\nexec {shlex.join([*SERVEGATE, 'run', *cluster.selection()])}\n")
    with started(cluster, "--wait", *ALLOCATION, script, program=("sbatch",)) as process:
        midway(cluster, "pair", process)
        cluster.slurm.call("scancel", *cluster.slurm.queue())
        cluster.assert_clean()
    process.kill()
    assert cluster.finish(process).cases[-1]["verdict"] == "cancelled"


def test_a_node_that_is_cut_off_stops_its_worker_and_the_cell_runs_again_without_it(cluster):
    cluster.write(pair=cluster.pair())
    with submit(cluster) as process:
        midway(cluster, "pair", process)
        lost = processes(cluster, "pair")["decode"]["host"]
        worker = cluster.program(lost, "launch_server")
        cluster.slurm.hosts["login"].run(f"ip link set {lost} down")
        worker.wait(60)
        cluster.slurm.call("scontrol", "update", f"nodename={lost}", "state=down", "reason=test")
        until((cluster.results / cluster.id("pair") / "attempts").exists, 120)
        midway(cluster, "pair", process)
        assert lost not in {each["host"] for each in processes(cluster, "pair").values()}
        cluster.slurm.hosts["login"].run(f"ip link set {lost} up")
        cluster.slurm.call("scontrol", "update", f"nodename={lost}", "state=resume")
        process.send_signal(signal.SIGINT)
    assert cluster.finish(process).cases[-1]["attempts"].startswith(f"node on {lost}: ")
    cluster.assert_clean()
