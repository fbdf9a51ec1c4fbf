"""A rehearsal refuses what would stop the start, and nothing else. engines/ has it on the real engines."""

import os
from contextlib import contextmanager

import pytest

from servegate.config.site import load_site
from servegate.node import leases
from servegate.node.preflight import detect

from support.hub import checkpoint_files, serve_hub
from support.images import docker, standin_image
from support.project import Project, until
from support.standin import STANDIN, engine_env

BAD_FLAG = {"--no-such-flag": 1}
TRUST = {"--trust-remote-code": True}
TRANSFORMERS = """
import os, runpy

class AutoConfig:
    def from_pretrained(folder, trust_remote_code):
        raise ValueError("Transformers does not recognize this architecture")

class AutoTokenizer:
    def from_pretrained(folder, trust_remote_code):
        if not trust_remote_code:
            raise ValueError("Please pass the argument trust_remote_code=True")
        return runpy.run_path(os.path.join(folder, "tokenization_own.py"))
"""
"""Model-written, with as little of the real library as these tests need."""


def wrapped(project, name, script):
    """The variables under which `vllm` is this shell script, followed by the stand-in."""
    program = project.root / name / "vllm"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\n{script}\nexec {STANDIN}/bin/vllm "$@"\n')
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{engine_env()['PATH']}"}


def with_packages(project, name, files):
    for path, text in files.items():
        (project.root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (project.root / name / path).write_text(text)
    return {"PYTHONPATH": f"{project.root / name}{os.pathsep}{engine_env()['PYTHONPATH']}"}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("rehearsals"))
    (project.weights / "tokenization_own.py").write_text("from os import a_name_that_was_removed\n")
    cell = project.engine
    library = with_packages(project, "library", {"transformers.py": TRANSFORMERS})
    image = {
        "amd_aiter-0.1.9.dist-info/METADATA": "Name: amd-aiter\nVersion: 0.1.9\n",
        "pytorch_triton_rocm-3.5.0.dist-info/METADATA": "Name: pytorch-triton-rocm\nVersion: 3.5.0\n",
        ".info/version": "7.2.4\n",
        "sitecustomize.py": "print('the image has its own sitecustomize')",
    }
    shy = '[ -z "$SERVEGATE_REHEARSAL" ] || { echo "No HIP GPUs are available"; exit 1; }'
    old = 'echo "vllm: error: unrecognized arguments: --served-model-name x" >&2; exit 2'
    project.write(
        healthy=cell(env=with_packages(project, "image", image) | {"ROCM_PATH": str(project.root / "image")}),
        vllm_flag=cell(args=BAD_FLAG),
        sglang_choice=cell("sglang", args={"--kv-cache-dtype": "fp8"}),
        atom_flag=cell("atom", args=BAD_FLAG),
        our_flag=cell(env=wrapped(project, "old", old)),
        no_program=cell(env={"PATH": str(project.root)}),
        no_package=cell("sglang", env={"PYTHONPATH": ""}),
        cache=cell(env={"TRITON_CACHE_DIR": "/proc/triton"}),
        tokenizer=cell(args=TRUST, env=library),
        other_loader=cell(env=library),
        undecided=cell(env=wrapped(project, "shy", shy)),
        off=cell(args=BAD_FLAG, rehearse=False),
    )
    return project, project.run()


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ("vllm_flag", "error: unrecognized arguments: --no-such-flag"),
        ("sglang_choice", "invalid choice: 'fp8'"),
        ("atom_flag", "Remove or rename it in the cell's args"),
        ("our_flag", "--served-model-name is not in the cell's args"),
        ("no_program", "cannot run 'vllm'"),
        ("no_package", "No module named 'sglang'"),
        ("cache", "env.TRITON_CACHE_DIR: the server could not write to /proc/triton"),
        ("tokenizer", "cannot import name 'a_name_that_was_removed'"),
    ],
)
def test_a_refusal_has_the_engines_words_and_starts_no_server(matrix, cell, says):
    project, run = matrix
    (case,) = run.of(cell)
    assert (case["verdict"], says in case.text, "rehearsal" in case["cause"]) == ("config", True, True)
    assert "start" not in project.result(cell)["phases"]


@pytest.mark.parametrize(
    ("cell", "says"),
    [("undecided", "No HIP GPUs are available"), ("other_loader", "does not recognize this architecture")],
)
def test_what_it_cannot_decide_is_a_note(matrix, cell, says):
    project, run = matrix
    assert run.verdicts(cell) == ["passed"]
    assert any("could not check" in note and says in note for note in project.result(cell)["notes"])


def test_one_error_makes_one_note_and_the_run_ends_with_the_table(matrix):
    project, run = matrix
    (note,) = [note for note in project.result("healthy")["notes"] if "The rehearsal" in note]
    assert "could not check the config or the tokenizer" in note
    assert "short test summary" not in run.output


def test_a_healthy_cell_starts_once_and_its_components_are_recorded(matrix):
    project, run = matrix
    assert (run.verdicts("healthy"), len(project.starts())) == (["passed"], 3)
    assert project.result("healthy")["used"]["components"] == {
        "aiter": "0.1.9",
        "triton": "3.5.0",
        "rocm": "7.2.4",
    }
    assert (project.results / project.id("healthy") / "rehearsal.log").read_text().count("its own site") == 2
    project.assert_clean(containers=False)


def test_a_cell_can_do_without(matrix):
    project, run = matrix
    assert (run.verdicts("off"), "rehearse" in project.result("off")["phases"]) == (["config"], False)


@pytest.mark.engines
def test_what_the_real_start_would_not_mind_is_no_refusal(project):
    lock = project.root / "lock"
    build = f"""
import pathlib, time
lock = pathlib.Path("{lock}")
try:
    lock.write_text("held")
    time.sleep(600)
finally:
    lock.write_text("released")
"""
    project.write(
        slow=project.engine(
            env=with_packages(project, "slow", {"transformers.py": build}), timeouts={"start": 12}
        ),
        foreign_cache=project.engine("sglang", env={"VLLM_CACHE_ROOT": "/proc/vllm"}),
        mesh=project.engine("atom", env={"USE_ATOMESH_ENTRYPOINTS": "1"}),
    )
    run = project.run()
    assert (run.status, lock.read_text()) == (0, "released"), run.output
    assert '"parsed"' not in (project.results / project.id("mesh") / "rehearsal.log").read_text()


@pytest.mark.engines
def test_a_refused_cell_downloads_no_weights_and_a_sound_one_nothing_twice(project):
    project.write(bad=project.engine(args=BAD_FLAG), good=project.engine())
    project.catalog.write_text(project.catalog.read_text().replace("acme/tiny", "acme/new"))
    with serve_hub() as hub:
        hub.publish("acme/new", files := checkpoint_files())
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(project.root / "hf")}
        assert project.servegate("run", *project.selection("bad"), env=env).verdicts("bad") == ["config"]
        assert sorted(hub.downloads) == sorted(name for name in files if not name.endswith(".safetensors"))
        assert project.servegate("run", *project.selection("good"), env=env).status == 0
    assert sorted(hub.downloads) == sorted(files)


@contextmanager
def busy(node):
    """Another run holds all the GPUs."""
    site = load_site(node.root)
    gpus = detect(site).gpus()
    lease = leases.acquire(site, label="other", candidates=gpus, count=8, ports=0, progress=print)
    try:
        yield
    finally:
        lease.release()


def test_on_a_busy_node_it_sees_no_gpu_and_waits_only_where_the_parser_needs_one(node):
    seen = node.root / "seen"
    needy = f'echo "$HIP_VISIBLE_DEVICES" >> {seen}; [ "$HIP_VISIBLE_DEVICES" != -1 ] || exit 1'
    whole = {"gpus": {"count": 8}, "args": BAD_FLAG}
    node.write(a=node.engine(**whole), b=node.engine(**whole, env=wrapped(node, "needy", needy)))
    with busy(node):
        doctor = node.servegate("doctor", *node.selection(), "--cell-runtime=process").output
        assert doctor.count("config   rehearsal: this engine does not know") == 1
        assert "note     rehearsal: The rehearsal had no GPU and could not check the flags" in doctor
        process = node.start("run", *node.selection())
        until(lambda: seen.read_text().split() == ["-1", "-1"] and node.result("a")["finished"])
    run = node.finish(process)
    assert seen.read_text().split() == ["-1", "-1", "0,1,2,3,4,5,6,7"]
    assert (run.verdicts("a"), run.verdicts("b"), node.starts()) == (["config"], ["config"], [])
    node.assert_clean(containers=False)


def test_it_keeps_off_a_gpu_that_has_room_beside_a_strangers_server(node):
    node.write(a=node.engine(gpus={"count": 8}, args={"--gpu-memory-utilization": 0.4}))
    node.tree.set_vram_used(0, 144 << 30)
    node.tree.set_holder(0, os.getpid(), 144 << 30)
    doctor = node.servegate("doctor", *node.selection(), "--cell-runtime=process").output
    assert "ok       rehearsal: checkpoints, flags\n" in doctor


@contextmanager
def derived(project, name, *lines):
    """The stand-in's image with a few more lines."""
    tag = f"servegate-test/{name}:{project.model}"
    docker("build", "-t", tag, "-", input="\n".join([f"FROM {standin_image()}", *lines]))
    try:
        yield tag
    finally:
        docker("rmi", tag)


@pytest.mark.engines
def test_a_container_is_rehearsed_with_its_own_user_mounts_and_devices(node):
    """The image's user is not root, which is how root fares on NFS too."""
    checkout = ["WORKDIR /workspace", "RUN mkdir sglang && touch sglang/__init__.py"]
    with derived(node, "user", "USER 12345") as user, derived(node, "checkout", *checkout) as shadowed:
        node.write(
            cache=node.container(image=user, gpus={"count": 1}),
            shadowed=node.container(backend="sglang", image=shadowed, gpus={"count": 1}),
        )
        run = node.run()
        (node.tree.root / "dev/kfd").chmod(0o600)
        doctor = node.servegate("doctor", *node.selection("cache"))
    assert (run.verdicts("cache"), run.verdicts("shadowed")) == (["node"], ["passed"])
    assert f"could not write to {node.root}/cache/jit" in run.of("cache")[0].text
    assert (doctor.status, "node     rehearsal: the server could not open /dev/kfd" in doctor.output) == (
        1,
        True,
    )
    node.assert_clean()


def test_doctor_says_what_it_tried_and_what_it_left_out(project):
    project.write(
        here=project.engine(),
        absent=project.engine(packages=["no-such-engine==1"]),
        off=project.engine(args=BAD_FLAG, rehearse=False),
    )
    run = project.servegate("doctor", *project.selection(), "--cell-runtime=process")
    assert "ok       rehearsal: checkpoints, flags\n" in run.output
    assert "note     rehearsal: left out, as its image or packages are not here; --pull" in run.output
    assert ("--no-such-flag" in run.output, project.starts(), project.results.exists()) == (False, [], False)


def test_a_cell_that_names_a_file_in_the_images_folder_keeps_that_folder(project):
    image = {"backend": "sglang", "image": "engine:1"}
    project.write(
        a=image | {"env": {"PYTHONPATH": "/opt/a:/opt/b"}},
        b=image | {"args": {"--chat-template": "examples/tools.jinja"}},
        c=image | {"args": {"--speculative-token-map": "maps/freq.pt"}},
        d=image | {"env": {"PYTHONPATH": "/opt/a:sglang/python"}},
        e=image | {"env": {"AITER_CONFIG_FMOE": "aiter/a.csv:aiter/b.csv"}},
    )
    commands = project.servegate("plan", *project.selection(), "--format=commands").output.split("\n\n")
    assert ["--workdir" in each for each in commands] == [True, False, False, False, False]
    assert all("--ulimit core=0" in each and "--ulimit nofile=" in each for each in commands)
