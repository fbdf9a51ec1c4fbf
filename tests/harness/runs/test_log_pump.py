from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from servegate.runtimes.log_pump import redacted


@given(st.lists(st.integers(0, 40)))
def test_a_secret_is_masked_wherever_the_stream_is_cut(cuts):
    text = b"a hf_secret\xff hf_hf_secret hf_sec"
    edges = [0, *sorted(cuts), len(text)]
    chunks = [text[start:end] for start, end in pairwise(edges)]
    assert b"".join(redacted(chunks, ["hf_secret"])) == b"a ***\xff hf_*** hf_sec"
