import json

from hypothesis import given
from hypothesis import strategies as st

from servegate.server.reply import ReplyReader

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


def test_a_keep_alive_comment_is_not_progress():
    assert not ReplyReader(200).feed(b": ping\n\n")


def test_half_a_surrogate_pair_is_replaced_and_a_split_pair_is_joined():
    chunks = ({"choices": [{"text": text}]} for text in ("\ud83d", "\ude00", "\ud83d"))
    assert read(events(*chunks)).text == "\U0001f600\ufffd"
