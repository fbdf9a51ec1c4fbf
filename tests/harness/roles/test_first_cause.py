from types import SimpleNamespace

import pytest

from servegate import clock
from servegate.config.site import Site
from servegate.diagnosis.signatures import load_signatures
from servegate.runtimes.base import Exit
from servegate.serving.role_watchdog import Processes

LOST = "RuntimeError: KV transfer from 127.0.0.1:9 failed"


@pytest.mark.parametrize(
    ("error", "prefill_later", "role"),
    [(LOST, 0.01, "prefill"), (LOST, 2, "decode"), ("KeyError: 'scale'", 0.01, "decode")],
)
def test_of_two_exits_at_once_the_one_that_lost_its_peer_is_not_the_cause(
    tmp_path, monkeypatch, error, prefill_later, role
):
    def exited(name, text, at):
        (log := tmp_path / f"{name}.log").write_text(text)
        instance = SimpleNamespace(name=name, log=log, exit=lambda: Exit(1, at=at), oom_killed=lambda: False)
        return SimpleNamespace(instance=instance, member=SimpleNamespace(title=name, role=name), node=None)

    monkeypatch.setattr(clock, "sleep", lambda _: None)
    traceback = f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n{error}\n'
    workers = [exited("prefill", "serving\n", prefill_later), exited("decode", traceback, 0)]
    assert Processes(workers, load_signatures(Site()), lambda: False).first_cause(None).role == role
