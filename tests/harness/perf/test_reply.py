import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servegate.gates.perf.validity import bundled
from servegate.loadgen.messages import RequestRow
from servegate.loadgen.stream import StreamTimer

from support.raw_server import event, token, usage

DONE = b"data: [DONE]\n\n"


def read(*pieces, status=200, broken=None):
    """Piece n arrives at second n."""
    reply = StreamTimer(max_tokens=16)
    for at, piece in enumerate(pieces, 1):
        reply.feed(piece, at)
    reply.end(len(pieces) + 1, status, broken)
    return reply


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


@settings(max_examples=25)
@given(
    texts=st.lists(
        st.text(min_size=1, max_size=4) | st.sampled_from(["日本🙂", "\r\n\ndata: "]), min_size=1, max_size=3
    ),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    comment=st.sampled_from([b"", b": ping\n", b": data: {}\n\n", b"id: 1\nevent: message\n"]),
    done=st.sampled_from([b"", DONE]),
    chat=st.booleans(),
)
def test_a_stream_reads_the_same_wherever_it_is_cut(texts, newline, comment, done, chat):
    events = [delta(role="assistant", content="")]
    events += [delta(content=text) if chat else token(text) for text in texts]
    events += [token("", "length"), usage(9, 12), done]
    events = [(comment + each).replace(b"\n", newline) for each in events]
    stream = b"".join(events)
    first_line_end = len(events[0] + events[1]) - len(newline)
    for cut in range(len(stream) + 1):
        reply = read(stream[:cut], stream[cut:])
        assert (reply.error, reply.usage, reply.finish_reason) == (None, (9, 12), "length")
        assert (reply.chunks, len(reply.gaps_ms)) == (len(texts), len(texts) - 1)
        assert reply.first == (1 if cut >= first_line_end else 2)
    bytewise = read(*(stream[at : at + 1] for at in range(len(stream))))
    assert (bytewise.error, bytewise.first, bytewise.chunks) == (None, first_line_end, len(texts))


@given(
    st.lists(st.binary(max_size=30) | st.sampled_from([b"data:", b"\n", b"[1]", b'{"choices":[1]}', b"null"]))
)
def test_garbage_is_a_failed_request_and_never_an_exception(pieces):
    assert read(*pieces).error


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content", "tool_calls"])
def test_the_first_token_is_the_first_text_not_the_role(field):
    value = [{"index": 0}] if field == "tool_calls" else "x"
    reply = read(
        delta(role="assistant", content=""), delta(**{field: value}), delta("stop"), usage(1, 2), DONE
    )
    assert (reply.error, reply.first, reply.last) == (None, 2, 3)


@given(st.lists(st.sampled_from(["", " a", "b", "text", '"', "\\", 'a", "x": "', "é"]) | st.text(max_size=2)))
def test_events_that_look_alike_are_each_read_for_what_they_hold(texts):
    reply = read(token(), *map(token, texts), token(finish="length"), usage(1, 2))
    assert (reply.error, reply.finish_reason) == (None, "length")
    assert reply.chunks == 2 + sum(map(bool, texts))


def test_a_line_of_a_mebibyte_is_one_chunk():
    stream = token("é" * (1 << 19), "length") + usage(1, 2)
    reply = read(*(stream[at : at + 4097] for at in range(0, len(stream), 4097)))
    assert (reply.error, reply.chunks) == (None, 1)


@pytest.mark.parametrize(
    "first",
    [
        b'data: {"choices":\ndata: [{"text": "a"}]}\n\n',
        b'data:{"choices":[{"text":"a"}]}\n',
        b'data: {"choices":[{"text":"\xe6\x97"}]}\n\n',
        b'data: {"choices":[{"text":"\\ud83d"}],"error":null}\n\n',
        b"data:\n\n" + token("error"),
    ],
)
def test_unusual_events_are_read(first):
    reply = read(first, token(finish="length"), usage(1, 2).rstrip())
    assert (reply.error, reply.first, reply.chunks) == (None, 1, 2)


def test_the_first_finish_reason_counts_and_the_last_usage():
    reply = read(token(), usage(5, 1), token(finish="max_tokens"), token("", "stop"), usage(5, 2))
    assert (reply.finish_reason, reply.last, reply.usage) == ("max_tokens", 3, (5, 2))


def test_a_lone_token_needs_no_text():
    reply = read(token("", "length"), usage(5, 1))
    assert (reply.error, reply.first) == (None, 1)


@pytest.mark.parametrize(
    ("pieces", "error"),
    [
        ([token(), event(error={"message": "engine dead"}), DONE], "engine dead"),
        ([token(finish="length"), usage(1, 1), event(object="error", message="late")], "late"),
        ([token(), b"event: error\ndata: overloaded\n\n"], "overloaded"),
        ([token(finish="abort"), usage(1, 1)], "`abort`"),
        ([token(finish="unschedulable: too long"), token("", "stop"), usage(1, 1)], "too long"),
        ([token(), usage(1, 1), DONE], "without a finish reason"),
        ([token(finish="length"), DONE], "without `usage`"),
        ([token("", "length"), usage(1, 4)], "no text"),
        ([b'data: {"choices": [\n\n', token(finish="length"), usage(1, 1)], "not JSON"),
        ([b'{"choices": []}'], "not an event stream"),
        ([token() * 5000], "beyond `max_tokens`"),
    ],
)
def test_a_bad_stream_fails_and_says_why(pieces, error):
    assert error in read(*pieces).error


def test_a_complete_stream_fails_if_its_connection_broke():
    assert read(token(finish="length"), usage(1, 1), broken="reset").error == "reset"


def test_an_http_error_quotes_the_body():
    assert read(b'{"error":', b' "no"}', status=400).error == 'HTTP 400: {"error": "no"}'


@pytest.mark.parametrize(
    ("pieces", "held"),
    [
        ([token(" the")] * 16, 1),
        ([token(" extraordinarily")] + [token(" a")] * 15, 1),
        ([token(" the")] + [token(" the" * 3)] * 5, 1),
        ([token(" the" * 8)] + [token(" the")] * 8, 8),
        ([token(" the") * 8] + [token(" the")] * 8, 8),
    ],
    ids=["steady", "a long first token", "speculation", "held back", "a burst"],
)
def test_tokens_that_come_with_the_first_get_a_note_on_tpot(pieces, held):
    reply = read(*pieces, token("", "length") + usage(9, 16))
    assert reply.opening_tokens() == held
    row = RequestRow(0, e2e_ms=100 + 10 * (16 - held), ttft_ms=100, output_tokens=16, opening_tokens=held)
    assert ["about 10 ms a token, not 5.33" in note for note in bundled([row])] == [True] * (held > 1)
