import json
import logging
import os
import random
import signal
import socket
import stat
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from servegate.node import locks
from servegate.node.leases import acquire
from servegate.node.locks import locks_folder
from servegate.node.owner import Owner
from servegate.record.verdict import FaultError, Verdict


@pytest.fixture
def lease(site, gpus):
    taken = []

    def lease(count, site=site, **options):
        defaults = {"label": "mine", "candidates": gpus, "ports": 0, "progress": lambda text: None}
        taken.append(acquire(site, count=count, **{**defaults, **options}))
        return taken[-1]

    yield lease
    for one in taken:
        one.release()


@pytest.fixture
def cell(start, lease):
    """Another run, which holds its lease until it is told to proceed."""

    def cell(label, count, **options):
        def body(say, pause):
            held = lease(count, label=label, progress=say, **options)
            say(f"got {indices(held)}")
            pause()
            held.release()

        return start(body)

    return cell


@pytest.fixture
def no_wait(tree):
    return tree.site(lease_wait=0.01)


def indices(lease):
    return [gpu.index for gpu in lease.gpus]


def test_small_cells_pack_side_by_side(lease):
    leases = [lease(count, ports=4) for count in (2, 4, 2)]
    assert [indices(one) for one in leases] == [[0, 1], [2, 3, 4, 5], [6, 7]]
    assert len({port for one in leases for port in one.ports}) == 12


def test_the_deadline_blames_the_node_names_the_holder_and_keeps_nothing(cell, lease, no_wait):
    other = cell("theirs", 6)
    other.until("got")
    with pytest.raises(
        FaultError, match=rf"theirs \(user .*pid {other.process.pid}\) holds GPU 0,1,2,3,4,5"
    ) as e:
        lease(4, no_wait)
    assert e.value.fault.verdict is Verdict.NODE
    assert indices(lease(2, no_wait)) == [6, 7]


def test_a_whole_node_cell_is_not_overtaken(cell, lease):
    first = lease(2)
    big = cell("big", 8)
    assert "mine" in big.until("waiting")
    small = cell("small", 2)
    assert "big" in small.hear()
    first.release()
    big.until("got")
    big.proceed()
    assert small.until("got") == "got [0, 1]"


def test_runs_that_were_granted_other_gpus_do_not_queue_for_each_other(cell, lease, gpus, no_wait):
    lease(4, candidates=gpus[:4])
    cell("waiter", 4, candidates=gpus[:4]).until("waiting")
    assert indices(lease(4, no_wait, candidates=gpus[4:])) == [4, 5, 6, 7]


def test_a_cell_without_gpus_never_queues(cell, lease, no_wait):
    lease(8)
    cell("waiter", 8).until("waiting")
    assert len(lease(0, no_wait, ports=4).ports) == 4


def test_killed_holders_and_waiters_drop_out(cell, lease, no_wait):
    holder = cell("holder", 2)
    holder.until("got")
    waiter = cell("waiter", 8)
    waiter.until("waiting")
    waiter.kill()
    holder.kill()
    assert len(lease(8, no_wait).gpus) == 8


def test_a_suspended_waiter_is_overtaken(start, lease, monkeypatch):
    lease(2)
    start(lambda say, pause: lease(8, progress=lambda text: (say(text), pause()))).until("waiting")
    monkeypatch.setattr(locks, "_STALE_SECONDS", 0.2)
    assert indices(lease(2)) == [2, 3]


def test_an_interrupted_wait_leaves_the_queue(lease, no_wait):
    def interrupt(text):
        raise KeyboardInterrupt

    lease(2)
    with pytest.raises(KeyboardInterrupt):
        lease(8, progress=interrupt)
    assert len(lease(6, no_wait).gpus) == 6


def test_clean_gpus_go_first_and_dirty_ones_only_when_waiting_cannot_help(lease, no_wait):
    def usable(gpu):
        return gpu.index >= 5

    first = lease(2, usable=usable)
    assert indices(first) == [5, 6]
    with pytest.raises(FaultError, match="holds GPU 5,6"):
        lease(2, no_wait, usable=usable)
    first.release()
    assert indices(lease(4, no_wait, usable=usable)) == [0, 5, 6, 7]


def test_a_port_in_use_is_passed_over_and_the_gpus_go_back(tree, lease, no_wait):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        with pytest.raises(FaultError, match="free ports"):
            lease(8, tree.site(ports=(port, port)), ports=1)
    assert len(lease(8, no_wait).gpus) == 8


@pytest.mark.parametrize("wanted", [{"count": 1}, {"count": 0, "ports": 1}])
def test_a_lease_that_is_handed_over_lasts_as_long_as_its_new_owner(tree, start, lease, wanted):
    new_owner = start(lambda say, pause: pause())

    def keep(say, pause):
        held = lease(8, ports=1)
        held.hand_over(Owner.of(new_owner.process.pid))
        held.release()
        say(held.ports[0])

    run = start(keep)
    port = run.hear()
    run.process.join()
    site = tree.site(lease_wait=0.01, ports=(port, port))
    with pytest.raises(FaultError, match=r"kept server of mine|free ports"):
        lease(site=site, **wanted)
    new_owner.kill()
    after = lease(site=site, **wanted)
    assert after.gpus or after.ports == (port,)


def test_a_new_owner_that_cannot_be_seen_has_the_lease_while_it_holds_the_lock(tree, lease, no_wait):
    held = lease(8, tree.site(keep=0.001))
    with os.fdopen(os.dup(held.owner_lock.fileno())):
        held.hand_over(replace(Owner.me(), namespace=1))
        with pytest.raises(FaultError, match="kept server of mine"):
            lease(1, no_wait)
    assert len(lease(8, no_wait).gpus) == 8


@pytest.mark.parametrize(
    ("differs", "seconds", "kept"),
    [({}, -9, True), ({"start": 1}, 99, False), ({"namespace": 1}, 99, True), ({"namespace": 1}, -9, False)],
)
def test_the_first_releases_kept_lease_goes_by_pid_or_else_by_time(site, gpus, lease, differs, seconds, kept):
    heir = {key: getattr(Owner.me(), key) for key in ("host", "pid", "start", "namespace")} | differs
    written = {"who": "the kept server of old", "heir": heir, "until": time.time() + seconds}
    (locks_folder(site) / f"gpu-{gpus[0].uuid}.lock").write_text(json.dumps(written))
    assert lease(1).gpus == (gpus[1 if kept else 0],)


def test_lock_files_keep_the_keys_that_older_releases_read(site, gpus, lease):
    mine = lease(1)
    mine.hand_over(Owner.me())
    held = json.loads((locks_folder(site) / f"gpu-{gpus[0].uuid}.lock").read_text())
    assert (list(held), held["heir"]) == (["who", "heir", "until"], asdict(mine.owner_lock.owner))
    queued = json.loads((locks_folder(site) / "lease-0.lock").read_text())
    assert list(queued) == ["who", "wants", "number", "admitted", "seen"]


def test_a_lease_is_logged_from_request_to_release(lease, caplog):
    with caplog.at_level(logging.DEBUG, "servegate.node"):
        lease(2).release()
    assert caplog.messages == [
        "asking for a lease of 2 GPUs and 0 ports for mine",
        "got GPUs [0, 1] and ports () for mine",
        "releasing the lease of mine",
    ]


def test_a_child_does_not_keep_its_dead_parents_lease(start, lease, no_wait):
    def body(say, pause):
        lease(8)
        if os.fork() == 0:
            say(os.getpid())
        time.sleep(120)

    parent = start(body)
    orphan = parent.hear()
    try:
        parent.kill()
        assert len(lease(8, no_wait).gpus) == 8
    finally:
        os.kill(orphan, signal.SIGKILL)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_place_of_a_lock_is_not_written_through(site, gpus, lease, tmp_path, link):
    file = tmp_path / "notes"
    file.write_text("keep")
    link(file, locks_folder(site) / f"gpu-{gpus[0].uuid}.lock")
    with pytest.raises(FaultError, match="cannot use"):
        lease(8)
    assert file.read_text() == "keep"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_users_with_strict_umasks_share_the_node(tree, start, lease):
    def as_user(uid):
        def body(say, pause):
            os.setuid(uid)
            os.umask(0o077)
            lease(8, site, ports=1, label=f"of-{uid}", progress=say)
            say("got")
            pause()

        return start(body)

    # Other users cannot enter pytest's own folder.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o1777)
        site = tree.site(locks=Path(folder, "site/locks"), lease_wait=60)
        first = as_user(60001)
        assert first.hear() == "got"
        second = as_user(60002)
        assert "of-60001" in second.hear()
        first.kill()
        second.until("got")
        assert stat.S_IMODE(site.node.locks.stat().st_mode) == 0o1777


def test_many_runs_never_hold_one_gpu_or_port_twice(start, lease, tmp_path):
    def worker(seed):
        def body(say, pause):
            for count in random.Random(seed).choices([0, 1, 2, 2, 4, 8], k=6):
                held = lease(count, ports=4)
                marks = [tmp_path / f"held-{name}" for name in (*indices(held), *held.ports)]
                for mark in marks:
                    mark.touch(exist_ok=False)
                time.sleep(0.02)
                for mark in marks:
                    mark.unlink()
                held.release()
            say("done")

        return start(body)

    assert [run.hear() for run in [worker(seed) for seed in range(8)]] == ["done"] * 8
