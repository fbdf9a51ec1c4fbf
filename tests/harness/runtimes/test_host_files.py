"""`mounts`, `[container]`, and the host's files that a cell names."""

import json
import shutil

import pytest

from servegate.cli import main

from support.project import THEN_SERVE, Project

IMAGE = f"acme/engine@sha256:{'a' * 64}"


@pytest.fixture
def cli(project, monkeypatch, capsys):
    """Runs a command on one cell, whose catalog has files beside it. Gives its status and output."""
    monkeypatch.setenv("SERVEGATE_SITE", project.env["SERVEGATE_SITE"])
    monkeypatch.setenv("PROJECT", str(project.root))
    monkeypatch.chdir(project.root / "weights")
    for name in ("my.jinja", "pd.sh", "lora/adapter.json", "auto/x", "server.log"):
        (project.root / name).parent.mkdir(exist_ok=True)
        (project.root / name).touch()
    (project.root / "lora/link.json").symlink_to("../my.jinja")
    (project.root / "loop").symlink_to("loop")

    def run(*command, site="", **fields):
        (project.root / "servegate.toml").write_text(f'weights = ["weights"]\n{site}')
        cell = json.dumps({"backend": "vllm", "image": IMAGE, "quick_check": True} | fields)
        project.write(a=json.loads(cell.replace("ROOT", str(project.root))))
        status = main([*command, *project.selection()])
        return status, "".join(capsys.readouterr()).replace(str(project.root), "ROOT")

    return run


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (
            {"args": "--chat-template ./my.jinja"},
            "args.--chat-template: ./my.jinja is a file of this machine",
        ),
        ({"args": "--chat-template my.jinja"}, "mounts: [my.jinja:/mnt/my.jinja], and name it /mnt/my.jinja"),
        ({"args": "--chat-template ROOT/my.jinja"}, "mounts: [ROOT/my.jinja]"),
        ({"args": "--chat-template ./my.jinja", "mounts": ["my.jinja:/t.jinja"]}, "will not see"),
        ({"args": {"--hf-overrides": {"a": {"b": "ROOT/my.jinja"}}}}, "args.--hf-overrides: ROOT/my.jinja"),
        ({"env": {"TUNED": "/opt/a.csv:ROOT/my.jinja"}}, "env.TUNED: ROOT/my.jinja"),
        ({"mounts": ["gone.jinja:/t.jinja"]}, "mounts.0: there is no ROOT/weights/gone.jinja"),
        ({"mounts": ["../loop:/x"]}, "mounts.0: there is no ROOT/loop"),
        ({"mounts": ["gone"], "runtime": "process"}, "mounts.0: there is no"),
        ({"mounts": ["/dev/../dev/dri:rw"]}, "mounts.0: remove it"),
        (
            {"mounts": ["lora:/t", "my.jinja:/t/my.jinja"]},
            "/t/my.jinja lies in the read-only mount of ROOT/lora",
        ),
        ({"mounts": ["lora:/t"], "args": "--chat-template /t/nope.jinja"}, "which has no such file"),
        ({"mounts": ["lora:/t"], "args": "--chat-template /t/link.json"}, "where it links to /my.jinja"),
        ({"backend": "custom", "command": ["serve", "--lora", "a=ROOT/my.jinja"]}, "command: ROOT/my.jinja"),
        ({"env": {"TUNED": "/opt/a.csv,ROOT/my.jinja"}}, "env.TUNED: ROOT/my.jinja"),
        ({"mounts": ["my.jinja:t.jinja"]}, "mounts.0: the target must be a full path"),
        ({"mounts": ["my.jinja:/"]}, "other than /"),
        ({"mounts": ["my.jinja:/t:z"]}, "mounts.0: write source:target"),
        ({"mounts": ["my.jinja:/t", "pd.sh:/t/"]}, "mounts.1: an earlier mount has the target /t"),
        ({"mounts": ["my.jinja:/t"], "runtime": "process"}, "runtime cannot mount ROOT/my.jinja at /t"),
    ],
)
def test_check_refuses(cli, fields, said):
    status, output = cli("check", **fields)
    assert (status, said in output) == (1, True), output


@pytest.mark.parametrize(
    "fields",
    [
        {"args": "--chat-template /t.jinja", "mounts": "./my.jinja:/t.jinja:ro"},
        {"args": "--chat-template ROOT/lora/adapter.json", "mounts": ["lora"]},
        {"args": "--chat-template ROOT/my.jinja", "site": '[container]\nmounts = ["$PROJECT"]'},
        {"args": "--chat-template ./my.jinja", "runtime": "process"},
        {"args": "--chat-template my.jinja", "waive": {"host_files": "the image has the same checkout"}},
        {"args": "--chat-template examples/tools.jinja --dtype auto --log-file ROOT/server.log"},
        {"env": {"SSL_CERT_FILE": "/etc/passwd", "TMPDIR": "/tmp", "URL": "http://a/b", "LONG": "x." * 9000}},
    ],
)
def test_check_passes_without_a_warning(cli, fields):
    assert cli("check", **fields) == (0, "1 of 1 cells are valid\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {"PYTORCH_TUNABLEOP_FILENAME": "ROOT/my.jinja"}},
        {"backend": "custom", "command": ["sh", "-c", "cd /app && cat my.jinja; serve {port}"]},
    ],
)
def test_check_only_warns_of_a_file_that_the_server_may_not_need(cli, fields):
    status, output = cli("check", **fields)
    assert (status, "my.jinja is a file of this machine" in output) == (0, True)


def test_a_commands_own_file_is_mounted_unless_that_is_waived(cli, project):
    (project.root / "serve").touch()
    cell = {"backend": "custom", "command": ["./serve", "{port}"]}
    assert "-v ROOT/serve:ROOT/serve:ro" in cli("plan", "--format=commands", **cell)[1]
    waived = cli("plan", "--format=commands", waive={"host_files": "the image's own"}, **cell)[1]
    assert ("--entrypoint ./serve" in waived, "ROOT/serve" in waived) == (True, False)


def test_auto_does_not_hide_a_missing_mount_of_the_sites(project):
    with (project.root / "servegate.toml").open("a") as site:
        site.write('[container]\nmounts = ["/mnt/no such share"]')
    project.write(a=project.process(image=IMAGE, runtime="auto"))
    assert project.run().verdicts("a") == ["config"]


def test_check_warns_of_a_folder_and_of_a_source_that_another_node_may_have(cli):
    status, output = cli("check", args="--lora-modules mine=ROOT/lora", mounts=["/mnt/no such share"])
    assert (status, output.count("warning:")) == (0, 2)
    assert "ROOT/lora is a folder of this machine" in output
    assert "there is no /mnt/no such share on this machine" in output


@pytest.mark.parametrize(
    ("site", "said"),
    [
        ('runtime = "podmn"', "did you mean 'podman'"),
        ('[container]\nmounts = ["a:b"]', "container.mounts.0: the target must be"),
        ('[container]\ndevices = ["/dev/dri"]', "container.devices: remove /dev/dri"),
        ('[container]\ncapabilities = "IPC_LOCK,NET_ADMIN"', "is not a capability"),
        ("[container]\nlimits = {memlok = -1}", "did you mean 'memlock'"),
        ('[container.env]\nHF_TOKEN = "hf_value"', "container.env.HF_TOKEN: looks like a secret"),
        ('[container.env]\nHIP_VISIBLE_DEVICES = "0"', "remove it"),
    ],
)
def test_a_bad_site_file_is_refused_by_its_field(cli, site, said):
    status, output = cli("check", site=site)
    assert (status != 0, "servegate.toml:" in output, said in output) == (True, True, True), output
    assert "hf_value" not in output


def test_a_plan_has_all_that_the_site_and_the_cell_give(cli):
    site = 'runtime = "podman"\n[container]\nmounts = ["lora:/lora:rw"]\ndevices = ["/dev/null"]\n'
    site += 'capabilities = ["IPC_LOCK"]\nlimits = {core = 5}\nenv = {NCCL_IB_HCA = "ionic_0"}'
    plan = ("plan", "--format=commands")
    output = cli(*plan, site=site, mounts=["my.jinja:/lora/t.jinja"])[1]
    parts = ["podman run", "--cap-add=IPC_LOCK", "--device=/dev/null", "core=5", "-v ROOT/lora:/lora "]
    parts += ["-v ROOT/my.jinja:/lora/t.jinja:ro", "-e NCCL_IB_HCA=ionic_0", f"docker.io/{IMAGE}"]
    assert sorted(parts, key=output.index) == parts
    assert "docker run" in cli(*plan, site=site, runtime="docker")[1]
    assert "podman run" in cli(*plan, site=site, runtime="auto")[1]
    assert "enroot start" in cli(*plan, "--cell-runtime=enroot", site=site, runtime="docker")[1]


def test_an_inherited_mount_stays_beside_the_file_that_wrote_it(cli, project):
    (other := project.root / "other/cells.yaml").parent.mkdir()
    other.write_text(
        f"model: {{name: {project.model}, repo: acme/tiny}}\ncells: {{b: {{extends: {project.id('a')}}}}}"
    )
    command = ("plan", "--format=commands", f"--cell-catalog={other}")
    assert cli(*command, mounts=["my.jinja:/t.jinja"])[1].count("-v ROOT/my.jinja:/t.jinja:ro") == 2


@pytest.mark.docker
def test_what_is_missing_is_found_before_a_server_starts(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "my.jinja").touch()
    project.write(
        source=project.container(mounts=["/mnt/no such share"]),
        flag=project.container(args="--chat-template ./my.jinja"),
    )
    run = project.run()
    assert (run.verdicts("source"), run.verdicts("flag")) == (["config"], ["config"])
    assert "mounts: [./my.jinja:/mnt/my.jinja]" in run.of("flag")[0].text
    assert project.log("source") == project.log("flag") == ""
    with (tmp_path / "servegate.toml").open("a") as site:
        site.write('[container]\ndevices = ["/dev/no-such-nic"]')
    assert project.run().verdicts("flag") == ["node"]


@pytest.mark.docker
def test_a_custom_container_gets_its_script_and_weights_and_repro_carries_the_small_files(project):
    root, secret = project.root, "hf_a-token-of-mine"
    seen = "cat /t.jinja /root/.cache/huggingface/hub/models--acme--tiny/snapshots/*/model.safetensors"
    (root / "pd.sh").write_text(seen + THEN_SERVE.format(port="$1", model="$2"))
    files = {"my.jinja": "template, ", "large": "x" * 2**21, "hub.token": "x", "notes": secret}
    for name, text in files.items():
        (root / name).write_text(text)
    (root / "linked").mkdir()
    (root / "linked/hf").symlink_to(root / "hub.token")
    mounts = ["my.jinja:/t.jinja", "large", "hub.token", "notes", "linked"]
    by_path = ["sh", "-c", "cat {weights}/model.safetensors" + THEN_SERVE]
    custom = {"backend": "custom", "rehearse": False}
    project.write(
        a=project.container(command=["bash", "pd.sh", "{port}", "{model}"], mounts=mounts, **custom),
        by_path=project.container(command=by_path, **custom),
    )
    assert project.run(env={"HF_TOKEN": secret}).status == 0
    assert (project.log("a")[:17], project.log("by_path")[:7]) == ("template, weights", "weights")
    folder = shutil.move(project.results / project.id("a"), root / "downloaded")
    assert sorted(path.name for path in folder.glob("mounts/*/*")) == ["my.jinja", "pd.sh"]

    for path in (root / "my.jinja", root / "pd.sh", project.catalog):
        path.unlink()
    assert project.servegate("repro", folder).status == 0
    assert project.log("a").startswith("template, weights")


@pytest.mark.docker
def test_a_custom_container_gets_a_model_that_is_a_folder(project):
    cell = project.container(backend="custom", command=["sh", "-c", "cat {model}/model.*" + THEN_SERVE])
    project.write(a=cell)
    assert project.run(f"--cell-set=model.repo={project.weights}").status == 0
    assert project.log("a").startswith("weights")
