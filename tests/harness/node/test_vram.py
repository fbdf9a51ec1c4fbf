import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from servegate.catalog.cell import Timeouts
from servegate.node import vram
from servegate.node.gpus import _dying
from servegate.node.vram import await_idle, await_release, check_vram
from servegate.record.verdict import Verdict

from support.gpu_tree import GIB, IDLE, IDLE_AT_MOST, VRAM

GONE = 2**22 + 1
RELEASE = Timeouts().release


@pytest.fixture
def gpus(gpus):
    return gpus[:2]


@pytest.fixture
def clock(tree, monkeypatch):
    """Simulated time. `percent` maps a second to the share of every GPU that is in use from then on."""
    clock = SimpleNamespace(now=0, percent={})

    def sleep(seconds):
        clock.now += seconds
        for due in [second for second in clock.percent if second <= clock.now]:
            tree.set_all_vram_used(VRAM * clock.percent.pop(due) // 100)

    def play(percent):
        clock.percent = {clock.now + second: share for second, share in percent.items()}
        sleep(0)

    clock.play = play
    monkeypatch.setattr(vram, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(vram, "_POLL_SECONDS", 5)
    return clock


@pytest.fixture
def start(gpus, source, clock):
    def start(fraction, *, balanced=False, timeout=RELEASE, progress=lambda _: None):
        return await_idle(gpus, source, fraction, balanced=balanced, timeout=timeout, progress=progress)

    return start


def verdicts(checks):
    return [("note" if f.note else "ok") if f.ok else f.verdict.value for f in checks]


def test_vram_is_held_against_the_fraction_and_the_holder_is_named(tree, source, gpus):
    tree.set_holder(1, os.getpid(), 15 * GIB)
    assert verdicts(check_vram(gpus, source, 0.88)) == ["ok", "note"]
    for fraction in (0.95, None):
        (check,) = [check for check in check_vram(gpus, source, fraction) if not check.ok]
        assert check.text.startswith("GPU 1 has 272.7 GiB")
        assert f"pid {os.getpid()}" in check.text
        assert check.verdict is Verdict.NODE


@pytest.mark.parametrize(
    ("percent", "fraction", "expected"),
    [
        (0.1, None, "ok"),
        (4, None, "note"),
        (4, 0.95, "note"),
        (10, 0.88, "note"),
        (11, None, "node"),
        (11, 0.5, "node"),
        (9, 0.93, "node"),
        (4, 0.97, "config"),
        (0.1, 1.0, "config"),
    ],
)
def test_memory_that_no_process_holds(tree, source, gpus, percent, fraction, expected):
    tree.set_vram_used(0, int(VRAM * percent / 100))
    assert verdicts(check_vram(gpus[:1], source, fraction)) == [expected]


def test_an_unbalanced_group_fails_where_the_engine_minds(tree, source, gpus):
    tree.set_holder(1, os.getpid(), 40 * GIB)
    assert [f.ok for f in check_vram(gpus, source, 0.8)] == [True, True]
    assert [f.ok for f in check_vram(gpus, source, 0.8, balanced=True)] == [True, False]


def test_an_unreadable_meter_is_not_clean(tree, source, gpus, start, clock):
    tree.set_vram_used(0, None)
    for check in (*check_vram(gpus[:1], source, 0.5), start(0.5)[0], await_release(gpus, source, {}, 0)):
        assert not check.ok
        assert "unknown" in check.text
    assert clock.now == 5


def test_four_servers_follow_each_other_on_a_node_that_drains_slowly(source, gpus, start, clock):
    released = []
    for fraction, balanced in ((0.88, False), (0.85, True), (0.85, True), (0.93, False)):
        began = clock.now
        assert all(check.ok for check in start(fraction, balanced=balanced))
        assert clock.now == began
        before = {gpu.index: source.reading(gpu).vram_used for gpu in gpus}
        clock.play({0: 90, 300: 50, 500: 12, 600: 4})
        released.append((*verdicts([await_release(gpus, source, before, RELEASE)]), clock.now - began))
    assert released == [("note", 605), ("ok", 600), ("ok", 600), ("ok", 600)]


@pytest.mark.parametrize(("fraction", "ready"), [(0.85, 405), (0.95, 705), (None, 405)])
def test_a_start_waits_through_pauses_in_a_drain(start, clock, fraction, ready):
    clock.play({0: 90, 200: 13, 400: 8, 700: 4})
    said = []
    assert verdicts(start(fraction, progress=said.append)) == ["note", "note"]
    assert clock.now == ready
    assert "GPU 0: 259.2 GiB" in said[0]


def test_a_drain_that_is_under_way_is_left_to_end(start, clock):
    clock.play({0: 90, 5: 10, 10: 8, 15: 6, 20: 4})
    assert "11.5 GiB is held" in start(0.85)[0].text


@pytest.mark.parametrize("timeout", [1, RELEASE])
def test_both_waits_last_as_long_as_the_cell_says(source, gpus, start, clock, timeout):
    clock.play({0: 50})
    assert (verdicts(start(0.88, timeout=timeout)), clock.now) == (["node", "node"], timeout)
    assert (await_release(gpus, source, {}, timeout).ok, clock.now) == (False, 2 * timeout)


@pytest.mark.parametrize(("fraction", "balanced"), [(0.88, False), (None, False), (0.5, True)])
def test_a_running_holder_ends_the_wait_and_is_the_first_check(tree, start, clock, fraction, balanced):
    tree.set_vram_used(0, 30 * GIB)
    tree.set_holder(1, os.getpid(), 100 * GIB)
    first = start(fraction, balanced=balanced)[0]
    assert (first.ok, first.verdict, clock.now) == (False, Verdict.NODE, 5)
    assert f"pid {os.getpid()}" in first.text


@pytest.mark.parametrize("holder", ["gone", "zombie", "small", "another namespace"])
def test_other_holders_do_not_end_the_wait(tree, start, clock, eventually, holder):
    with subprocess.Popen(["true"]) as child:
        eventually(lambda: psutil.Process(child.pid).status() == psutil.STATUS_ZOMBIE)
        pid = {"gone": GONE, "zombie": child.pid}.get(holder, os.getpid())
        tree.set_holder(0, pid, GIB // 2 if holder == "small" else 250 * GIB)
        if holder == "another namespace":
            tree.enter_pid_namespace()
        clock.play({0: 90, 100: 13, 200: 4})
        assert (verdicts(start(0.85)), clock.now) == (["note", "note"], 205)


def test_a_process_that_is_stuck_with_a_kill_pending_is_dying():
    status = b"Name:\tpython\nState:\tD (disk sleep)\nVmSize:\t9 kB\nSigPnd:\t0000\nShdPnd:\t%s\n"
    assert [_dying(status % mask) for mask in (b"0100", b"4000")] == [True, False]


def test_a_holder_that_cannot_be_seen_fails_no_cell_that_fits(tree, start):
    tree.enter_pid_namespace()
    tree.set_holder(0, GONE, 60 * GIB)
    assert verdicts(start(0.5, timeout=30)) == ["note", "ok"]


def test_only_memory_beyond_what_was_there_before_counts_as_stuck(tree, source, gpus):
    tree.set_vram_used(1, 40 * GIB)
    assert await_release(gpus, source, {1: 40 * GIB}, 0).ok
    check = await_release(gpus, source, {1: IDLE}, 0)
    assert not check.ok
    assert "GPU 1: 40.0 GiB is held by no process" in check.text


def test_a_process_that_outlives_the_server_is_no_idle_level(tree, source, gpus):
    tree.set_holder(1, os.getpid(), 30 * GIB)
    tree.set_vram_used(1, 30 * GIB + IDLE_AT_MOST)
    assert await_release(gpus, source, {1: 30 * GIB + IDLE}, 0).ok
    tree.set_holder(1, os.getpid(), 5 * GIB)
    check = await_release(gpus, source, {1: IDLE}, 0)
    assert not check.ok
    assert "stop what holds" in check.advice


def test_an_interrupted_run_waits_briefly_and_blames_nobody(source, gpus, clock):
    clock.play({0: 90})
    check = await_release(gpus, source, {}, RELEASE, interrupted=lambda: clock.now >= 50)
    assert (verdicts([check]), clock.now) == (["note"], 170)
    assert not await_release(gpus, source, {}, 10, interrupted=lambda: True).ok
