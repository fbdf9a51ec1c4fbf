import json
import re
import runpy

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from servegate import bundled
from servegate.catalog.builder import fields
from servegate.catalog.load import catalog_files
from servegate.config.site import NodeSettings, Site, SlurmSettings

DOCS = bundled.ROOT / "docs"
SCHEMA = runpy.run_path(str(bundled.ROOT / "tools/catalog_schema.py"))["json_schema"]()


def errors(text):
    documents = json.loads(json.dumps(list(YAML(typ="safe").load_all(text)), default=str))
    validator = Draft202012Validator(SCHEMA)
    return [
        error.json_path for document in documents if document for error in validator.iter_errors(document)
    ]


def test_the_published_schema_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    published = json.loads((DOCS / "catalog.schema.json").read_text())
    assert published == SCHEMA, "python tools/catalog_schema.py > docs/catalog.schema.json"


def test_the_bundled_cells_and_the_manuals_examples_fit_it():
    texts = [file.read_text() for file in catalog_files([bundled.CELLS])]
    texts += re.findall(r"```yaml\n(.*?)```", (DOCS / "catalog.md").read_text(), re.DOTALL)
    assert [error for text in texts for error in errors(text)] == []


@pytest.mark.parametrize(
    ("cell", "fits"),
    [
        ("backend: vLLM, gpus: 8, offload: none, overlay: d, args: --a 1, tags: t, env: {A: 1}", True),
        ('for_each: {c: [1]}, perf: {p: {concurrency: "{c}", at_least: null}}, args: {--a: null}', True),
        ("env: export A=1", True),
        ("imgae: x", False),
        ("backend: vlm", False),
        ("args: {--a: false}", False),
        ("accuracy: {g: {threshold: 93}}", False),
        ("perf: {p: {at_least: {speed: 1}}}", False),
    ],
)
def test_it_takes_shorthands_and_catches_mistakes(cell, fits):
    assert (errors(f"model: {{name: m, repo: r}}\ncells: {{a: {{{cell}}}}}") == []) is fits


def test_descriptions_come_from_the_fields_docstrings():
    assert (
        SCHEMA["$defs"]["AccuracyTask"]["properties"]["threshold"]["description"]
        == "The lowest score that passes."
    )


def test_the_manual_names_every_key():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (DOCS / "catalog.md").read_text()))))
    keys = {key for shape in SCHEMA["$defs"].values() for key in shape.get("properties", ())}
    assert keys.union(*map(fields, (Site, NodeSettings, SlurmSettings))) - words == set()
