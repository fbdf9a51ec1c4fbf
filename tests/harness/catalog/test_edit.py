import pytest

from servegate.catalog.edit import pin_sites, rewrite
from servegate.errors import InputError

FILE = """\
# Modèle
model:
    name: m
    repo: org/m   # gated{revision}

cells:
  a:
    image: &image   r/a:1{digest}  # keep
  b: {{image: 'r/b:1{digest}', note: r/a:1}}
  c: {{image: *image}}
  d:
    image: >-
      r/d:1{digest}
  e: {{extends: a, image: null}}
---
model: {{name: n, repo: org/n{flow}}}
---
model: {{name: o, repo: "org/o", revision: {branch}}}
---
model:
  revision:{blank} # none yet
  repo: org/p
"""
BEFORE = FILE.format(revision="", digest="", flow="", branch="main", blank="")
AFTER = FILE.format(
    revision="\n    revision: abc1",
    digest="@sha256:0f",
    flow=", revision: abc1",
    branch="abc1",
    blank=" abc1",
)


def pin(file, revision="abc1"):
    rewrite(
        file, {one: f"{one.value}@sha256:0f" if one.kind == "image" else revision for one in pin_sites(file)}
    )


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text(BEFORE)
    return file


def test_each_image_and_revision_is_listed_once(file):
    assert [(one.owner, one.value, one.repo, one.line) for one in pin_sites(file)][:6] == [
        ("m", None, "org/m", 4),
        ("m-a", "r/a:1", None, 8),
        ("m-b", "r/b:1", None, 9),
        ("m-d", "r/d:1", None, 12),
        ("n", None, "org/n", 16),
        ("o", "main", "org/o", 18),
    ]


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_every_other_byte_stays(file, newline, encoding):
    file.write_text(BEFORE, encoding, newline=newline)
    pin(file)
    assert file.read_bytes() == AFTER.replace("\n", newline).encode(encoding)


def test_a_revision_that_looks_like_a_number_is_quoted(file):
    file.write_text("model:\n  repo: r")
    pin(file, "0123e4")
    assert file.read_text() == 'model:\n  repo: r\n  revision: "0123e4"'


def test_a_link_and_the_files_mode_stay(file, tmp_path):
    file.chmod(0o640)
    (link := tmp_path / "link.yaml").symlink_to(file)
    pin(link)
    assert (link.is_symlink(), file.stat().st_mode & 0o777, file.read_text()) == (True, 0o640, AFTER)


def test_a_file_that_changed_meanwhile_is_left_alone(file):
    listed = pin_sites(file)
    file.write_text("\n" + BEFORE)
    with pytest.raises(InputError, match="changed while"):
        rewrite(file, {listed[0]: "abc1"})
    assert file.read_text() == "\n" + BEFORE


def test_one_revision_that_two_repos_share_is_left_alone(file):
    text = "model: {repo: a, revision: &r main}\n---\nmodel: {repo: b, revision: *r}\n"
    file.write_text(text)
    with pytest.raises(InputError, match="by hand"):
        rewrite(file, {one: f"{one.repo}1" for one in pin_sites(file)})
    assert file.read_text() == text
