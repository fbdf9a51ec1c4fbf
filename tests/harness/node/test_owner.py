import os
from dataclasses import replace

import pytest

from servegate.node.owner import Owner


def test_an_owner_survives_being_written_down():
    assert Owner.parse(str(Owner.me())) == Owner.me()


@pytest.mark.parametrize("text", ["", "host:1:2", "host:x:2:3", "host:-1:2:3"])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        Owner.parse(text)


def test_an_owner_is_dead_from_its_exit_even_before_it_is_reaped(start):
    run = start(lambda say, pause: pause())
    owner = Owner.of(run.process.pid)
    assert owner.alive()
    run.proceed()
    os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
    assert not owner.alive()
    run.process.join()
    assert not owner.alive()


def test_a_reused_pid_is_not_the_owner():
    assert not replace(Owner.me(), start=1).alive()


@pytest.mark.parametrize("elsewhere", [{"host": "another"}, {"namespace": 1}])
def test_an_owner_that_cannot_be_seen_counts_as_alive(elsewhere):
    assert replace(Owner.me(), start=1, **elsewhere).alive()
