import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from servegate.node.node_lock import exclusive, exclusive_wanted, shared
from servegate.record.verdict import FaultError, Verdict


@pytest.fixture
def enter(start, site):
    def enter(section, site=site):
        def body(say, pause):
            with section(site, "m-a", say):
                say("in")
                pause()

        return start(body)

    return enter


def test_work_runs_beside_work(enter):
    assert [enter(shared).hear() for _ in range(2)] == ["in", "in"]


@pytest.mark.parametrize(
    ("first", "second"), [(shared, exclusive), (exclusive, shared), (exclusive, exclusive)]
)
def test_a_measurement_overlaps_nothing_and_a_killed_holder_lets_go(enter, first, second):
    holder = enter(first)
    assert holder.hear() == "in"
    waiter = enter(second)
    assert f"pid {holder.process.pid}" in waiter.hear()
    holder.kill()
    waiter.until("in")


def test_later_work_does_not_starve_a_waiting_measurement(enter):
    early = enter(shared)
    early.until("in")
    perf = enter(exclusive)
    perf.until("waiting")
    late = enter(shared)
    assert "waiting for the perf measurement of m-a (user " in late.hear()
    early.proceed()
    perf.until("in")
    perf.proceed()
    late.until("in")


def test_a_waiting_measurement_is_seen_until_it_ends(enter, site):
    enter(shared).until("in")
    assert not exclusive_wanted(site)
    perf = enter(exclusive)
    perf.until("waiting")
    assert exclusive_wanted(site)
    perf.kill()
    assert not exclusive_wanted(site)


def test_a_site_may_share_its_own_measurements_but_not_those_of_others(enter, tree):
    sharing = tree.site(share_during_perf=True)
    runs = [enter(section, sharing) for section in (shared, exclusive, exclusive)]
    assert [run.hear() for run in runs] == ["in"] * 3
    for run in runs:
        run.kill()
    enter(exclusive).until("in")
    assert enter(shared, sharing).hear().startswith("waiting")


def test_threads_of_one_process_wait_for_each_other_up_to_the_deadline(tree, site):
    def measure():
        with exclusive(tree.site(lease_wait=0.01), "m-a", print):
            return "measured"

    with ThreadPoolExecutor(1) as background:
        with shared(site, "m-b", print), pytest.raises(FaultError) as caught:
            background.submit(measure).result()
        assert caught.value.fault.verdict is Verdict.NODE
        assert "waiting for the work of m-b (user " in caught.value.fault.cause
        assert background.submit(measure).result() == "measured"


def test_under_contention_no_measurement_has_company(start, site, tmp_path):
    inside = tmp_path / "inside"
    inside.mkdir()

    def worker(name):
        def body(say, pause):
            company = []
            for section in (shared, exclusive) * 2:
                with section(site, name, lambda text: None):
                    (inside / name).touch()
                    time.sleep(0.02)
                    if section is exclusive:
                        company += [path.name for path in inside.iterdir() if path.name != name]
                    (inside / name).unlink()
            say(company)

        return start(body)

    assert [run.hear() for run in [worker(name) for name in "abcd"]] == [[]] * 4
