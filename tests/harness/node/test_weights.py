import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from servegate.assets.hub import list_files
from servegate.assets.weights import check_hub, expected, fetch, fetch_small, find
from servegate.backends.launch import Checkpoint
from servegate.catalog.cell import Cell, Model
from servegate.config.site import Site
from servegate.node.gpus import NoGpus
from servegate.node.locks import Lock
from servegate.node.owner import Owner
from servegate.node.preflight import DISK_FLOOR
from servegate.record.verdict import FaultError, Verdict
from servegate.runner.planning import plan

from support.hub import checkpoint_files, etag, safetensors, serve_hub

REPO = "org/tiny"
COMMIT = "ab" * 20
PINNED = Checkpoint(REPO, COMMIT)
FILES = checkpoint_files()
SHARD = "model-00002-of-00002.safetensors"
SHARDS = {name for name in FILES if name.endswith(".safetensors")}
CODE = {**FILES, "tokenization.py": b"from .parts.encoding import x", "parts/encoding.py": b"x = 1"}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield hub


@pytest.fixture
def site(tmp_path):
    return Site(weights=(tmp_path / "shared", tmp_path / "local"), cache=tmp_path / "cache")


def unplug(hub):
    hub.shutdown()
    hub.server_close()


def cached(folder, commit=COMMIT, files=FILES):
    home = folder / "models--org--tiny"
    snapshot = home / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (home / "blobs").mkdir()
    for name, body in files.items():
        (blob := home / "blobs" / etag(name, body)).write_bytes(body)
        (link := snapshot / name).parent.mkdir(exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


def plain(folder, commit=None):
    notes = folder / REPO / ".cache/huggingface/download"
    notes.mkdir(parents=True)
    for name, body in FILES.items():
        (folder / REPO / name).write_bytes(body)
        if commit:
            (notes / f"{name}.metadata").write_text(f"{commit}\n{etag(name, body)}\n{time.time()}\n")
    return folder / REPO


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if not path.is_dir()
    }


def links(folder):
    return {path.name for path in folder.rglob("*") if path.is_symlink()}


def assert_mounted(weights):
    for path in weights.path.rglob("*"):
        while path.is_symlink():
            path = Path(os.path.normpath(path.parent / path.readlink()))
            assert any(map(path.is_relative_to, weights.mounts))
    assert weights.path in weights.mounts


def test_a_local_folder_is_used_as_it_is_and_claims_no_revision(site, tmp_path):
    weights = fetch(Checkpoint(str(tmp_path), COMMIT), site, print)
    assert (weights.path, weights.revision, weights.mounts) == (tmp_path, None, (tmp_path,))
    assert check_hub(Checkpoint(str(tmp_path / "typo")), site).verdict is Verdict.CONFIG


def test_the_first_folder_with_the_pinned_revision_wins_without_the_hub(site, hub):
    first, _ = map(cached, site.weights)
    assert fetch(PINNED, site, print).path == first
    assert fetch(Checkpoint(REPO, COMMIT[:7]), site, print).revision == COMMIT
    assert hub.requests == []


def test_where_the_weights_were_found_is_logged(site, caplog):
    snapshot = cached(site.weights[0])
    with caplog.at_level("DEBUG", "servegate.assets"):
        fetch(PINNED, site, print)
    assert caplog.messages == [f"the weights of {REPO} at {COMMIT} are in {snapshot}"]


def test_the_default_folder_is_the_hugging_face_cache(tmp_path):
    snapshot = cached(tmp_path / "hf/hub")
    assert find(PINNED, Site()).path == snapshot


@pytest.mark.parametrize(
    "damage",
    [
        lambda snapshot: (snapshot / SHARD).unlink(),
        lambda snapshot: [(snapshot / name).unlink() for name in (SHARD, "model.safetensors.index.json")],
        lambda snapshot: (snapshot / "config.json").unlink(),
        lambda snapshot: (snapshot / "tokenizer.json").resolve().unlink(),
        lambda snapshot: (snapshot / SHARD).write_bytes(FILES[SHARD][:-1]),
        lambda snapshot: (snapshot / SHARD).write_text("version https://git-lfs.github.com/spec/v1"),
        lambda snapshot: (snapshot / "model.safetensors.index.json").write_text("[]"),
        lambda snapshot: (snapshot / "../../blobs/etag.incomplete").touch(),
    ],
    ids=["shard", "unindexed shard", "config", "dangling", "cut short", "pointer", "bad index", "incomplete"],
)
def test_a_copy_that_is_incomplete_is_passed_over(site, damage):
    broken, whole = map(cached, site.weights)
    damage(broken)
    assert find(PINNED, site).path == whole


def test_a_plain_folder_serves_a_pinned_cell_only_with_proof_of_its_revision(site):
    unknown, proven = plain(site.weights[0]), plain(site.weights[1], COMMIT)
    assert find(PINNED, site).path == proven
    assert find(Checkpoint(REPO, "cd" * 20), site) is None
    unpinned = fetch(Checkpoint(REPO), site, print)
    assert (unpinned.path, unpinned.revision) == (unknown, None)
    (proven / f".cache/huggingface/download/{SHARD}.metadata").write_text("cd" * 20)
    assert find(PINNED, site) is None


def test_mounts_hold_every_step_of_the_links_and_no_other_model(site):
    folder = site.weights[0]
    snapshot = cached(folder)
    blob, stored = (snapshot / SHARD).resolve(), folder / "blobs/ab/abcd"
    stored.parent.mkdir(parents=True)
    blob.rename(stored)
    blob.symlink_to("../../blobs/ab/abcd")
    assert set(find(PINNED, site).mounts) == {snapshot, blob.parent, folder / "blobs"}


def test_runs_that_want_one_model_download_it_once_where_the_plan_said(site, hub):
    extras = {"pytorch_model.bin": b"b", "onnx/config.json": b"o", "q4.gguf": b"g", "runs/events": b"r"}
    checkpoint = Checkpoint(REPO, hub.publish(REPO, {**FILES, **extras}))
    planned, said = expected(checkpoint, site), []
    assert check_hub(checkpoint, site).ok
    assert hub.downloads == []
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: fetch(checkpoint, site, said.append), range(2))) == [planned] * 2
    assert planned.path.is_relative_to(site.weights[1])
    assert {path.name: path.read_bytes() for path in planned.path.iterdir()} == FILES
    assert sorted(hub.downloads) == sorted(FILES)
    assert any(text.startswith(f"downloading {REPO}") for text in said)
    (planned.path / "tokenizer.json").unlink()
    assert find(checkpoint, site) is None


def test_an_unpinned_cell_follows_the_hub_and_then_manages_without_it(site, hub):
    stale = cached(site.weights[1])
    (stale.parent.parent / "refs").mkdir()
    (stale.parent.parent / "refs/main").write_text(COMMIT)
    head = hub.publish(REPO, checkpoint_files(b"n"))
    assert fetch(Checkpoint(REPO), site, print).revision == list_files(REPO, "main").commit == head
    unplug(hub)
    said = []
    assert fetch(Checkpoint(REPO), site, said.append).revision == head
    assert "cannot reach the hub" in said[0]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_stopped_download_leaves_no_process_and_resumes(site, hub, start, eventually, how):
    checkpoint = Checkpoint(REPO, hub.publish(REPO, FILES))
    snapshot = expected(checkpoint, site).path
    hub.stall_on = SHARD

    def body(say, pause):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            fetch(checkpoint, site, say)
        pause()

    run = start(body)
    eventually(lambda: hub.stalled.is_set() and len(list(snapshot.iterdir())) == len(FILES) - 1)
    (worker,) = [Owner.of(child.pid) for child in psutil.Process(run.process.pid).children()]
    os.kill(run.process.pid, how)
    eventually(lambda: not worker.alive())
    assert find(checkpoint, site) is None
    hub.stall_on, hub.downloads = None, []
    assert fetch(checkpoint, site, print).path == snapshot
    assert hub.downloads == [SHARD]
    assert not list(site.weights[1].rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        (Checkpoint("org/gated"), "is gated"),
        (Checkpoint("org/typo"), "has no org/typo"),
        (Checkpoint("org/gated", COMMIT), "has no revision"),
        (Checkpoint("not a/repo/name"), "neither a folder"),
    ],
)
def test_what_the_hub_refuses_is_the_cells_fault(site, hub, checkpoint, cause):
    hub.publish("org/gated", FILES)
    hub.gated.add("org/gated")
    check = check_hub(checkpoint, site)
    assert (check.ok, check.verdict) == (False, Verdict.CONFIG)
    assert cause in check.text


def test_a_hub_out_of_reach_is_the_nodes_fault(site, hub):
    unplug(hub)
    with pytest.raises(FaultError, match="cannot reach the hub") as caught:
        fetch(PINNED, site, print)
    assert caught.value.fault.verdict is Verdict.NODE


def test_a_checkpoint_too_large_for_the_disk_is_never_started(site, hub, tmp_path):
    checkpoint = Checkpoint(REPO, hub.publish(REPO, FILES))
    hub.claimed_size = shutil.disk_usage(tmp_path).total
    assert not check_hub(checkpoint, site).ok
    with pytest.raises(FaultError, match="free disk") as caught:
        fetch(checkpoint, site, print)
    assert caught.value.fault.verdict is Verdict.NODE
    assert hub.downloads == []


def test_a_refusal_during_the_download_keeps_its_verdict(site, hub):
    checkpoint = Checkpoint(REPO, hub.publish(REPO, FILES))
    with pytest.raises(FaultError, match="gated") as caught:
        fetch(checkpoint, site, lambda text: hub.gated.add(REPO))
    assert caught.value.fault.verdict is Verdict.CONFIG


def test_the_small_files_come_first_and_once_and_never_pass_for_the_checkpoint(site, hub):
    small = {"tiktoken.model": b"t" * 2**21, "tokenizer.model.v3": b"v" * 2**21, "chat_template.jinja": b"c"}
    files = {**FILES, **small, "demo.mp4": b"m" * 2**21}
    large = {name for name in files if name.endswith((".safetensors", ".mp4"))}
    checkpoint = Checkpoint(REPO, hub.publish(REPO, files))
    first = fetch_small(checkpoint, site, print)
    assert not first.whole
    assert {path.name for path in first.path.iterdir()} == files.keys() - large
    assert find(checkpoint, site) is None
    whole = fetch(checkpoint, site, print)
    assert (whole.whole, whole.path, whole.mounts) == (True, first.path, first.mounts)
    assert sorted(hub.downloads) == sorted(files)
    assert fetch_small(checkpoint, site, print) == whole


def test_the_small_files_do_not_wait_for_another_runs_download(site, hub):
    checkpoint = Checkpoint(REPO, hub.publish(REPO, CODE))
    (site.weights[1] / ".locks").mkdir(parents=True)
    impatient = site.model_copy(update={"node": site.node.model_copy(update={"lease_wait": 0.1})})
    with closing(Lock(site.weights[1] / ".locks/models--org--tiny.lock")) as lock:
        assert lock.take()
        small = fetch_small(checkpoint, impatient, print)
    assert (contents(small.path).keys(), links(small.path)) == (CODE.keys() - SHARDS, set())
    assert find(checkpoint, site) is None
    whole = fetch(checkpoint, site, print)
    assert (whole.path, contents(whole.path), links(whole.path)) == (small.path, CODE, SHARDS)


def test_remote_code_is_never_behind_a_link_and_any_user_can_read_it(site):
    umask = os.umask(0o077)
    try:
        snapshot = cached(site.weights[0], files=CODE)
        before = contents(site.weights[0])
        with ThreadPoolExecutor() as pool:
            (weights,) = set(pool.map(lambda _: fetch(PINNED, site, print), range(4)))
    finally:
        os.umask(umask)
    assert (contents(weights.path), links(weights.path)) == (CODE, SHARDS)
    assert str(weights.path).endswith(str(snapshot))
    assert_mounted(weights)
    for path in (weights.path, *weights.path.rglob("*")):
        assert path.is_symlink() or path.stat().st_mode & 0o777 == (0o755 if path.is_dir() else 0o644)
    assert contents(site.weights[0]) == before
    assert find(PINNED, site) == expected(PINNED, site) == weights


def test_a_half_made_folder_is_completed(site):
    cached(site.weights[0], files=CODE)
    weights = fetch(PINNED, site, print)
    (weights.path / SHARD).rename(weights.view.root.with_suffix(".draft"))
    (weights.path / "tokenization.py").write_text("")
    (weights.path / "gone.json").touch()
    assert contents(fetch(PINNED, site, print).path) == CODE


def test_a_local_folder_of_links_is_followed_as_it_changes(site):
    folder = cached(site.weights[0], files=CODE)
    checkpoint = Checkpoint(str(folder))
    assert fetch(checkpoint, site, print) == fetch(checkpoint, site, print)
    (folder / "tokenization.py").write_bytes(b"patched")
    (folder / SHARD).unlink()
    path = fetch(checkpoint, site, print).path
    assert (contents(path), links(path)) == (contents(folder), SHARDS - {SHARD})


def test_remote_code_that_is_no_link_stays_where_it_is(site):
    folder = plain(site.weights[0], COMMIT)
    (folder / "tokenization.py").touch()
    assert fetch(Checkpoint(str(folder)), site, print).path == folder


def test_a_cache_that_cannot_be_written_costs_only_the_copies(site):
    snapshot, said = cached(site.weights[0], files=CODE), []
    site.cache.touch()
    assert fetch(PINNED, site, said.append).path == snapshot
    assert ".py files are links" in said[0]


def test_a_plan_writes_nothing_and_its_commands_make_the_folder(site):
    cached(site.weights[0], files=CODE)
    cell = Cell(id="m-c", model=Model(name="m", repo=REPO, revision=COMMIT), backend="vllm")
    planned = plan(cell, [], site, NoGpus(), "docker")
    making, server = planned.placed[0].shell.split("\ndocker run")
    assert not site.cache.exists()
    subprocess.run(["bash", "-ec", f"{making}\n{making}"], check=True)
    path = planned.config.weights[0].path
    assert (contents(path), links(path)) == (CODE, SHARDS)
    assert str(path) in server
    assert plan(cell, [], site, NoGpus(), "docker").placed[0].shell == f"docker run{server}"
    assert fetch(PINNED, site, print).path == path


@pytest.fixture
def small_disk(monkeypatch):
    """Room for the small files, and for no shard of `LARGE`."""
    usage = shutil.disk_usage("/")._replace(free=DISK_FLOOR + 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


LARGE = {**FILES, **{name: safetensors(2**21, name[10].encode()) for name in SHARDS}}


def test_the_blobs_of_another_commit_need_neither_room_nor_download(site, hub, small_disk):
    cached(site.weights[1], files=LARGE)
    checkpoint = Checkpoint(REPO, hub.publish(REPO, {**LARGE, "README.md": b"new"}))
    assert check_hub(checkpoint, site).ok
    weights = fetch(checkpoint, site, print)
    assert (hub.downloads, weights.path.name) == (["README.md"], checkpoint.revision)


@pytest.mark.parametrize("stage", [cached, plain])
def test_equal_shards_in_another_folder_are_used_where_they_are(site, hub, stage):
    lender = stage(site.weights[0], COMMIT)
    files = {**FILES, "config.json": b"{}", SHARD: safetensors(128, b"n")}
    checkpoint = Checkpoint(REPO, hub.publish(REPO, files))
    weights = fetch(checkpoint, site, print)
    assert (contents(weights.path), weights.revision) == (files, checkpoint.revision)
    assert SHARDS & set(hub.downloads) == {SHARD}
    assert_mounted(weights)
    assert all(path.resolve().is_relative_to(site.weights[1]) for path in site.weights[1].rglob("*"))
    hub.requests.clear()
    assert (fetch(checkpoint, site, print), hub.requests) == (weights, [])

    (lent,) = SHARDS - {SHARD}
    if stage is plain:
        (lender / lent).write_bytes(safetensors(64, b"x"))
        os.utime(lender / lent, (time.time() + 5,) * 2)
    else:
        (lender / lent).resolve().unlink()
    assert find(checkpoint, site) is None
    assert contents(fetch(checkpoint, site, print).path) == files


@pytest.mark.parametrize("mirror", [False, True])
def test_reused_shards_need_no_room_and_a_plans_commands_link_them(site, hub, small_disk, mirror):
    hub.names_only = mirror
    cached(site.weights[0], files=LARGE)
    checkpoint = Checkpoint(REPO, hub.publish(REPO, LARGE))
    assert "4 MiB of identical files are used" in check_hub(checkpoint, site).text
    path = fetch(checkpoint, site, print).path
    shutil.rmtree(site.cache)
    subprocess.run(["bash", "-ec", "\n".join(expected(checkpoint, site).view.shell())], check=True)
    assert contents(path) == LARGE


@pytest.mark.parametrize(
    ("stage", "option"),
    [
        (cached, f"model.revision={COMMIT}"),
        (lambda folder: plain(folder, COMMIT), f"model.revision={COMMIT}"),
        (plain, "model.repo={}"),
    ],
    ids=["cache", "plain", "no metadata"],
)
def test_a_copy_that_was_passed_over_is_named_with_the_option_that_uses_it(
    site, hub, small_disk, stage, option
):
    copy = stage(site.weights[0])
    hint = f"`--cell-set {option.format(copy)}` would use it"
    with pytest.raises(FaultError, match="free disk") as too_large:
        fetch(Checkpoint(REPO, hub.publish(REPO, LARGE)), site, print)
    said = []
    fetch(Checkpoint(REPO, hub.publish(REPO, checkpoint_files(b"n"))), site, said.append)
    unplug(hub)
    offline = check_hub(Checkpoint(REPO, "cd" * 20), site)
    for text in (too_large.value.fault.cause, said[0], offline.advice):
        assert str(copy) in text
        assert hint in text


def test_an_error_of_the_hub_shows_neither_a_mirrors_login_nor_a_downloads_signature():
    from servegate.assets.hub import _fault

    error = OSError("no reply from https://tok@mirror.invalid/a/b?Signature=abc today")
    said = _fault(error, "a/b", None).fault.evidence
    assert said == "OSError: no reply from https://***@mirror.invalid/a/b today"
