import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servegate.client.reply import ReplyReader, RequestError
from servegate.loadgen.stream import StreamTimer as TimedReply

from support.canned_replies import events


def read(*pieces):
    reader = ReplyReader(200)
    for piece in pieces:
        reader.feed(piece)
    return reader.finish()


@given(st.lists(st.text(), min_size=1, max_size=4), st.sampled_from(["\n", "\r\n"]), st.integers(1, 40))
def test_a_stream_reads_the_same_wherever_it_is_cut(texts, newline, size):
    chunks = [{"choices": [{"text": text}]} for text in texts] + [{"choices": [{"finish_reason": "stop"}]}]
    lines = [": ping", *(f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks)]
    stream = (newline * 2).join(lines).encode()
    assert read(*(stream[at : at + size] for at in range(0, len(stream), size))).text == "".join(texts)


@pytest.mark.parametrize(
    ("choice", "progress"),
    [
        ({"text": ""}, False),
        ({"delta": {"role": "assistant", "content": None}}, False),
        ({"text": "a"}, True),
        ({"delta": {"reasoning": "a"}}, True),
        ({"delta": {"tool_calls": [{"index": 0}]}}, True),
        ({"text": "", "finish_reason": "stop"}, True),
    ],
)
def test_both_readers_take_only_output_and_its_end_for_progress(choice, progress):
    stream = b": ping\n\n" + events({"choices": [choice]}, done=False)
    timed = TimedReply(max_tokens=4)
    timed.feed(stream, 1)
    assert ReplyReader(200).feed(stream) == (timed.last == 1) == progress


@pytest.mark.parametrize(
    "ending",
    [
        b'event: error\r\ndata: {"message": "overloaded"}\r\n\r\n',
        events({"object": "error"}, done=False),
        *(
            events({"choices": [{"finish_reason": reason}]}, done=False)
            for reason in ("aborted", "cancelled", "error", "unschedulable: too long")
        ),
    ],
)
def test_both_readers_refuse_half_an_answer_that_the_server_gave_up(ending):
    rest = {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    stream = events({"choices": [{"text": "4"}]}, done=False) + ending + events(rest)
    timed = TimedReply(max_tokens=4)
    timed.feed(stream, 1)
    timed.end(2, 200)
    assert timed.error
    with pytest.raises(RequestError):
        read(stream)


def test_half_a_surrogate_pair_is_replaced_and_a_split_pair_is_joined():
    chunks = ({"choices": [{"text": text}]} for text in ("\ud83d", "\ude00", "\ud83d"))
    assert read(events(*chunks)).text == "\U0001f600\ufffd"
