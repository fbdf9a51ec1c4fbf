from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from servegate.cli import main
from servegate.record.verdict import Verdict
from servegate.reports.ci import GITHUB_LIMIT, annotations, append_summary, summary
from servegate.reports.failure import WHOSE, explain
from servegate.reports.junit import to_xml
from servegate.reports.rows import Row, rows_of
from servegate.reports.terminal import table
from servegate.text import markdown, printable

from support.measured import write_run
from support.results import HOSTILE, failed, fault, flipped, hostile, point, result, scored

FOLDER = Path("results/kimi_k3-vllm")
MARKUP = st.lists(st.sampled_from([*"\\`*_[]()<>&|~$!#@:/.; a1", "www.", "http://", "&lt;"])).map("".join)


class Rendered(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(MarkdownIt().enable(["table", "strikethrough"]).render(source))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data.replace("\u200b", "")


def crashed_cells(count, cause):
    """No two of the crashes have one cause."""
    rows = []
    for at in range(count):
        why = [fault(cause=f"k{at}{test} {cause}", evidence=cause, advice=cause) for test in "yz"]
        rows += rows_of(result(*map(failed, "yz", why), scored(0.1), cell=f"m-c{at}"))
    return rows


def test_a_failure_explains_itself_on_one_screen():
    stored = result(failed(why=fault(log_tail=[f"line {at} {'x' * 5000}" for at in range(500)])))
    lines = explain(stored, stored.outcomes[0], FOLDER).splitlines()
    assert lines[0] == "kimi_k3-vllm gsm8k: crashed: a GPU memory access fault"
    labels = [line[:12].strip() for line in lines[1:] if line[:12].strip()]
    assert labels == ["fault", "evidence", "advice", "log", "node", "artifacts", "repro"]
    assert len(lines) <= 24
    assert max(map(len, lines)) < 180
    assert "line 499" in lines[-4]


def test_a_fault_is_spelt_out_for_its_first_test_only():
    stored = result(failed("gsm8k"), failed("chat"))
    first, second = (explain(stored, outcome, FOLDER) for outcome in stored.outcomes)
    assert "INFO step 39" in first
    assert second.splitlines() == [
        "kimi_k3-vllm chat: crashed: a GPU memory access fault",
        "  details   as for gsm8k",
        "  repro     servegate repro results/kimi_k3-vllm --test=chat",
    ]


def test_a_traceback_spends_no_line_on_underlines():
    stored = result(failed(why=fault(log_tail=['  File "a.py"', "    f()", "    ~^^", "", "KeyError"])))
    lines = explain(stored, stored.outcomes[0], FOLDER).splitlines()
    assert [line.partition("| ")[2] for line in lines if "| " in line] == ['File "a.py"', "f()", "KeyError"]


@pytest.mark.parametrize(
    ("facts", "parts"),
    [
        ({"score": 0.929996, "score_limit": 0.93}, ["**0.929996**", "threshold 0.93 "]),
        ({"score": 0.93, "score_limit": 0.930004}, ["**0.93**", "threshold 0.930004"]),
        ({"score": 0.1 + 0.2, "score_limit": 0.3}, ["**0.3**", "threshold 0.3 "]),
        ({"total_tok_s": 3199.7, "total_tok_s_limit": 3200}, ["| 3,199.7 |", "3,199.7 (limit 3,200)"]),
        ({"acceptance_length": 2.4999, "acceptance_length_limit": 2.5}, ["2.4999 (limit 2.5)"]),
        ({"score": 0.9, "drop": 0.01, "drop_low": 0.0003, "drop_high": 0.02}, ["(-2.0 to -0.03)"]),
        ({"hit_rate": 0.9999, "theoretical_hit_rate": 1}, ["hit rate over 99.9%", "hit rate 100.0%"]),
    ],
)
def test_rounding_never_makes_a_figure_say_something_false(facts, parts):
    given = {"cell": "a-b", "verdict": "regressed", "requests": 8} | facts
    text = summary([Row.from_properties({name: str(value) for name, value in given.items()})])
    assert [part for part in parts if part not in text] == []


def test_a_regression_shows_a_few_lost_questions_with_both_answers():
    stored = result(scored(0.9, paired=flipped()))
    text = explain(stored, stored.outcomes[0], FOLDER)
    assert text.count("How many eggs") == text.count("#### 9") == text.count("#### 8") == 3


def test_every_red_verdict_says_whose_fault_it_is():
    assert set(WHOSE) == {verdict for verdict in Verdict if verdict.red}


def test_the_table_shows_figures_marks_and_notes_in_80_columns():
    used = {"changed_settings": {"block_size": {"requested": 64, "effective": 1536}}}
    stored = result(
        scored(), point(8), used=used, notes=["ran as a process"], definition={"note": "day zero"}
    )
    text = table(rows_of(stored), 80)
    assert max(map(len, text.splitlines())) <= 80
    for part in ("3 truncated, 1 empty", "3,158 total tok/s", "[ungated]", "asked 64, got 1536", "day zero"):
        assert part in text
    assert text.count("ran as a process") == 1


@pytest.mark.parametrize("view", [table, summary])
def test_a_note_that_cells_share_shows_once(view):
    notes = {"m-a": ["no memlock", "own"], "m-b": ["no memlock"], "m-c": []}
    text = view(
        [row for cell, own in notes.items() for row in rows_of(result(scored(), cell=cell, notes=own))]
    )
    assert (text.count("no memlock"), text.count("own"), "m-a, m-b" in text) == (1, 1, True)


@pytest.mark.parametrize("view", [table, summary])
def test_a_test_that_ran_several_times_gets_its_failure_rate(view):
    rows = [
        row for day in range(4) for row in rows_of(result(scored() if day else failed(), point(), day=day))
    ]
    assert "failed 1 of 4 runs (25%)" in view(rows)
    assert "failed 0 of 4 runs" in view(rows)


def test_the_summary_has_counts_then_failures_then_scores_then_perf():
    replay = point(8, baseline=True)
    replay.perf.metrics |= {"theoretical_hit_rate": 0.97, "hit_rate": 0.9}
    text = Rendered(summary(rows_of(result(replay, scored(paired=flipped()), failed("chat")), FOLDER))).text
    parts = [
        *(
            "1 crashed, 2 passed",
            "a GPU memory access fault",
            "Memory access fault by GPU",
            "node-1",
            "job 4242",
        ),
        *("servegate repro", "threshold 0.93", "baseline 0.95", "-5.0 points (-6.4 to -3.6)", "3,158"),
        *("mean_tpot_ms +2.0%", "theoretical hit rate 97.0%", "hit rate 90.0%"),
    ]
    assert sorted(parts, key=text.index) == parts


def test_a_planned_cell_with_no_row_is_red():
    text = summary(rows_of(result(scored())), planned=["kimi_k3-vllm", "kimi_k3-atom"])
    assert "1 of 2 cells red" in text
    assert "**kimi_k3-atom**: **cancelled**" in text


def test_a_run_of_skips_is_not_green():
    text = summary(rows_of(result(failed(why=fault(Verdict.SKIPPED, "needs 8 x gfx950")))))
    assert text.startswith("## ❌ servegate: nothing was measured")
    assert "needs 8 x gfx950" in text


def test_500_red_cells_fit_and_each_is_named():
    text = summary(crashed_cells(500, "a long cause " * 100))
    assert len(text.encode()) < GITHUB_LIMIT
    assert all(f"**m-c{at}**" in text for at in range(500))
    assert "Cut to fit" in text.splitlines()[-1]


@pytest.mark.parametrize("limit", [0, 50, 1000, 5000, 40_000])
def test_the_limit_is_in_bytes(limit):
    text = summary(crashed_cells(30, "<長い>" * 200), limit=limit)
    assert len(text.encode()) <= limit
    assert ("Cut to fit" in text) == (limit >= 1000)


def test_appending_keeps_what_is_there_and_githubs_limit(tmp_path):
    path = tmp_path / "summary.md"
    path.write_text(earlier := "x" * (GITHUB_LIMIT - 3000))
    for _ in range(3):
        append_summary(path, crashed_cells(20, "cause"), planned=[])
    assert path.stat().st_size <= GITHUB_LIMIT
    assert path.read_text(encoding="utf-8").startswith(f"{earlier}\n\n## ❌ servegate: 20 of 20 cells red")


def test_one_annotation_covers_the_tests_that_share_a_cause():
    why = fault(cause="100% dead", evidence="", advice="")
    assert annotations(rows_of(result(scored(), failed("a", why), failed("b", why)))) == [
        "::error title=kimi_k3-vllm a%2C b%3A crashed::100%25 dead%0Anode node-1, Slurm job 4242"
        "%0Aservegate repro results/kimi_k3-vllm --test=a"
    ]


def test_no_view_lets_foreign_text_command_the_runner_or_the_terminal():
    stored = hostile()
    rows = rows_of(stored, FOLDER)
    views = [summary(rows), to_xml(rows), *(explain(stored, outcome, FOLDER) for outcome in stored.outcomes)]
    views += [table(rows, width) for width in (40, 61, 80, 200)]
    views += [line.removeprefix("::error title=") for line in annotations(rows)]
    for line in "\n".join(views).split("\n"):
        assert line.isprintable()
        assert not line.lstrip().startswith("::")
        assert "##[" not in line
    assert "[red]z[/red]" in table(rows, 500)


def test_a_comparison_cannot_command_the_runner_either(tmp_path, capsys):
    sides = write_run(tmp_path / "a"), write_run(tmp_path / "b", image="##[error]x")
    main(["compare", *map(str, sides)])
    out = capsys.readouterr().out
    assert ("## [error]x" in out, "##[" in out) == (True, False)


def test_markup_in_the_summary_renders_as_the_text_it_was():
    source = summary(rows_of(hostile(), FOLDER))
    rendered = Rendered(source)
    assert printable(HOSTILE) in rendered.text
    assert not {"script", "img", "a", "b"} & set(rendered.tags)
    assert rendered.tags.count("td") == rendered.tags.count("th")
    assert not any(live in source for live in ("@someone", "http://", "www.", "<script"))


@given(MARKUP)
def test_any_markup_stays_in_its_table_cell(text):
    rendered = Rendered(f"| a |\n| --- |\n| x {markdown(text)} x |")
    assert rendered.tags == ["table", "thead", "tr", "th", "tbody", "tr", "td"]
    assert f"x {text.strip()} x" in rendered.text


@given(st.text(st.characters(exclude_categories=())), st.integers(1, 50))
def test_any_text_becomes_one_bounded_line_that_xml_can_hold(text, limit):
    line = printable(text, limit)
    assert len(line) <= limit
    assert len(line.splitlines()) <= 1
    assert ElementTree.fromstring(ElementTree.tostring(ElementTree.Element("a", b=line))).get("b") == line


@pytest.mark.parametrize("view", [table, summary])
def test_tests_that_share_a_measurement_are_one_run_of_it(view):
    assert " runs (" not in view(rows_of(result(failed())) * 2)
    assert "failed 1 of 2 runs" in view([*rows_of(result(failed())) * 2, *rows_of(result(scored(), day=1))])


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_table_keeps_names_whole(width):
    cell, test = f"a-{'b' * 50}", f"tests/test_api.py::test_tool_call[own-api-{'x' * 50}]"
    text = table([Row.red_for(cell, name, Verdict.REGRESSED, "no call") for name in (test, "gsm8k")], width)
    assert (cell in text, test in text, "  gsm8k  regressed  " in text) == (True, True, True)


def test_a_whole_score_does_not_look_like_an_index():
    assert "score 1.0 on" in (text := table(rows_of(result(scored(1, threshold=1)))))
    assert "threshold 1.0" in text


@pytest.mark.parametrize(
    ("facts", "last"),
    [
        ({"gate": "threshold", "cause": "none did worse"}, "none did worse"),
        ({"gate": "inconclusive", "marks": "inconclusive"}, "[inconclusive]"),
    ],
)
def test_a_passed_probe_says_once_what_it_was_held_against(facts, last):
    row = Row.from_properties({"cell": "m-a", "verdict": "passed", "kind": "probes", "ladder": "5/5"} | facts)
    assert [line.strip() for line in table([row]).splitlines()[2:-1]] == [last]


@pytest.mark.parametrize(("digest", "blamed"), [("x@sha256:0", True), (None, False)])
def test_the_image_may_be_at_fault_for_a_flag_that_it_refuses(digest, blamed):
    stored = result(failed(why=fault(Verdict.CONFIG, "unknown flag")), used={"image_digest": digest})
    for text in (explain(stored, stored.outcomes[0], FOLDER), summary(rows_of(stored))):
        assert ("the cell, or the image" in text) == blamed
