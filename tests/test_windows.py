from dataclasses import replace

import pytest
from conftest import TOY_TASK
from hypothesis import given
from hypothesis import strategies as st

from predict import LEAD, RowEncoder, Task, cut, plain, split_sentences
from recipe import ASPECT_PROMPT, PROMPT

TASK = Task(**TOY_TASK, max_tokens=32)


@given(st.integers(1, 400), st.sets(st.integers(0, 400)), st.integers(16, 60))
def test_windows_overlap_and_cover_every_token(length, starts, room):
    spans = list(cut(length, sorted(starts | {0}), room))
    assert spans[0][0] == 0 and spans[-1][1] == length
    assert all(0 < end - start <= room for start, end in spans)
    assert all(a < c < b for (a, b), (c, _) in zip(spans, spans[1:], strict=False))


@given(st.text('ab A.!?\n\r"é😀\ud800', max_size=60))
def test_sentences_hold_all_the_text(text):
    assert "".join("".join(text[a:b].split()) for a, b in split_sentences(text)) == "".join(text.split())


@given(st.text("AB İß.’\n4é", max_size=40))
def test_plain_text_keeps_every_offset(text):
    assert [character.isalpha() for character in plain(text)] == [character.isalpha() for character in text]


def test_only_runs_of_capitals_are_lowered():
    assert plain("Q3 PROFIT FALLS 40% AT MILL. The US CEO left.") == "Q3 profit falls 40% at mill. The US CEO left."


def test_every_window_names_the_company(tiny_encoder):
    encoder = RowEncoder(TASK, tiny_encoder, None)
    text = "The weather was mild. " * 20 + "Norvik said so. " + "The weather was mild. " * 20 + "The company fell."
    windows = encoder.encode({"company": "Norvik", "text": text}).windows
    assert len(windows) > 5 and windows[0].offsets[0] < 3 and windows[-1].offsets[-1] == len(text) - 1
    assert all(encoder.mask in window.ids and len(window.ids) <= 32 + LEAD for window in windows)


@pytest.mark.parametrize("token", ["<s>", "</s>", "<mask>", "<pad>", "[MASK]"])
def test_special_token_text_is_plain(shipped, token):
    (window,) = shipped.encoder.encode({"company": "Norvik", "text": f"Norvik rose {token} today."}).windows
    assert [index for index in window.ids[1:-1] if index in shipped.encoder.control] == [shipped.encoder.mask]
    assert token.strip("[]</>").lower() in shipped.encoder.tokenizer.decode(window.ids).lower()


def test_a_decoder_reads_the_end_of_each_aspect_line(tiny_decoder):
    encoder = RowEncoder(replace(TASK, prompt=PROMPT, aspect_prompt=ASPECT_PROMPT), tiny_decoder, None)
    (window,) = encoder.encode({"company": "Norvik", "text": "Profit rose."}).windows
    prompt = "company : norvik passage : profit rose . aspect : results signal : aspect : mood signal :"
    assert encoder.tokenizer.decode(window.ids) == prompt
    assert window.reads.argmax(0).tolist() == [12, 17]
    windows = encoder.encode({"company": "Norvik", "text": "Profit rose. " * 30}).windows
    assert len(windows) > 1
    assert all(len(w.ids) <= 32 and w.ids[:5] + w.ids[-10:] == window.ids[:5] + window.ids[-10:] for w in windows)
