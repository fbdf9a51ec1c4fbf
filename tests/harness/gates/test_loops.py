"""The looping and the sane texts here are model-written; the recorded answers are OpenAI's."""

import json
import random

import pytest

from servegate.gates.loops import loop_in

from support.data import shared_data

SANE = "She has 16 eggs and eats 3, so 13 are left. She bakes with 4 of them, which leaves 9 to sell. "
PARAGRAPH = "".join(f"Wait, maybe box {n * n % 97} holds {n * 37 % 101} of them instead. " for n in range(14))
DOUBTS = ["Wait, let me check that once more. ", "So the total must be nine eggs. ", "Hmm, that seems off. "]
draw = random.Random(0)
LOOPS = {
    "bangs": "!" * 255,
    "word": " the" * 100,
    "digits": "0,1,1,0," * 32,
    "unordered digits": ",".join(draw.choices("01", k=200)),
    "chinese": "我们需要计算总数。" * 30,
    "arabic": "لذلك الجواب هو " * 30,
    "emoji": "👩‍👩‍👧🙂" * 40 + "\ufffd",
    "replacement characters": "\ufffd" * 200,
    "whitespace": "".join(draw.choices(" \n\t", k=250)),
    "paragraph": PARAGRAPH * 3 + PARAGRAPH[:77],
    "shuffled sentences": "".join(draw.choices(DOUBTS, k=120)),
    "broken off": "So it is 9. " * 150 + "No, wait, it is",
    "counting": ", ".join(map(str, range(1, 90))),
    "counting down": " ".join(map(str, range(500, 200, -5))),
    "counting steps": "".join(f"Step {n}: add 1 to get {n + 1}.\n" for n in range(70)) + "Step 7",
    "a numbered refrain": "".join(f"{n}. The answer is 18.\n" for n in range(28)),
    "three tokens in any order": "".join(draw.choices(["数据", "模型", " foo"], k=256)),
    "five words": " ".join(random.Random(1).choices(["the", "of", "and", "wait", "okay"], k=256)),
    "three russian words": " ".join(random.Random(1).choices(["да", "нет", "может"], k=256)),
    "five chinese words": "".join(random.Random(1).choices(["数据", "模型", "我们", "所以", "等"], k=256)),
    "random digits": "".join(random.Random(1).choices("0123456789", k=500)),
    "counting in chinese": "".join(f"第{n}步。" for n in range(60)),
    "counting in arabic digits": " ".join(
        str(n).translate({48 + d: 0x660 + d for d in range(10)}) for n in range(90)
    ),
}
SANE_TEXTS = {
    "reasoning": PARAGRAPH,
    "table": "| day | sold | left |\n|-----|------|------|\n"
    + "".join(f"| {n:<3} | {3 * n:<4} | {500 - 3 * n:<4} |\n" for n in range(60)),
    "figures": "\n".join(",".join(str(draw.randrange(1000)) for _ in range(6)) for _ in range(60)),
    "ruler": SANE + "\n" + "=" * 72 + "\n" + SANE[::-1],
    "chinese": "她每天有十六个鸡蛋，早餐吃掉三个，再用四个烤松饼，所以还剩九个。每个卖两元，一共十八元。",  # noqa: RUF001
    "truth table": "".join(
        f"{n & 8 > 0} {n & 4 > 0} {n & 2 > 0} {n & 1 > 0} -> {n % 3 > 0}\n" for n in range(16)
    )
    + "".join(f"{n & 8 > 0} {n & 4 > 0} {n & 2 > 0} {n & 1 > 0} => {n % 5 > 0}\n" for n in range(16)),
    "a power": f"It is {2**1000}",
    "large number": "1000000",
    "short list": "The numbers are " + ", ".join(map(str, range(1, 21))),
    "ages": "".join(f"In year {n}, Ann is {n + 10} and Bob is {n + 14}.\n" for n in range(30)),
    "long refrain": "".join(
        f"Let me now carefully check the next case, which is {n * n}, against what the problem states; it "
        "does not divide the total evenly, and so it cannot be the answer that we seek; we go on. "
        for n in range(20)
    ),
}


@pytest.mark.parametrize("start", ["", " She", SANE], ids=["alone", "after a word", "after a sane start"])
@pytest.mark.parametrize("kind", LOOPS)
def test_a_loop_is_found_in_any_script(kind, start):
    assert loop_in(start + LOOPS[kind])


@pytest.mark.parametrize("token", ["!", "0", "数", "我们", " Question", "<|endoftext|>"])
def test_a_run_of_one_token_is_found_in_a_small_budget_and_after_long_reasoning(token):
    assert loop_in(token * 8, 8) == "run"
    assert loop_in(PARAGRAPH + token * 2000, 2200) == "run"
    assert loop_in(f"{token} a, b" * 50, 200) == "loop"


def cuts(text, step):
    return [text[:end] for end in range(len(text), 0, -step)]


@pytest.mark.parametrize("kind", SANE_TEXTS)
def test_sane_text_is_no_loop_wherever_it_is_cut(kind):
    assert [text for text in cuts(SANE_TEXTS[kind], 7) if loop_in(text)] == []


def test_code_is_no_loop():
    with open(random.__file__, encoding="utf-8") as source:  # noqa: PTH123
        assert [text[-200:] for text in cuts(source.read(), 211) if loop_in(text)] == []


@pytest.mark.parametrize("file", ["answers_175b_verification.jsonl", "answers_6b_finetuning.jsonl"])
def test_no_right_answer_of_a_real_model_is_a_loop(file):
    rows = map(json.loads, shared_data("gsm8k", file).read_text().splitlines())
    right = [row["solution"] for row in rows if row["is_correct"]]
    texts = [cut for text in right for cut in cuts(text, 97)] + cuts("\n".join(right[:100]), 997)
    assert len(texts) > 500
    assert [text for text in texts if loop_in(text)] == []
