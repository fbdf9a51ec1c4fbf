import json
import shlex
from urllib.parse import quote

import pytest

from servegate.config.site import ContainerSettings, Site
from servegate.record.masking import Masker
from servegate.record.result import Result
from servegate.runtimes.container.spec import ContainerSpec
from servegate.secrets import looks_secret, redact, secret_values, spellings, without_secret_names

from support.results import failed, fault, point, result, scored

SECRET = "Zq81\"x\\y'é  Wm42pLk9"
REFUSED = ["AWS_SECRET_KEY", "DB_PASSWD", "MY_PRIVATE_KEY", "db_password", "X_APIKEY", "TOKEN", "MY_TOKEN"]
SETTINGS = {"QUANT_PER_TOKEN": "dynamic", "MY_EOS_TOKEN": "<|end|>", "MAX_TOKEN": "1000000"}


@pytest.mark.parametrize(("name", "value"), [*((name, "hunter2") for name in REFUSED), *SETTINGS.items()])
def test_all_that_a_catalog_refuses_is_masked_and_it_takes_settings(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert looks_secret(name, value) == (name in REFUSED)
    assert value in secret_values(Site())
    assert without_secret_names({name: value, "PATH": "/bin"}, Site()) == {name: "***", "PATH": "/bin"}


@pytest.mark.parametrize(
    "said",
    [
        *(spell(SECRET) for spell in (str, repr, json.dumps, shlex.quote, quote)),
        json.dumps(json.dumps(SECRET)),
        repr(SECRET.encode()),
        " ".join(SECRET.split()),
        f"key {SECRET[:9]}",
        f"'{SECRET[:7]}...{SECRET[-8:]}'",
    ],
)
def test_a_secret_is_found_escaped_and_clipped(said):
    masked = redact(said, spellings(SECRET))
    assert "Zq81" not in masked
    assert "Wm42" not in masked


@pytest.mark.parametrize(
    "weak", ["servegate", "000000", "passed", "kimi_k3", "threshold", "accuracy", "standin"]
)
def test_a_weak_password_leaves_a_result_usable(weak):
    definition = {"command": ["sh", "-c", "exec ./standin.py --len 1000000"], "perf": {"a": {"api": weak}}}
    stored = result(scored(), point(), failed("b", fault(cause=f"saw {weak}")), definition=definition)
    masked = Result.model_validate_json(Masker([weak], stored).record(stored).model_dump_json())
    assert masked.outcomes[2].cause == "saw ***"
    assert masked.model_dump(exclude={"outcomes"}) == stored.model_dump(exclude={"outcomes"})
    for before, after in zip(stored.outcomes, masked.outcomes, strict=True):
        for name in ("test", "kind", "verdict", "gate", "repro", "accuracy", "perf"):
            assert getattr(before, name) == getattr(after, name)


@pytest.mark.parametrize("secret", ["hunter2", "hf_abcdefghijklmnop"])
def test_a_secret_that_was_pasted_into_a_cell_is_masked(secret):
    env = {"STORE": f"redis://me:{secret}@store"}
    used = {"env": env, "argv": ["serve", f"--store={secret}"]}
    stored = result(
        failed(f"test_a.py::test_it[{secret}]", name=""), definition={"env": env, "note": secret}, used=used
    )
    assert secret not in Masker([secret], stored).record(stored).model_dump_json()


def test_a_password_of_digits_is_not_taken_out_of_a_figure():
    assert redact("pin 000000: 0.000000 is below 1000000", ["000000"]) == "pin ***: 0.000000 is below 1000000"


def test_a_long_secret_is_masked_in_any_setting():
    stored = result(definition={"perf": {"a": {"traces": "/runs/hf_abcdefghijklmnop/traces.jsonl"}}})
    masked = Masker(["hf_abcdefghijklmnop"], stored).record(stored)
    assert masked.definition == {"perf": {"a": {"traces": "/runs/***/traces.jsonl"}}}


def test_another_programs_files_stay_readable(tmp_path):
    row = {"000000": 1000000, "error": f"no {SECRET}"}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    (tmp_path / "table.csv").write_bytes(b"\xff," + SECRET.encode())
    Masker([*spellings(SECRET), "000000"]).files([tmp_path, *tmp_path.iterdir()])
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert rows == [row | {"error": "no ***"}] * 2
    assert (tmp_path / "table.csv").read_bytes() == b"\xff,***"


@pytest.mark.parametrize(
    ("url", "masked"),
    [
        ("redis://me:pw@store:6379/0", "redis://me:***@store:6379/0"),
        ("redis://:123456@store", "redis://:***@store"),
        ("amqp://me:servegate@a,amqp://me:p@ss@b", "amqp://me:***@a,amqp://me:***@b"),
        ('{"to": "https://me@corp:s%2Fx@h"}', '{"to": "https://me@corp:***@h"}'),
        ("x @ git+https://ghp_abcdefghijklmnopqrstu@h/x@v1", "x @ git+https://***@h/x@v1"),
        ("git+ssh://git@h/x@v1", None),
        ("http://h:8000/a@b", None),
        ('{"to":"http://h:8000","by":"a@b"}', None),
        ("docker://engine:1.0@sha256:abc", None),
        ("redis://me:${DB_PASSWORD}@store", None),
    ],
)
def test_a_password_in_a_url_is_told_by_its_place(url, masked):
    cell = {"env": {"U": url}, "args": {"--to": url}, "packages": [url], "overlay": {"args": {"U": url}}}
    stored = result(failed("b", fault(cause=url)), definition=cell, used={"argv": [url], "env": {"U": url}})
    expected = stored.model_dump_json().replace(json.dumps(url), json.dumps(masked or url))
    assert Masker([], stored).record(stored).model_dump_json() == expected
    assert without_secret_names({"U": url}, Site()) == {"U": masked or url}


def test_passwords_in_the_urls_of_the_environment_the_site_and_the_cell_are_secrets(monkeypatch):
    monkeypatch.setenv("SOME_MIRROR", "http://me:of-the-shell@mirror")
    site = Site(container=ContainerSettings(env={"STORE": "redis://me:of-the-site@store"}))
    found = secret_values(site, {"roles": {"decode": {"args": {"--to": ["http://me:of%2Fthe-cell@h"]}}}})
    assert {"of-the-shell", "of-the-site", "of%2Fthe-cell", "of/the-cell"} <= set(found)


def test_a_url_with_a_password_stays_off_a_containers_command_line():
    spec, hidden = ContainerSpec("i", ("x",), {"U": "redis://me:pw@h", "V": "redis://h"}).without_values([])
    assert (spec.env, spec.secrets, hidden) == ({"V": "redis://h"}, ("U",), {"U": "redis://me:pw@h"})
