"""Memory figures, against sizes worked out by hand, and running out of memory."""

import copy
import gc
import io
import re

import torch
import torch.distributed as dist
from runner import GPUS, raises
from torch import nn
from torch.distributed._composable.fsdp import fully_shard

from samestep import virtual

MIB = 1 << 20
#: The documentation lists the statistics. It is read before anything can replace the function.
DOCUMENTED = torch.cuda.memory_stats.__doc__


def mebibytes(count, device="cuda:1", **options):
    return torch.zeros(count * MIB // 4, device=device, **options)


def live_and_peak(device=1):
    return torch.cuda.memory_allocated(device) / MIB, torch.cuda.max_memory_allocated(device) / MIB


def check_figures_follow_every_allocation():
    tensor = mebibytes(4)
    (tensor + 1).exp()
    free, total = torch.cuda.mem_get_info(1)
    assert (live_and_peak(0), live_and_peak(1)) == ((0, 0), (4, 12))
    assert (total - free, total) == (4 * MIB, torch.cuda.get_device_properties(1).total_memory)
    view = tensor[:1]
    del tensor
    torch.cuda.reset_peak_memory_stats(1)
    assert live_and_peak() == (4, 4)
    del view
    assert (live_and_peak(), virtual.peak_bytes()) == ((0, 4), [0, 12 * MIB, 0, 0])


def check_sizes_are_rounded_to_blocks():
    kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (0, 1, 512, 513)]
    assert torch.cuda.memory_allocated() == 512 + 512 + 1024
    assert torch.cuda.memory_stats()["allocation.small_pool.current"] == len(kept) - 1


def check_saved_activations_count_until_backward():
    leaf = mebibytes(1, requires_grad=True)
    output = leaf.sin().sin().sin()
    assert live_and_peak() == (4, 4)
    output.backward(leaf.detach())
    assert live_and_peak()[0] == 3  # the leaf, its gradient and the output


def check_every_way_to_get_or_resize_a_storage_is_counted():
    tensor, file = mebibytes(2), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    kept = [torch.load(file), copy.deepcopy(tensor), torch.tensor(tensor.cpu().numpy(), device="cuda:1")]
    assert live_and_peak() == (8, 8)
    kept.clear()
    tensor.untyped_storage().resize_(0)
    assert live_and_peak()[0] == 0
    tensor.untyped_storage().resize_(2 * MIB)
    assert live_and_peak()[0] == 2
    output = torch.cat([tensor, tensor], out=tensor.new_empty(0))
    assert live_and_peak()[0] == 6
    output.resize_(8 * MIB // 4)
    assert live_and_peak() == (10, 14)
    output.data = output.data.cpu()
    assert live_and_peak()[0] == 2


def check_every_documented_statistic_exists():
    kept = mebibytes(2, "cuda"), mebibytes(1, "cuda") * 2
    stats, nested = torch.cuda.memory_stats(), torch.cuda.memory_stats_as_nested_dict()
    for group in re.findall(r'``"(\w+)\.\{all,large_pool,small_pool\}', DOCUMENTED):
        assert {"allocated": "allocation"}.get(group, group) in nested  # the documentation misspells this one
    assert [name for name in re.findall(r'``"(\w+)"``', DOCUMENTED) if name[0].isalpha() and name not in nested] == []
    small = [
        stats[f"allocated_bytes.small_pool.{figure}"] / MIB for figure in ("current", "peak", "allocated", "freed")
    ]
    assert (small, stats["allocated_bytes.large_pool.peak"]) == ([1, 2, 2, 1], 2 * MIB)
    assert "3072 KiB" in torch.cuda.memory_summary()
    torch.cuda.reset_accumulated_memory_stats()
    del kept
    assert [torch.cuda.memory_stats()[f"allocation.all.{figure}"] for figure in ("allocated", "freed")] == [0, 2]


def check_a_full_gpu_raises_cudas_error_and_recovers():
    virtual.install(GPUS, gpu_memory=8 * MIB)
    assert torch.cuda.mem_get_info(1) == (8 * MIB, torch.cuda.get_device_properties(1).total_memory)
    tensor = mebibytes(6)
    for too_much in (
        tensor.clone,
        lambda: mebibytes(3, "cpu").cuda(1),
        lambda: tensor.untyped_storage().resize_(9 * MIB),
    ):
        with raises(
            torch.cuda.OutOfMemoryError, "GPU 1 has a total capacity of 8.00 MiB of which 2.00 MiB is free"
        ) as e:
            too_much()
        assert str(e[0]).startswith("CUDA out of memory. Tried to allocate") and virtual.finding_for(e[0]) is None
    assert (live_and_peak(), torch.cuda.memory_stats(1)["num_ooms"]) == ((6, 6), 3)
    assert (mebibytes(2).is_cuda, tensor.to(0).is_cuda) == (True, True)


def check_backward_can_run_out_of_memory():
    virtual.install(GPUS, gpu_memory=5 * MIB)
    loss = mebibytes(2, requires_grad=True).sin().sum()
    with raises(torch.cuda.OutOfMemoryError, "Tried to allocate 2.00 MiB"):
        loss.backward()


def check_a_tensor_too_large_for_the_host_is_never_made():
    with raises(torch.cuda.OutOfMemoryError, "Tried to allocate 4096.00 GiB"):
        torch.ones(1 << 20, 1 << 20, device="cuda")


def check_a_fraction_limits_one_gpu():
    virtual.install(GPUS, gpu_memory=8 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.5, 1)
    with raises(torch.cuda.OutOfMemoryError, "4.00 MiB allowed"):
        mebibytes(5)
    assert mebibytes(5, "cuda:0").is_cuda and torch.cuda.mem_get_info(1) == (8 * MIB, 8 * MIB)
    with raises(ValueError, "Invalid fraction value"):
        torch.cuda.set_per_process_memory_fraction(1.5)


def check_a_wrong_capacity_is_refused():
    for capacity in (0, -1, 1.5, "8GiB"):
        with raises(ValueError, "must be a positive number of bytes"):
            virtual.install(GPUS, gpu_memory=capacity)


def check_a_collective_keeps_nothing_alive(rank):
    for _ in range(50):
        dist.all_reduce(mebibytes(1, "cuda"))
        dist.broadcast(mebibytes(1, "cuda"), 0)
        assert live_and_peak(rank) == (0, 1)


def check_sharding_halves_what_a_rank_holds(rank):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    for layer in (*model, model):
        fully_shard(layer)
    gc.collect()
    assert live_and_peak(rank)[0] == 4
    model(torch.ones(1, 512, device="cuda")).sum().backward()
    live, peak = live_and_peak(rank)
    assert live == 8 < peak < 16  # 16 is all weights with all gradients
