import io
import json

import pytest
from huggingface_hub import constants

from servegate.config.options import Options
from servegate.config.site import Site
from servegate.gates.accuracy.data import (
    GSM8K_HASHES,
    GSM8K_REVISION,
    DataUnavailable,
    arithmetic_splits,
    content_hash,
    download_gsm8k,
    prepare_data,
    read_rows,
)
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import FaultError

from support.canned_replies import scripted
from support.data import shared_data
from support.standin import free_port

ROWS = [
    {"question": "Zoë has 2\u2028pens. How many?", "answer": "#### 2"},
    {"question": "1?", "answer": "#### 1"},
]
PLAIN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("servegate.gates.accuracy.data._PAUSES", (0, 0, 0))
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def point_at(url):
        monkeypatch.setattr(constants, "ENDPOINT", url)

    point_at(f"http://127.0.0.1:{free_port()}")
    return point_at


def prepare(tmp_path, data_dir=None, progress=lambda _: None, **settings):
    spec = AccuracyTask(**{"task": "gsm8k", **settings})
    return prepare_data(spec, Options(Site(cache=tmp_path / "cache"), data=data_dir), progress)


def local(tmp_path, test=PLAIN):
    folder = tmp_path / "mes données" / "gsm8k"
    folder.mkdir(parents=True)
    (folder / "test.jsonl").write_bytes(test if isinstance(test, bytes) else test.encode())
    (folder / "train.jsonl").write_bytes(PLAIN.encode())
    return folder.parent


def parquet(rows):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def test_the_official_files_match_the_pinned_hashes(tmp_path):
    said = []
    folder = prepare(tmp_path, shared_data("gsm8k").parent, said.append)
    assert (folder, said) == (shared_data("gsm8k"), [])


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        ("\n" + PLAIN.replace("\n", "\n  \n")).encode(),
        "\n".join(json.dumps({"id": 1, "answer": row["answer"], **row}) for row in ROWS).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "blank lines", "other keys and escapes"],
)
def test_how_a_file_was_saved_does_not_change_its_hash(tmp_path, saved):
    folder = prepare(tmp_path, local(tmp_path, saved))
    assert content_hash(read_rows(folder / "test.jsonl")) == content_hash(ROWS)


def test_local_data_that_is_not_official_runs_and_says_so(tmp_path):
    said = []
    assert prepare(tmp_path, local(tmp_path), said.append)
    assert "not the official gsm8k" in said[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PLAIN + '\n{"question": "cut', "test.jsonl:4: not valid JSON"),
        (PLAIN + '{"question": "q"}', "test.jsonl:3: answer: missing"),
        ("[1]", "test.jsonl:1: question: missing"),
        (b"\xe9\n", "test.jsonl:1: not UTF-8"),
        ("\n", "test.jsonl: holds no questions"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, content, cause):
    with pytest.raises(FaultError, match=cause) as raised:
        prepare(tmp_path, local(tmp_path, content))
    assert raised.value.fault.verdict == "config"


def test_a_wrong_folder_is_refused_and_never_replaced_by_the_hub(tmp_path):
    above = local(tmp_path)
    with pytest.raises(FaultError, match="--cell-data: there is no") as raised:
        prepare(tmp_path, above / "gsm8k")
    assert not isinstance(raised.value, DataUnavailable)
    assert raised.value.fault.advice.endswith(f"--cell-data={above}")


def test_the_hub_is_asked_once_at_the_pinned_revision_and_again_if_the_cache_rots(tmp_path, hub):
    files = {split: parquet(read_rows(shared_data("gsm8k", f"{split}.jsonl"))) for split in GSM8K_HASHES}
    with scripted(lambda request: files[request.path.rpartition("/")[2].partition("-")[0]]) as server:
        hub(server.url)
        folder = prepare(tmp_path)
        prepare(tmp_path)
        assert [request.path for request in server.requests] == [
            f"/datasets/openai/gsm8k/resolve/{GSM8K_REVISION}/main/{split}-00000-of-00001.parquet"
            for split in files
        ]
        (folder / "test.jsonl").write_text(PLAIN)
        prepare(tmp_path)
    assert content_hash(read_rows(folder / "test.jsonl")) == GSM8K_HASHES["test"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda _: (403, b""), "HTTP 403"),
        (lambda _: b"<html>", "damaged"),
        (lambda _: parquet(ROWS), "not the official one"),
    ],
)
def test_a_hub_that_gives_anything_else_leaves_the_data_unavailable(tmp_path, hub, answer, cause):
    with scripted(answer) as server:
        hub(server.url)
        with pytest.raises(DataUnavailable, match=cause) as raised:
            prepare(tmp_path)
    assert (raised.value.fault.verdict, len(server.requests)) == ("config", 1)
    assert not (tmp_path / "cache").exists()


def test_without_a_hub_the_advice_names_the_option(tmp_path):
    with pytest.raises(DataUnavailable, match="cannot be reached") as raised:
        prepare(tmp_path)
    assert "--cell-data=" in raised.value.fault.advice
    assert raised.value.fault.verdict == "node"


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_hub_in_trouble_is_asked_again_and_then_is_the_nodes_fault(tmp_path, hub, status):
    answers = [(status, b"")] * 7 + [parquet(ROWS)]
    with scripted(lambda _: answers.pop(0)) as server:
        hub(server.url)
        with pytest.raises(DataUnavailable, match=f"HTTP {status}") as raised:
            prepare(tmp_path)
        assert raised.value.fault.verdict == "node"
        assert download_gsm8k("test") == ROWS


def test_the_sums_are_right_distinct_and_never_change():
    splits = arithmetic_splits()
    rows = splits["test"] + splits["train"]
    assert len({row["question"] for row in rows}) == len(rows)
    for row in rows:
        left, right = row["question"].removeprefix("What is ").removesuffix("?").split(" + ")
        assert int(left) + int(right) == int(row["answer"])
    assert content_hash(splits["test"]).startswith("82be93f196f0a083")
