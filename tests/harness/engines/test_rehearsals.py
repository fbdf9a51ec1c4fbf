"""What real vLLM and real SGLang refuse in a rehearsal, and what they do not."""

import pytest

from servegate.assets import weights
from servegate.backends.launch import Checkpoint
from servegate.catalog.load import load_catalog
from servegate.config.site import Site

from support.real_engines import BROKEN_CODE, SOUND_CODE, rewrite, shipped, with_tokenizer_code

pytestmark = [pytest.mark.engines, pytest.mark.parametrize("engine", ["vllm", "sglang"])]

TRUST = "args.--trust-remote-code=true"


@pytest.fixture(scope="module")
def checkpoint():
    model = load_catalog().entries["smollm2-vllm"].cell.model
    return weights.fetch(Checkpoint(model.repo, model.revision), Site(), print).path


def flags(engine, *changes):
    return [*shipped(engine), *(f"--cell-set={change}" for change in ("accuracy=null", *changes))]


def local(folder):
    return f"model.repo={folder}", "model.revision=null"


def refusal(real, engine, *changes):
    """The engine's words, from a run that started no server."""
    run = real.servegate("run", *flags(engine, *changes))
    assert (run.status, run.verdicts(engine)) == (1, ["config", "config"])
    assert ("start" in real.result(engine)["phases"], real.log(engine)) == (False, "")
    real.assert_clean()
    return run.cases[0]["evidence"]


def test_a_flag_that_the_engine_lacks(real, engine):
    assert "unrecognized arguments: --no-such-flag" in refusal(real, engine, "args.--no-such-flag=1")


def test_a_bad_choice(real, engine):
    assert "invalid choice: 'float33'" in refusal(real, engine, "args.--dtype=float33")


def test_broken_tokenizer_code(real, engine, checkpoint, tmp_path):
    folder = with_tokenizer_code(checkpoint, tmp_path / "model", BROKEN_CODE)
    assert "a_name_that_was_removed" in refusal(real, engine, *local(folder), TRUST)


def test_a_model_that_is_newer_than_the_image(real, engine, checkpoint, tmp_path):
    folder = with_tokenizer_code(checkpoint, tmp_path / "model", SOUND_CODE)
    rewrite(folder / "config.json", model_type="llama_of_next_year")
    assert "llama_of_next_year" in refusal(real, engine, *local(folder), TRUST)


def test_doctor_passes_sound_tokenizer_code(real, engine, checkpoint, tmp_path):
    folder = with_tokenizer_code(checkpoint, tmp_path / "model", SOUND_CODE)
    run = real.servegate("doctor", *flags(engine, *local(folder), TRUST))
    assert (run.status, "ok       rehearsal: checkpoints, flags, config, tokenizer\n" in run.output) == (
        0,
        True,
    )
