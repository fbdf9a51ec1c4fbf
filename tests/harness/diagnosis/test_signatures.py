import pytest

from servegate.config.site import Site
from servegate.diagnosis.signatures import load_signatures
from servegate.errors import InputError


def load(tmp_path, text):
    (tmp_path / "site.yaml").write_text(text)
    return load_signatures(Site(signatures=(tmp_path / "site.yaml",)))


def test_every_shipped_cause_comes_with_advice():
    assert [entry.name for entry in load_signatures(Site()) if not (entry.harmless or entry.advice)] == []


def test_a_site_entry_comes_before_the_shipped_ones(tmp_path):
    table = load(tmp_path, "signatures: [{name: ecc, match: ECC error, verdict: node, cause: bad HBM}]")
    assert (table.entries[0].name, table.entries[0].match) == ("ecc", ("ECC error",))
    assert len(table.entries) == len(load_signatures(Site()).entries) + 1


def test_a_site_changes_only_the_fields_that_it_gives(tmp_path):
    [entry] = [e for e in load(tmp_path, "- {name: gpu_trap, verdict: node}") if e.name == "gpu_trap"]
    assert entry.verdict == "node"
    assert "ASSERT_TRAP" in entry.match


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {name: a, match: x, cause: c, verdict: passed}", r"entry 1 \(a\): verdict"),
        ("- {name: a, mach: x, cause: c}", "mach: unknown key; use match"),
        ("- {name: a, match: ' ', cause: c}", "match: give text"),
        ("- {name: a, match: [], cause: c}", "match: give the text"),
        ("- {name: a, match: x}", "cause: say"),
        (
            "- {name: a, match: x, cause: c}\n- {name: a, match: y, cause: c}",
            "entry 2: name: a is used twice",
        ),
        ("- text", "entry 1: expected a map"),
        ("rules: []", "expected `signatures:`"),
        ("[", "not valid YAML"),
    ],
)
def test_a_bad_site_file_is_refused_by_file_and_entry(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"site\.yaml: .*{message}"):
        load(tmp_path, text)


def test_a_missing_site_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.yaml: No such file"):
        load_signatures(Site(signatures=(tmp_path / "gone.yaml",)))
