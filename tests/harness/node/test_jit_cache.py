import shutil
import time

from servegate.node.jit_cache import cache_env, jit_cache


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


def test_a_cache_that_cannot_be_mended_is_set_aside(site, monkeypatch):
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
