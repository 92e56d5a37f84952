"""How `samestep check` takes a job to its end, on variants of the gallery's scripts."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.long

HEALTHY = Path(__file__).parents[3] / "examples/gallery/healthy"
TORCHRUN = "torchrun --nproc-per-node 2 train.py"
MILLION = ("randn(1100, 8)", "randn(1_001_001, 8)"), ("split([100, 1000])", "split([1_000_001, 1000])")
UNEVEN = (("DistributedSampler(rows)", "range(rank, len(rows), world_size)"), ("sampler.set_epoch(epoch)", "pass"))
END = "dist.destroy_process_group()"


@pytest.fixture
def check(cli, tmp_path):
    def run(*edits, script="whole_run", command=TORCHRUN, options=()):
        text = (HEALTHY / f"{script}.py").read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "train.py").write_text(text)
        done = cli("check", "--gpus=2", *options, "--", "sh", "-c", f'{command} "$@"', "sh")
        print(done.out, done.err)
        (case,) = done.report["cases"]
        return case["status"], [finding["signature"] for finding in case["findings"]], case

    return run


def test_a_million_rows_reach_every_event(check):
    status, _, case = check(*MILLION)
    assert (status, case["reached"]) == ("passed", ["step", "epoch_end", "evaluation", "save", "resume", "exit"])


def test_a_cut_epoch_keeps_a_ranks_surplus(check):
    assert check(*MILLION, *UNEVEN)[1] == ["collectives:shape mismatch"]


def test_a_run_without_end_is_stopped_and_names_its_setting(check):
    status, _, case = check(
        ("for step in range(12)", "max_steps = 10**9\nfor step in range(max_steps)"), script="own_batches"
    )
    assert (status, "exit" in case["reached"], "lower max_steps" in case["notes"][0]) == ("passed", False, True)


def test_a_rank_that_waits_for_a_file_forever_is_a_hang(check):
    waiting = "import time\nwhile rank and not os.path.exists('done'):\n    time.sleep(1)\ndist.barrier()"
    assert check((END, waiting), script="own_batches")[1] == ["timeout:hang"]


def test_a_script_that_counts_its_evaluated_rows_is_given_them_all(check):
    assert (
        check(("    dist.all_reduce(count)\n", "    dist.all_reduce(count)\n    assert count == 1000\n"))[0] == "passed"
    )


def test_a_later_line_that_needs_the_cluster_is_inconclusive(check):
    status, _, case = check(script="own_batches", command=f"{TORCHRUN} && upload-to-cluster")
    assert (status, "parity" in case["checked"], "status 127" in case["reason"]) == ("inconclusive", True, True)


def test_a_later_training_is_rehearsed_too(check):
    command = f"{TORCHRUN} && LATER=1 {TORCHRUN}"
    assert check(script="own_batches", command=command)[0] == "passed"
    extra = f"if rank == 0 and 'LATER' in os.environ:\n    dist.barrier()\n{END}"
    assert check((END, extra), script="own_batches", command=command)[1] == ["collectives:rank left"]


def test_the_words_of_resume_name_the_checkpoint(check):
    given = ("if checkpoint.exists():", "import sys\nif sys.argv[1:]:\n    checkpoint = Path(sys.argv[1])")
    assert "--resume" in check(given)[2]["not_checked"]["resume"]
    status, _, case = check(given, options=["--resume={checkpoint}"])
    assert (status, "resume" in case["reached"]) == ("passed", True)


@pytest.mark.parametrize(
    ("saving", "signatures"),
    [
        ("import torch.distributed.checkpoint as dcp\ndcp.save(model.state_dict(), checkpoint_id='out')", []),
        ("torch.save(model.state_dict(), f'shard-{dist.get_rank()}.pt')", []),
        ("if dist.get_rank() == 0:\n    torch.save(model.state_dict(), 'model.pt')", ["export:shard"]),
    ],
    ids=["distributed checkpoint", "each its own", "one shard"],
)
def test_shards_may_be_saved_only_by_all_ranks(check, saving, signatures):
    _, found, case = check((END, f"{saving}\n{END}"), script="fsdp2")
    assert (found, "export" in case["checked"]) == (signatures, True)
