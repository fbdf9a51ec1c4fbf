"""A user's own tests, beside and on top of the measurements."""

import pytest

from support.project import POINT, SUMS, Project
from support.standin import read_lines

KEY = "sk-0123456789abcdef"


@pytest.fixture
def project(tmp_path):
    """A run that waits for itself gives up soon."""
    return Project(tmp_path, node="lease_wait = 20")


@pytest.mark.parametrize("fixtures", ["server, perf_point", "perf_point, server"])
def test_a_test_may_take_the_server_and_a_measurement(pytester, own, project, fixtures):
    project.write(a=project.process())
    pytester.makepyfile(f"def test_both({fixtures}): assert perf_point.perf and server.complete('Hi')")
    run = own(*project.selection())
    assert (run.status, run.verdicts("a"), len(project.starts())) == (0, ["passed"], 1)
    assert [outcome["test"] for outcome in project.result("a")["outcomes"]] == ["short-c2"]
    project.assert_clean(containers=False)


def test_tests_of_one_point_share_its_measurement_but_not_their_verdicts(pytester, own, project):
    record = project.root / "requests.jsonl"
    project.write(a=project.process(perf={"short": POINT | {"requests": 20}}, standin={"record": record}))
    pytester.makepyfile("""
        def test_strict(perf_point):
            assert perf_point.perf.requests > 1000

        def test_lenient(perf_point):
            assert perf_point.verdict == "passed"
    """)
    strict, lenient = own(*project.selection()).cases
    assert [(c["verdict"], c.status) for c in (strict, lenient)] == [
        ("regressed", "failure"),
        ("passed", "passed"),
    ]
    assert strict["output_tok_s"] == lenient["output_tok_s"]
    assert "test_strict" in strict["repro"]
    assert len(read_lines(record)) < 40
    assert [outcome["verdict"] for outcome in project.result("a")["outcomes"]] == ["passed", "regressed"]


def test_a_measurement_that_no_test_was_collected_for_is_refused(pytester, own, project):
    project.write(a=project.process(accuracy={"sums": SUMS}))
    pytester.makepyfile("""
        def test_two(accuracy_task, perf_point): pass
        def test_late(cell, request): request.getfixturevalue("perf_point")
    """)
    run = own(*project.selection())
    assert (run.status, project.starts()) == (1, [])
    assert ["a test takes one of" in case.text for case in run.cases] == [True] * 3


def test_a_broken_fixture_after_a_measurement_is_no_regression(pytester, own, project):
    project.write(a=project.process())
    pytester.makepyfile("""
        import pytest

        @pytest.fixture
        def broken(perf_point):
            raise RuntimeError("mine")

        @pytest.fixture(scope="module")
        def client(server): pass

        def test_it(broken): pass
        def test_scope(client): pass
    """)
    run = own(*project.selection())
    assert [(case["verdict"], case.status) for case in run.cases] == [("config", "error")] * 2
    assert run.cases[0]["cause"].endswith('scope="module" cannot take `server`; remove that scope')
    assert run.output.index("short test summary info") < run.output.index("= servegate =")


def test_a_failed_quick_check_is_a_failure_for_a_users_test_too(pytester, own, project):
    project.write(a=project.process(quick_check=True, standin={"wrong": 1}))
    pytester.makepyfile("def test_one(server): pass\ndef test_two(server, perf_point): pass")
    run = own(*project.selection())
    assert [(case["verdict"], case.status) for case in run.cases] == [("regressed", "failure")] * 2


@pytest.mark.parametrize(("holds", "verdict"), [(True, "passed"), (False, "regressed")])
def test_a_test_of_the_definition_neither_measures_nor_shares_a_skip(pytester, own, project, holds, verdict):
    project.write(a=project.process(gpus={"count": 8}))
    pytester.makepyfile(f"def test_live(server): pass\ndef test_definition(cell): assert {holds}")
    run = own(*project.selection())
    assert (run.status, run.verdicts("a")) == (1, ["skipped", verdict])


def test_other_tests_do_not_make_a_named_cell_green(pytester, own, project):
    project.write(a=project.process())
    pytester.makepyfile("import pytest\n@pytest.mark.smoke\ndef test_unit(): pass")
    run = own(*project.selection("a"))
    assert (run.status, "none was measured" in run.output) == (1, True)
    assert own("-m", "smoke").status == 0
    unnamed = project.servegate("run", f"--own-tests={pytester.path}")
    assert (unnamed.status, "no cell is named" in unnamed.output) == (4, True)


@pytest.mark.parametrize("flags", [[], ["-n", "1"]])
def test_a_key_reaches_no_file_and_no_output(pytester, own, project, monkeypatch, flags):
    monkeypatch.setenv("SERVEGATE_API_KEY", KEY)
    project.write(a=project.process(env={"NOTE": f"uses {KEY}"}))
    pytester.makepyfile("""
        import os

        def call(key):
            raise ValueError("x" * 275 + key)

        def test_leak(server, record_property):
            key = os.environ["SERVEGATE_API_KEY"]
            print(key)
            record_property("mine", key)
            call(key)
    """)
    run = own(*project.selection(), "-o", "junit_logging=all", *flags)
    assert (run.verdicts("a"), "ValueError" in run.cases[0].text) == (["config"], True)
    files = [pytester.path / "junit.xml", *(path for path in project.results.rglob("*") if path.is_file())]
    assert [path.name for path in files if KEY[:10] in path.read_text()] == []
    assert KEY[:10] not in run.output


def test_only_an_assertion_or_an_error_of_the_server_is_the_engines_fault(pytester, own, project):
    project.write(a=project.process(standin={"context": 64}))
    pytester.makepyfile("""
        import http.client, socket, urllib.error
        import pytest, requests

        def answer(server, status):
            reply = requests.Response()
            reply.status_code, reply.request = status, requests.Request("GET", server.url).prepare()
            reply.raise_for_status()

        @pytest.fixture
        def unsound(server): assert False

        @pytest.fixture
        def unwell(server): answer(server, 503)

        @pytest.fixture
        def untidy(server):
            yield
            servr.close()

        @pytest.fixture(scope="module")
        def client(server): pass

        def test_regressed_assert(server): assert server.complete("Hi", max_tokens=2) is None
        def test_regressed_fail(server): pytest.fail("no")
        def test_regressed_raises(server):
            with pytest.raises(ValueError): pass
        def test_regressed_500(server): answer(server, 500)
        def test_regressed_urllib(server): raise urllib.error.HTTPError(server.url, 502, "", {}, None)
        def test_regressed_cut(server): raise http.client.RemoteDisconnected()
        def test_regressed_fixture(unwell): pass
        def test_config_typo(server): servr.complete("Hi")
        def test_config_long(server): server.complete("The sky is blue. " * 200)
        def test_config_fixture(unsound): pass
        def test_config_teardown(untidy): pass
        def test_config_scope(client): pass
        def test_config_slip(server):
            try: answer(server, 500)
            except requests.HTTPError: servr
        def test_config_address(server):
            with socket.socket() as deaf:
                deaf.bind(("127.0.0.1", 0))
                requests.get(f"http://127.0.0.1:{deaf.getsockname()[1]}")
    """)
    run = own(*project.selection())
    junit = {"regressed": "failure", "config": "error"}
    assert len(run.cases) == 14
    for case in run.cases:
        verdict = case.name.split("_")[1]
        assert (case["verdict"], case.status) == (verdict, junit[verdict]), case.name
        assert ("whose" in case.properties) == (verdict == "config")
    stored = project.servegate("report", project.results).output
    assert ("the test itself" in stored, "7 regressed, 7 config\n" in stored) == (True, True), stored


def test_a_subtest_does_not_speak_for_its_test(pytester, own, project):
    project.write(a=project.process(perf={}))
    pytester.makepyfile("""
        import pytest

        @pytest.mark.parametrize("first", [lambda: None, pytest.skip], ids=["passes", "skips"])
        def test_after(server, subtests, first):
            with subtests.test():
                first()
            assert 1 == 2

        def test_within(server, subtests):
            for number in (1, 2):
                with subtests.test():
                    assert number == 1
    """)
    run = own(*project.selection())
    assert (run.status, run.verdicts("a")) == (1, ["regressed"] * 3)
    red = {each["test"] for each in project.result("a")["outcomes"] if each["verdict"] == "regressed"}
    assert len(red) == 3


def test_a_chat_takes_messages_and_a_reply_is_whole(pytester, own, project):
    record = project.root / "requests.jsonl"
    parsers = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    project.write(a=project.engine(args=parsers, standin={"record": record}))
    pytester.makepyfile("""
        ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 3?"}]

        def test_messages(server):
            assert server.chat(ASKED) == server.chat(message="What is 2 + 3?") == "5"
            assert server.chat([{"type": "text", "text": "What is 2 + 3?"}]) == "5"

        def test_reply(server):
            reply = server.reply(ASKED, tools=[{"type": "function", "function": {"name": "add"}}])
            assert [call["function"]["name"] for call in reply.tool_calls] == ["add"]
            assert (reply.content, reply.reasoning) == ("", "Let me think.")
            assert (reply.finish_reason, reply.body["usage"]) == ("tool_calls", reply.usage)
            assert reply.usage["completion_tokens"] > 0
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "5"}
            assert server.reply([*ASKED, reply.message, result]).tool_calls == []
    """)
    assert own(*project.selection()).verdicts("a") == ["passed", "passed"]
    assert '"role": "system"' in record.read_text()


def test_a_skip_says_why_and_is_not_the_nodes_fault(pytester, own, project, monkeypatch):
    monkeypatch.setenv("SERVEGATE_API_KEY", KEY)
    project.write(a=project.process())
    pytester.makepyfile("""
        import os, pytest

        def test_passes(server): pass
        def test_skips(server): pytest.skip("no vision for " + os.environ["SERVEGATE_API_KEY"])
        def test_mute(server): pytest.skip()
        @pytest.mark.skipif(True, reason="too old")
        def test_marked(server): pass
        @pytest.mark.xfail(reason="a known bug")
        def test_known(server): assert False
    """)
    run = own(*project.selection(), "--cell-strict")
    assert (run.status, run.verdicts("a")) == (0, ["passed", *["skipped"] * 4])
    stored = project.servegate("report", project.results).output
    for why in ("no vision for", "the test gave no reason", "too old", "expected to fail: a known bug"):
        assert (why in run.output, why in stored) == (True, True), why
    assert KEY not in run.output + stored + str(project.result("a"))
