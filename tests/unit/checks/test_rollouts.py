"""The rules of `rollouts` that need no run."""

import pytest

from samestep.checks import rollouts
from samestep.records.rollouts import Completion, Generation, PolicyLog, Scored
from samestep.worker.compat import vllm_clients
from samestep.worker.vllm.package import is_asked_for

PLACE = ("train.py:1", None)


@pytest.mark.parametrize(("row", "is_untraced"), [([1, 2, 5, 6, 7, 8, 0], False), ([1, 2, 5], True)])
def test_completions_that_reach_no_trained_row_decide_nothing(row, is_untraced):
    completion = Completion([1, 2], [5, 6, 7, 8], [-1.0] * 4, [])
    generation = Generation(0.0, [0], 1, PLACE, completions=[completion], engine_place=PLACE)
    assert rollouts._are_untraced([generation], [PolicyLog(rank=0, rows=[row])]) == is_untraced


@pytest.mark.parametrize(
    ("engine", "seen", "left_out"),
    [
        (PLACE, {"scored": [Scored([5], 0, [1.0])], "numbers": [-1.0]}, ()),
        (PLACE, {"numbers": [-1.0]}, ("without the rewards",)),
        (PLACE, {}, ("without the rewards", "without the log-probabilities")),
        (None, {}, ("without the rewards",)),
    ],
)
def test_the_table_says_which_rules_had_nothing_to_judge(engine, seen, left_out):
    generation = Generation(0.0, [0], 1, PLACE, [Completion([1], [5], [-1.0], [-1.0])], engine_place=engine)
    assert rollouts._left_out([generation], [PolicyLog(**seen)]) == left_out


@pytest.mark.parametrize(
    ("line", "is_wanted"),
    [("--use_vllm true", True), ("--use_vllm --bf16 false", True), ("--use_vllm False", False), ("--bf16", False)],
)
def test_an_option_that_is_off_does_not_ask_for_vllm(line, is_wanted):
    assert is_asked_for(["swift", *line.split()]) == is_wanted


@pytest.mark.parametrize(("word", "serves"), [("vllm-serve", True), ("--vllm_server_host", False)])
def test_a_client_is_not_taken_for_a_server(monkeypatch, tmp_path, word, serves):
    monkeypatch.setattr("sys.orig_argv", ["trl", word])
    vllm_clients.note_server(tmp_path)
    assert any(tmp_path.iterdir()) == serves
