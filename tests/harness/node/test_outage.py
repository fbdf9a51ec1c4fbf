import os
import subprocess
import sys

import pytest
from huggingface_hub import HfApi

from servegate.assets.outage import is_outage
from servegate.gates.traces import tap

from support.canned_replies import scripted
from support.standin import free_port


def wrapped_error(url):
    """As a library that only says that it could not load something."""
    with pytest.raises(Exception) as raised:  # noqa: PT011 - whichever the hub's client lets through
        HfApi(url, token=False).dataset_info("org/questions")
    error = OSError("cannot load")
    error.__cause__ = raised.value
    return error


@pytest.fixture(autouse=True)
def _online(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize(("status", "outage"), [(401, False), (404, False), (429, True), (503, True)])
def test_the_hubs_answer_is_read_through_the_errors_around_it(status, outage):
    with scripted(lambda _: (status, b"")) as server:
        assert is_outage(wrapped_error(server.url)) == outage


def test_no_answer_is_an_outage():
    assert is_outage(wrapped_error(f"http://127.0.0.1:{free_port()}"))


@pytest.mark.parametrize(("error", "code"), [("ConnectionError", tap.OUTAGE), ("FileNotFoundError", 1)])
def test_the_fetch_for_a_replay_tells_an_outage_by_its_exit_code(tmp_path, error, code):
    (module := tmp_path / "aiperf/common/tokenizer.py").parent.mkdir(parents=True)
    module.write_text(f"raise {error}('no luck')")
    program = f"import runpy; runpy.run_path({tap.__file__!r})['_fetch']('org/tiny')"
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False
    )
    assert (ended.returncode, ended.stderr) == (code, "cannot load the tokenizer org/tiny: no luck\n")
