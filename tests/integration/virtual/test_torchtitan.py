"""torchtitan's debug model, unedited, under each of its kinds of parallelism."""

import json
import os
import re

import pytest

from support import large_model

pytestmark = pytest.mark.long

# Its default way to shard needs the torch of its own date.
STACK = ["--with", "torchtitan==0.3.0", "--with", "torch"]
# Its tokenizer and texts are not in the package. Virtual GPUs refuse CUDA graphs, and the CPU needs short rows.
TRAIN = (
    "-m torchtitan.train --module llama3 --config llama3_debugmodel --hf_assets_path {assets}/model "
    "--dataloader.dataset_path {assets}/texts --training.disable_cuda_graphs --training.seq_len 256 "
    "--training.local_batch_size 4 --training.steps 3 --debug.seed 0 --metrics.disable_color_printing"
)
MODEL_PARALLEL = {
    "tensor": "--parallelism.tensor_parallel_degree 2",
    "context": "--parallelism.context_parallel_degree 2",
    "pipeline": "--parallelism.pipeline_parallel_degree 2",
}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    large_model.write(folder)
    return folder


@pytest.fixture(scope="module")
def offline(assets):
    return {**large_model.OFFLINE, "HF_HOME": str(assets / "hf"), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def train(run_exec, torchrun, assets, offline):
    def run(ranks, options):
        words = f"{TRAIN.format(assets=assets)} {options}".split()
        done = run_exec(*torchrun(ranks), *words, gpus=ranks, stack=STACK, env={**os.environ, **offline})
        assert (done.status, done.findings) == (0, []), done.out + done.err
        return done

    return run


def numbers_in(done):
    """The loss and the gradient's norm by step. Pipeline stages other than the last log a negative loss."""
    logged = re.findall(r"step: +(\d+) +loss: +([\d.]+) +grad_norm: +([\d.]+)", done.out + done.err)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in logged}


@pytest.fixture(scope="module")
def from_seed(train):
    """Trains from one stored set of weights, since each layout would draw its own."""
    seed = train(1, "--checkpoint.enable --checkpoint.create_seed_checkpoint").folder / "outputs/checkpoint/step-0"
    options = f"--checkpoint.enable --checkpoint.initial_load_path {seed} --training.mixed_precision_param float32"
    return lambda ranks, layout="": numbers_in(train(ranks, f"{options} {layout}"))


@pytest.fixture(scope="module")
def on_one_gpu(from_seed):
    return from_seed(1)


def test_fsdp_lowers_the_loss(train):
    losses = [loss for loss, _ in numbers_in(train(2, "")).values()]
    assert len(losses) == 3 and losses[2] < losses[0]


@pytest.mark.parametrize("kind", MODEL_PARALLEL)
def test_a_split_model_has_the_losses_and_gradient_norms_of_one_gpu(from_seed, on_one_gpu, kind):
    split = from_seed(2, MODEL_PARALLEL[kind])
    print(json.dumps([split, on_one_gpu]))
    assert list(split) == [1, 2, 3]
    for step, numbers in split.items():
        assert numbers == pytest.approx(on_one_gpu[step], abs=2e-4)  # norms are logged with four decimals


@pytest.mark.parametrize("kind", ["fsdp", "tensor", "context"])
def test_it_passes_check(cli, torchrun, assets, offline, kind):
    words = f"{TRAIN.format(assets=assets)} {MODEL_PARALLEL.get(kind, '')}".split()
    done = cli("check", "--gpus", 2, *STACK, "--", *torchrun(2), *words, env=offline)
    (case,) = done.report["cases"]
    print(done.out)
    assert (done.status, {"placement", "parity", "collectives", "data"} - set(case["checked"])) == (0, set())
