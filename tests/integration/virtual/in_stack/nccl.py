"""Where NCCL differs from gloo: futures, messages, bound devices and the calls that it lacks."""

import datetime
from pathlib import Path

import torch
import torch.distributed as dist
from runner import raises
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.quantization_hooks import quantization_pertensor_hook
from torch.distributed.device_mesh import init_device_mesh

from samestep import virtual


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, device="cuda").to(dtype)


def check_futures_hold_the_outputs(rank):
    mine, both = on_gpu([rank + 1]), on_gpu([rank + 1, 10])
    for start, expected in [
        (lambda **o: dist.all_reduce(mine.bool(), **o), [True]),
        (lambda **o: dist.broadcast(mine.double(), 1, **o), [2]),
        (lambda **o: dist.all_gather([mine * 0, mine * 0], mine, **o), [[1], [2]]),
        (lambda **o: dist.reduce_scatter_tensor(mine * 0, both, **o), [[3], [20]][rank]),
        (lambda **o: dist.scatter(mine * 0, list(both[:, None]) if rank else None, 1, **o), [[2], [10]][rank]),
        (lambda **o: dist.all_to_all_single(both * 0, both, **o), [[1, 2], [10, 10]][rank]),
    ]:
        work = start(async_op=True)
        assert work.wait(datetime.timedelta(seconds=5)) and work.wait() and work.is_completed()
        for (value,) in (work.get_future().wait(), work.result()):
            assert (value.device, value.tolist()) == (mine.device, expected)


def check_ddp_hooks_that_read_futures(rank):
    for register in (
        lambda model: model.register_comm_hook(None, quantization_pertensor_hook),
        lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS),
    ):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False).cuda())
        register(model)
        model(on_gpu([0, 2 * rank + 1])).backward()
        torch.testing.assert_close(model.module.weight.grad, on_gpu([[0, 2]]), atol=3 / 255, rtol=0)  # 8 bits of 3


def check_uneven_all_to_all(rank):
    sending, receiving = [[0, 3], [1, 2]][rank], [[0, 1], [3, 2]][rank]
    output = on_gpu([[0, 0]] * sum(receiving))
    dist.all_to_all_single(output, on_gpu([[rank, row] for row in range(3)]), receiving, sending)
    assert output.tolist() == [[[1, 0]], [[0, 0], [0, 1], [0, 2], [1, 1], [1, 2]]][rank]
    with raises(RuntimeError, "does not divide equally"):
        dist.all_to_all_single(on_gpu([0] * 3), on_gpu([0] * 3))


def check_messages_match_in_order_whatever_their_tags(rank):
    first, second = on_gpu([rank + 1]), on_gpu([rank + 3])
    post = dist.recv if rank else dist.send
    post(first, 1 - rank, tag=rank)
    post(second, 1 - rank, tag=1 - rank)
    assert (first.item(), second.item()) == (1, 3)


def check_a_message_is_raw_memory(rank):
    sent = on_gpu([[1, 2], [3, 4]]).t()
    for received, expected in [(torch.empty_like(sent), sent), (sent.new_empty(2, 2), sent.t())]:
        dist.recv(received, 0) if rank else dist.send(sent, 1)
        assert not rank or torch.equal(received, expected)
    with raises(ValueError, "non-overlapping and dense"):
        dist.send(sent[0], 1 - rank)


def check_a_send_needs_no_wait_and_a_receive_takes_many(rank):
    tensor = on_gpu([rank + 5])
    if rank == 0:
        dist.isend(tensor, 1)
    dist.barrier()
    if rank == 1:
        work = dist.irecv(tensor, 0)
        assert work.get_future().wait()[0].item() == 5
        assert work.wait() and work.wait() and work.is_completed()


def check_a_batch_can_address_the_rank_itself(rank):
    received = [on_gpu([0]) for _ in range(3)]
    batch = [
        dist.P2POp(dist.irecv, tensor, peer) for tensor, peer in zip(received, (rank, 1 - rank, rank), strict=True)
    ]
    batch += [dist.P2POp(dist.isend, on_gpu([value]), peer) for value, peer in ((1, rank), (2, rank), (3, 1 - rank))]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert [tensor.item() for tensor in received] == [1, 3, 2]


def check_what_nccl_lacks_is_a_finding_and_gloo_keeps_it(rank):
    shorts = on_gpu([1, 2], torch.int16)
    for kind, text, call in [
        (NotImplementedError, "recvAnysource", lambda: dist.irecv(on_gpu([0]))),
        (TypeError, "NCCL process group: Short", lambda: dist.broadcast(shorts, 0)),
        (TypeError, "NCCL process group: Short", lambda: dist.all_gather_into_tensor(shorts, shorts[:1])),
    ]:
        with raises(kind, text) as caught:
            call()
        assert "NCCL" in virtual.finding_for(caught[0]).message
    gloo, tensor = dist.new_group(backend="gloo"), torch.tensor([rank])
    assert dist.recv(tensor, group=gloo) == 0 if rank else dist.send(tensor, 1, gloo) is None


def check_a_bound_device_is_kept_and_meshes_are_split_from_it(rank):
    dist.barrier()
    dist.destroy_process_group()
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", f"file://{Path.cwd()}/second", rank=rank, world_size=2, device_id=device)
    assert dist.group.WORLD.bound_device_id == device
    mesh = init_device_mesh("cuda", (1, 2))
    groups = [dist.new_group([1]), mesh.get_group(0), mesh.get_group(1)]
    if hasattr(dist.ProcessGroup, "split_group"):
        groups.append(dist.split_group(split_ranks=[[0, 1]]))
    else:
        with raises(NotImplementedError, "split_group in this release of torch cannot run"):
            dist.split_group(split_ranks=[[0, 1]])
    for group in groups[1 - rank :]:
        value = on_gpu([2 * rank])
        dist.all_reduce(value, dist.ReduceOp.AVG, group)
        assert (dist.get_backend(group), value.item()) == ("nccl", 1 if group.size() == 2 else 2 * rank)
        with raises(RuntimeError, "No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))


def check_ddp_loses_its_hooks_on_a_model_that_goes_to_the_cpu_and_back(rank):
    for leaves_the_gpu, gradient in ((False, 1.5), (True, rank + 1)):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).cuda())
        (model.cpu() if leaves_the_gpu else model).cuda()
        model(on_gpu([rank + 1])).sum().backward()
        assert model.module.weight.grad.item() == gradient


def check_the_collectives_of_flash_attn_carry_gradients(rank):
    from flash_attn.utils.distributed import all_gather

    mine = on_gpu([rank + 1]).requires_grad_()
    (both := all_gather(mine, None)).square().sum().backward()
    assert (both.tolist(), mine.grad.item()) == ([1, 2], 4 * (rank + 1))
