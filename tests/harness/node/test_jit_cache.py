import os
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest

from servegate.assets.view import view_of
from servegate.config.site import load_site
from servegate.node import jit_cache as module
from servegate.node.jit_cache import cache_env, check_jit, jit_cache, jit_root


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("kernel")


def contents(site, image="sha256:a"):
    with jit_cache(site, image) as folder:
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_kernels_are_kept_for_their_own_image(site):
    with jit_cache(site, "sha256:a") as folder:
        write(folder, "triton/k")
    assert contents(site) == {"triton/k"}
    assert contents(site, "sha256:b") == set()


def test_two_cells_on_one_image_do_not_share_a_folder(site):
    with jit_cache(site, "sha256:a") as first:
        write(first, "aiter/build/op/lock")
        assert contents(site) == set()
        assert (first / "aiter/build/op/lock").exists()


def test_what_a_killed_run_wrote_is_dropped_and_the_rest_kept(site, start):
    with jit_cache(site, "sha256:a") as folder:
        write(folder, "triton/old/k")
    # File times move in ticks of some milliseconds.
    time.sleep(0.05)

    def body(say, pause):
        with jit_cache(site, "sha256:a") as folder:
            write(folder, "triton/new/k", "vllm/half")
            say("written")
            pause()

    run = start(body)
    run.hear()
    run.kill()
    assert contents(site) == {"triton/old/k"}


def test_builds_that_a_stopped_server_left_locked_are_dropped(site):
    with jit_cache(site, "sha256:a") as folder:
        write(
            folder / "aiter/build",
            "done/lib.so",
            "done/lock_free.h",
            "op/lock",
            "op/lib.so",
            "lock_mha",
            "mha/a.o",
        )
    assert contents(site) == {"aiter/build/done/lib.so", "aiter/build/done/lock_free.h"}


def test_a_cache_that_cannot_be_repaired_is_set_aside(site, monkeypatch):
    def roots_files(path, ignore_errors=False):
        if not ignore_errors:
            raise PermissionError(path)

    with jit_cache(site, "sha256:a") as folder:
        write(folder, "aiter/build/op/lock", "triton/k")
    monkeypatch.setattr(shutil, "rmtree", roots_files)
    assert contents(site) == set()


def test_each_cache_gets_its_own_place_in_the_folder():
    env = cache_env("/jit")
    assert env["TRITON_CACHE_DIR"] == "/jit/triton"
    assert len(set(env.values())) == len(env)


@pytest.fixture
def mounts(tmp_path, monkeypatch):
    """File systems by folder, with the default cache under `home`."""
    kinds = {"/": "ext4", tmp_path / "home": "nfs4"}
    (tmp_path / "local").mkdir(mode=0o755)
    (tmp_path / "servegate.toml").write_text('[node]\nroot = "node"\n')
    monkeypatch.setenv("SERVEGATE_SITE", str(tmp_path / "servegate.toml"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(module, "_LOCAL", tmp_path / "local")
    monkeypatch.setattr(
        psutil,
        "disk_partitions",
        lambda all: [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in kinds.items()],
    )
    return kinds


@pytest.mark.parametrize("kind", ["nfs", "nfs4", "lustre", "fuse.sshfs"])
def test_a_default_cache_on_the_network_gives_way_to_a_private_local_folder(mounts, tmp_path, kind):
    mounts[tmp_path / "home"] = kind
    own = tmp_path / f"local/servegate-jit-{os.geteuid()}"
    with jit_cache(load_site(), "sha256:a") as folder:
        assert folder.is_relative_to(own)
    assert own.stat().st_mode & 0o777 == 0o700
    assert str(own) in check_jit(load_site()).text


def test_the_copies_of_a_checkpoints_code_go_there_too(mounts, tmp_path):
    (model := tmp_path / "model").mkdir()
    (tmp_path / "blob").touch()
    (model / "code.py").symlink_to(tmp_path / "blob")
    assert view_of(model, {}, load_site(), pinned=True).path.is_relative_to(jit_root(load_site()))


def test_a_checkpoint_that_needs_no_view_does_not_read_the_mount_table(mounts, tmp_path, monkeypatch):
    monkeypatch.delattr(psutil, "disk_partitions")
    (model := tmp_path / "model").mkdir()
    (model / "code.py").touch()
    assert view_of(model, {}, load_site(), pinned=True) is None


def test_a_cache_that_is_local_or_was_chosen_stays(mounts, tmp_path):
    usual = tmp_path / "home/servegate/jit"
    mounts[usual.parent] = "xfs"
    assert (jit_root(load_site()), check_jit(load_site())) == (usual, None)
    del mounts[usual.parent]
    (tmp_path / "servegate.toml").write_text('cache = "home/servegate"')
    assert jit_root(load_site()) == usual
    assert not any((tmp_path / "local").iterdir())


@pytest.mark.parametrize("flaw", ["link", "open", "another's", "replaceable", "network"])
def test_a_local_folder_that_is_not_ours_alone_is_not_used(mounts, tmp_path, monkeypatch, flaw):
    if flaw == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    own = tmp_path / f"local/servegate-jit-{os.geteuid()}"
    own.mkdir(mode=0o700)
    if flaw == "link":
        own.symlink_to(own.rename(tmp_path / "elsewhere"))
    elif flaw == "open":
        own.chmod(0o777)
    elif flaw == "replaceable":
        own.parent.chmod(0o777)
    elif flaw == "network":
        mounts[own.parent] = "nfs"
    assert jit_root(load_site()) == tmp_path / "home/servegate/jit"
    assert "Set cache" in check_jit(load_site()).text
