"""The NCCL stand-in, on two ranks."""

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from runner import raises
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import fsdp
from torch.distributed._composable.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from samestep import virtual


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, device="cuda").to(dtype)


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def losses(model, rows, device="cuda"):
    """Over three steps, on the whole batch, after training on `rows` of it."""
    batch = torch.linspace(-1, 1, 16).view(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch[rows]).square().mean().backward()
        optimizer.step()
    return model(batch).detach().cpu()


def assert_trains_like_one_process(model, rank, **tolerances):
    expected = losses(small_model(), slice(None), "cpu")
    torch.testing.assert_close(losses(model, slice(2 * rank, 2 * rank + 2)), expected, **tolerances)


def check_groups_call_themselves_nccl(rank):
    assert dist.get_backend() == dist.get_backend(dist.new_group([0, 1])) == dist.group.WORLD.name() == "nccl"
    on_cpu, mixed = dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo,cuda:nccl")
    total = torch.ones(1)
    dist.all_reduce(total, group=on_cpu)
    dist.all_reduce(total, group=mixed)
    assert (dist.get_backend(on_cpu), total.item()) == ("gloo", 4)


def check_reductions(rank):
    for name, expected in {"SUM": 5, "AVG": 2.5, "MAX": 3, "MIN": 2, "PRODUCT": 6}.items():
        for dtype in (torch.float32, torch.bfloat16):
            value = on_gpu([rank + 2], dtype)
            dist.all_reduce(value, getattr(dist.ReduceOp, name))
            assert value.item() == expected, name
    value, flags = on_gpu([rank + 2]), on_gpu([rank, 1, 0], torch.bool)
    dist.all_reduce(value, dist._make_nccl_premul_sum(0.5))
    dist.all_reduce(flags)
    assert (value.item(), flags.view(torch.uint8).tolist()) == (2.5, [1, 1, 0])
    dist.reduce(value, dst=1)
    assert value.item() == [2.5, 5][rank]


def check_gathers_and_scatters(rank):
    uneven = [on_gpu([0]), on_gpu([0, 0])]
    dist.all_gather(uneven, on_gpu([rank + 1] * (rank + 1)))
    assert [part.tolist() for part in uneven] == [[1], [2, 2]]
    mine, stacked = on_gpu([0, 0]), on_gpu([[0, 0], [0, 0]])
    dist.reduce_scatter_tensor(mine, on_gpu([[1, 2], [3, 4]]))
    dist.all_gather_into_tensor(stacked, mine)
    assert stacked.tolist() == [[2, 4], [6, 8]]
    dist.scatter(mine, list(stacked.flip(0)) if rank == 1 else None, src=1)
    dist.gather(mine, list(stacked) if rank == 0 else None, dst=0)
    assert stacked.tolist() == [[[6, 8], [2, 4]], [[2, 4], [6, 8]]][rank]
    dist.all_to_all(list(stacked), [on_gpu([rank, 0]), on_gpu([rank, 1])])
    assert stacked.tolist() == [[0, rank], [1, rank]]
    objects = [{"from": rank}]
    dist.broadcast_object_list(objects, src=1)
    assert objects == [{"from": 1}]
    with raises(ValueError, "output tensor size must be equal to world_size times input tensor size"):
        dist.all_gather_into_tensor(mine, mine)


def check_batched_messages(rank):
    received = on_gpu([-1])
    batch = [dist.P2POp(dist.isend, on_gpu([rank]), 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert received.item() == 1 - rank


def check_functional_collectives(rank):
    total = functional.all_reduce(on_gpu([rank + 1]), "sum", dist.group.WORLD)
    assert (total + on_gpu([1])).tolist() == [4]
    with raises(RuntimeError, "No backend type associated with device type cpu"):
        functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)


def check_ddp(rank):
    for settings in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        assert_trains_like_one_process(DistributedDataParallel(small_model().cuda(), [rank], **settings), rank)


def check_ddp_with_a_communication_hook(rank):
    model = DistributedDataParallel(small_model().cuda(), [rank])
    model.register_comm_hook(None, bf16_compress_hook)
    assert_trains_like_one_process(model, rank, atol=2**-7, rtol=0)  # bf16 keeps 8 bits


def check_ddp_with_an_unused_layer(rank):
    model = small_model()
    model[0].unused = nn.Linear(2, 2)
    assert_trains_like_one_process(DistributedDataParallel(model.cuda(), [rank], find_unused_parameters=True), rank)


def check_ddp_with_a_model_on_two_gpus(rank):
    for settings in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model = small_model().cuda()
        model[2].cuda(rank + 2).register_forward_pre_hook(lambda layer, inputs: inputs[0].cuda(rank + 2))
        assert_trains_like_one_process(DistributedDataParallel(model, **settings), rank)
        assert [weight.grad.device.index for weight in model.parameters()] == [rank, rank, rank + 2, rank + 2]


def check_ddp_gives_a_hook_one_bucket_for_each_gpu(rank):
    model, seen = small_model().cuda(), []
    model[2].cuda(rank + 2).register_forward_pre_hook(lambda layer, inputs: inputs[0].cuda(rank + 2))

    def hook(state, bucket):
        seen.append(bucket.buffer().device.index)
        return bf16_compress_hook(None, bucket)

    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, hook)
    losses(wrapped, slice(None))
    assert seen == [rank + 2, rank] * 3


def check_ddp_with_synchronised_batch_norm(rank):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(2)).cuda()
    torch.manual_seed(0)
    batch, weights = torch.randn(6, 2, requires_grad=True), torch.randn(6, 2)
    plain, rows = nn.BatchNorm1d(2), slice(0, 2) if rank == 0 else slice(2, 6)
    (plain(batch) * weights).sum().backward()
    mine = batch.detach()[rows].cuda().requires_grad_()
    (model(mine) * weights[rows].cuda()).sum().backward()
    torch.testing.assert_close(mine.grad.cpu(), batch.grad[rows])
    torch.testing.assert_close(model.running_var.cpu(), plain.running_var)


def check_ddp_names_a_buffer_left_on_the_cpu(rank):
    model = small_model().cuda()
    model.register_buffer("reward_bias", torch.ones(2))
    with raises(RuntimeError, "No backend type associated with device type cpu") as caught:
        DistributedDataParallel(model, [rank])
    finding = virtual.finding_for(caught[0])
    assert (finding.kind, finding.rank) == ("broadcast", rank)
    assert "model.reward_bias is on cpu" in finding.message


def check_fsdp1(rank):
    for offload in (False, True):
        settings = {"cpu_offload": fsdp.CPUOffload(offload), "device_id": rank, "sync_module_states": True}
        model = fsdp.FullyShardedDataParallel(small_model(), **settings)
        assert_trains_like_one_process(model, rank)
        assert next(model.parameters()).is_cpu == offload


def check_fsdp2(rank):
    for settings in ({}, {"offload_policy": CPUOffloadPolicy()}):
        model = fully_shard(small_model(), **settings)
        assert_trains_like_one_process(model, rank)


def check_sharded_checkpoints(rank):
    saved, restored = fully_shard(small_model()), fully_shard(small_model())
    losses(saved, slice(None))
    saved.reshard()
    dcp.save(saved.state_dict(), checkpoint_id="checkpoint")
    dcp.load(restored.state_dict(), checkpoint_id="checkpoint")
    weight = restored[0].weight.full_tensor()
    assert weight.device.index == rank
    assert torch.equal(weight, saved[0].weight.full_tensor())
