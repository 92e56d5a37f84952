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
    _, found, case = check((END, waiting), script="own_batches")
    assert found == ["timeout:hang"]
    rows = dict(case["findings"][0]["details"])
    assert (rows["rank 0"].endswith("waiting in barrier"), rows["rank 1"]) == (
        True,
        f"at {case['findings'][0]['location']}",
    )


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


AVERAGE = ("model = DDP(network)", "import copy\naverage = copy.deepcopy(network)\nmodel = DDP(network)")
TEACHER = (AVERAGE[0], AVERAGE[1].replace("(network)\n", "(network).requires_grad_(False)\n"))
TAUGHT = ("y.to(device))\n        loss.b", "y.to(device) + average(x.to(device)))\n        loss.b")
SAVE_AVERAGE = (END, f"if rank == 0:\n    torch.save(average.state_dict(), 'average.pt')\n{END}")
FOLLOW = "for own, other in zip(average.parameters(), {}):\n            own.data.lerp_(other.data, 0.5)"


@pytest.mark.parametrize(
    ("followed", "signatures"),
    [("network.parameters()", []), ("network.parameters() if world_size == 1 else ()", ["export:untrained"])],
    ids=["healthy", "stale"],
)
def test_a_saved_average_must_move_if_it_does_in_one_process(check, followed, signatures):
    update = ("optimizer.zero_grad()", f"optimizer.zero_grad()\n        {FOLLOW.format(followed)}")
    assert check(AVERAGE, update, SAVE_AVERAGE, options=["--checks=export"])[1] == signatures


@pytest.mark.parametrize(("kept", "signatures"), [("2", []), ("4 // world_size", ["export:missing"])])
def test_a_file_may_lack_only_the_weights_that_one_process_leaves_out(check, kept, signatures):
    saving = f"if rank == 0:\n    torch.save(dict(list(network.state_dict().items())[:{kept}]), 'model.pt')\n{END}"
    assert check((END, saving))[1] == signatures


def test_a_read_of_what_only_another_node_wrote_is_a_note(check):
    node = "torchrun --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --node-rank"
    command = f"CUDA_VISIBLE_DEVICES=1 {node} 1 train.py & CUDA_VISIBLE_DEVICES=0 {node} 0 train.py; wait; true"
    _, found, case = check(command=command, options=["--checks=files"])
    assert (found, any("which only another node wrote" in note for note in case["notes"])) == ([], True)


def test_a_teacher_that_moves_only_on_several_ranks_is_found(check):
    summed = "optimizer.zero_grad()\n        for each in average.parameters():\n            dist.all_reduce(each)"
    found = check(TEACHER, TAUGHT, ("optimizer.zero_grad()", summed))[1]
    assert found == ["parity:frozen weights", "resume:frozen weights"]  # the moved teacher is not saved either


@pytest.mark.parametrize(("is_restored", "signatures"), [(True, []), (False, ["resume:frozen weights"])])
def test_a_teacher_must_be_restored(check, is_restored, signatures):
    follow = ("optimizer.zero_grad()", f"optimizer.zero_grad()\n        {FOLLOW.format('network.parameters()')}")
    saved = ('state = {"model"', 'state = {"teacher": average.state_dict(), "model"')
    loaded = ("    first_epoch = state", "    average.load_state_dict(state['teacher'])\n    first_epoch = state")
    edits = [TEACHER, TAUGHT, follow, saved, *([loaded] if is_restored else [])]
    assert check(*edits, options=["--checks=resume"])[1] == signatures
