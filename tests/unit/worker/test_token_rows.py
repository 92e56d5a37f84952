"""Long rows of tokens are thinned out, and stay rows that a trainer can take."""

import numpy
import pytest

from samestep.worker.shrink.token_rows import Thinning

THIN = Thinning(limit=64, positions=8192)


def row(length, prompt=0, padding=0):
    ids = list(range(1, length - padding + 1))
    labels = [-100] * prompt + ids[prompt:] + [-100] * padding
    return {"input_ids": ids + [0] * padding, "labels": labels, "length": length, "text": "kept"}


@pytest.mark.parametrize("length", [65, 1000, 4096, 8191])
def test_the_fields_stay_in_step_and_the_length_keeps_its_remainder(length):
    thinned = THIN(row(length))
    assert thinned["input_ids"] == thinned["labels"]
    assert thinned["length"] == len(thinned["input_ids"]) <= 80
    assert thinned["length"] % 16 == length % 16


def test_the_shares_of_prompt_and_padding_stay_and_a_short_answer_is_not_lost():
    thinned = THIN(row(4000, prompt=1000, padding=2000))
    assert thinned["input_ids"].count(0) / thinned["length"] == pytest.approx(0.5, abs=0.15)
    assert [label for label in THIN(row(4000, prompt=2998, padding=1000))["labels"] if label != -100] == [2999, 3000]


def test_a_packed_row_keeps_its_documents():
    positions = numpy.array([*range(600), *range(400)])
    thinned = THIN({"input_ids": numpy.arange(1000), "position_ids": positions, "seq_lengths": [600, 400]})
    first, second = thinned["seq_lengths"]
    assert thinned["position_ids"].tolist() == [*range(first), *range(second)]
    assert thinned["input_ids"][first - 1] < 600 <= thinned["input_ids"][first]


@pytest.mark.parametrize(
    "whole",
    [
        row(64),
        row(8193),
        row(500) | {"prompt_len": 300},
        row(500) | {"pixel_values": numpy.zeros((3, 8, 8))},
        [0.5] * 500,
    ],
    ids=["short", "beyond-the-positions", "pointer", "image", "signal"],
)
def test_a_row_that_thinning_would_falsify_stays_whole(whole):
    assert THIN(whole) is whole
