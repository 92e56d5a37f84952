"""What single-process programs use."""

import contextlib
import copy
import io
import os
import pickle
import re
import threading
from pathlib import Path

import torch
import torch._dynamo
import torch.nn.functional as F
from runner import raises
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from samestep import virtual


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def gradients(model):
    return torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])


def check_visible_devices_are_read_until_first_use():
    for listed, count in {"1,3": 2, "": 0, "-1": 0, "0,9,1": 1, "1,1": 0, "2, 0, 1": 3}.items():
        os.environ["CUDA_VISIBLE_DEVICES"] = listed
        assert (torch.cuda.device_count(), torch.cuda.is_available()) == (count, count > 0), listed
    torch.ones(1, device="cuda:2")
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert torch.cuda.device_count() == 3
    with raises(RuntimeError, "invalid device ordinal"):
        torch.ones(1, device="cuda:3")


def check_no_visible_device_is_an_error():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with raises(RuntimeError, "No CUDA GPUs are available"):
        torch.ones(1).cuda()


def check_a_wrong_count_is_refused():
    with raises(ValueError, "between 0 and 64, not -1"):
        virtual.set_device_count(-1)


def check_devices_are_spelled_every_way():
    wanted = torch.device("cuda", 2)
    assert torch.device(2) == wanted == pickle.loads(pickle.dumps(wanted)) == copy.deepcopy(wanted)
    assert isinstance(wanted, torch.device)
    ones = torch.ones(1)
    moved = [ones.to(2), ones.to(device=2), ones.cuda(2), torch.ones(1, device=2), nn.Linear(1, 1).to(2).weight]
    assert {tensor.device for tensor in moved} == {wanted}


def check_meta_tensors_stay_on_meta():
    empty = torch.ones(2, device="cuda").to("meta")
    assert (empty * torch.tensor(2.0)).device == empty.new_ones(1).device == torch.device("meta")
    assert torch.empty_like(empty, device="cuda:1").device == torch.device("cuda:1")


def check_default_device():
    torch.set_default_device("cuda:1")
    assert nn.Linear(1, 1).weight.device == torch.get_default_device() == torch.device("cuda:1")
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    assert torch.ones(1).type() == "torch.cuda.DoubleTensor"


def check_devices_have_every_property_that_torch_declares():
    stub = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    declared = re.findall(r"^    (\w+):", stub.partition("class _CudaDeviceProperties:")[2].partition("\n\n")[0], re.M)
    assert "total_memory" in declared
    assert [name for name in declared if not hasattr(torch.cuda.get_device_properties(1), name)] == []


def check_streams_and_events():
    side, start, end = torch.cuda.Stream(1), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        assert torch.ones(1, device="cuda").device.index == 1
    end.record()
    assert torch.cuda.current_stream() == torch.cuda.default_stream(0)
    assert start.elapsed_time(end) > 0


def check_data_parallel_gives_the_gradients_of_one_device():
    plain, replicated, batch = small_model(), nn.DataParallel(small_model().cuda()), torch.randn(8, 4)
    seen = set()
    replicated.module[0].register_forward_hook(lambda layer, inputs, output: seen.add(output.device.index))
    plain(batch).square().sum().backward()
    output = replicated(batch)
    output.square().sum().backward()
    assert (seen, str(output.device)) == ({0, 1, 2, 3}, "cuda:0")
    torch.testing.assert_close(gradients(replicated), gradients(plain))


def check_data_parallel_finds_an_attribute_that_is_not_replicated():
    class Shifted(nn.Linear):
        def forward(self, batch):
            return super().forward(batch) + self.shift

    model = Shifted(4, 4).cuda()
    model.shift = torch.ones(4).cuda()
    with raises(RuntimeError, "same device") as caught:
        nn.DataParallel(model, [0, 1])(torch.ones(2, 4))
    assert virtual.finding_for(caught[0]).message == "add got tensors on cuda:1 and cuda:0"


def check_checkpointing_replays_dropout():
    for reentrant in (True, False):
        results = []
        for wrap in (lambda f, x: f(x), lambda f, x, reentrant=reentrant: checkpoint(f, x, use_reentrant=reentrant)):
            model = small_model().to("cuda:1").append(nn.Dropout())
            with torch.autocast("cuda", torch.bfloat16):
                output = wrap(model, torch.ones(16, 4, device="cuda:1", requires_grad=True))
            output.sum().backward()
            results.append(gradients(model))
        assert torch.equal(*results)


def check_backward_runs_each_node_with_its_own_gpu_as_the_current_one():
    seen = []

    def note(*_):
        seen.append(torch.ones(1, device="cuda").device.index)
        with torch.cuda.device(3):
            assert torch.cuda.current_device() == torch.cuda.current_stream().device_index == 3
        assert torch.cuda.current_device() == seen[-1]

    def recomputed(values):
        note()
        return values.sin()

    for reentrant in (True, False):
        leaf = torch.ones(2, requires_grad=True)
        first = leaf.cuda(1)
        for tensor in (leaf, first):
            tensor.register_hook(note)
        loss = checkpoint(recomputed, first.cuda(2), use_reentrant=reentrant).cuda(3).sum()
        seen.clear()
        loss.backward()
        assert (seen, torch.cuda.current_device()) == ([2, 1, 0], 0), seen


def check_grad_scaler_skips_an_overflow():
    for fused in (False, True):
        model, scaler = small_model().cuda(), torch.amp.GradScaler("cuda", init_scale=2.0**20, backoff_factor=2.0**-16)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        moved = []
        for _ in range(2):
            before = model[0].weight.clone()
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                output = model(torch.ones(2, 4, device="cuda"))
            scaler.scale(output.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            moved.append(not torch.equal(before, model[0].weight))
        assert (output.dtype, moved, scaler.get_scale()) == (torch.float16, [False, True], 16)


def check_optimizers_agree_on_a_split_model():
    for kind in (torch.optim.AdamW, torch.optim.SGD):
        weights = []
        for settings in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            model = small_model()
            model[0].cuda(0), model[2].cuda(1)
            optimizer = kind(model.parameters(), lr=0.1, **settings)
            for _ in range(2):
                model[2](model[0](torch.ones(2, 4).cuda(0)).cuda(1)).square().sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            weights.append(torch.cat([parameter.cpu().flatten() for parameter in model.parameters()]))
        torch.testing.assert_close(weights[1:], weights[:1] * 2)


def check_loader_with_workers_and_pinning():
    torch.ones(1).cuda()
    batches = [batch for (batch,) in DataLoader(TensorDataset(torch.arange(8)), 4, num_workers=2, pin_memory=True)]
    assert all(batch.is_pinned() and batch.is_cpu for batch in batches)
    assert torch.cat(batches).tolist() == [*range(8)]


def check_the_lengths_of_a_ctc_loss_may_be_on_either_device():
    scores, targets = torch.randn(5, 2, 4).log_softmax(2), torch.tensor([[1, 2], [2, 1]])
    expected = torch.nn.functional.ctc_loss(scores, targets, (5, 4), (2, 1))
    for device in ("cpu", "cuda"):
        lengths = torch.tensor([[5, 4], [2, 1]], device=device)
        loss = torch.nn.CTCLoss()(scores.cuda().requires_grad_(), targets.cuda(), *lengths)
        loss.backward()
        assert loss.is_cuda and loss.item() == expected.item()


def check_a_forked_worker_cannot_use_the_gpu():
    torch.ones(1).cuda()
    with raises(RuntimeError, "Cannot re-initialize CUDA in forked subprocess"):
        list(DataLoader([1], num_workers=1, collate_fn=lambda rows: torch.tensor(rows).cuda()))
    assert list(DataLoader([1], num_workers=1, collate_fn=lambda rows: torch._C._cuda_isInBadFork())) == [True]


def check_a_forked_worker_cannot_read_a_dataset_on_the_gpu():
    with raises(RuntimeError, "CUDA"):
        list(DataLoader(TensorDataset(torch.ones(4).cuda()), 2, num_workers=1))


def check_threads_have_the_rules_and_their_own_current_device():
    torch.cuda.set_device(2)
    seen = []

    def work():
        tensor = torch.ones(2, device="cuda") * 2
        with raises(RuntimeError, "same device"):
            tensor + torch.ones(2)
        seen.append(str(tensor.device))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == ["cuda:0"]


def check_vmap_and_func():
    positions, padding = torch.arange(3, device="cuda:1"), torch.ones(3, dtype=torch.bool, device="cuda:1")

    def allowed(query, key):
        return query.new_ones((), dtype=torch.bool) & (key <= query).to(query.device) & padding[key[None]][0]

    # transformers builds its masks this way, under this function mode where torch has it.
    with getattr(torch._dynamo._trace_wrapped_higher_order_op, "TransformGetItemToIndex", contextlib.nullcontext)():
        mask = torch.vmap(torch.vmap(allowed, (None, 0)), (0, None))(positions, positions)
    assert torch.equal(mask, torch.ones_like(mask).tril()) and mask.device == positions.device

    def one_hot(position):
        row = position.new_zeros(3)
        row[position[None]] = 1
        return row

    assert torch.equal(torch.vmap(one_hot)(positions), torch.eye(3, device="cuda:1"))
    slopes = torch.vmap(torch.func.grad(lambda x: x.cuda(1).sin()))(torch.zeros(3).cuda())
    assert torch.equal(slopes, torch.ones(3).cuda())
    with raises(RuntimeError, "same device"):
        torch.vmap(lambda row: row + torch.ones(3))(mask)


def check_checkpoints_keep_devices_and_sharing():
    whole = torch.arange(4.0, device="cuda:3")
    for zipped in (True, False):
        file = io.BytesIO()
        torch.save(
            {"whole": whole, "part": whole[2:], "host": torch.ones(1)}, file, _use_new_zipfile_serialization=zipped
        )
        file.seek(0)
        loaded = torch.load(file, weights_only=zipped)
        loaded["part"].zero_()
        assert [str(tensor.device) for tensor in loaded.values()] == ["cuda:3", "cuda:3", "cpu"]
        assert loaded["whole"].tolist() == [0, 1, 0, 0]


def check_labels_survive_resizing_and_swapping():
    tensor = torch.ones(4, device="cuda:1")
    view = tensor[1:]
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(16)
    parameter = nn.Parameter(torch.ones(3))
    parameter.data = view
    assert str(parameter.device) == str(tensor.set_().device) == "cuda:1"


def check_recurrent_lazy_and_sparse_layers():
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 4).cuda(), [1, 3], enforce_sorted=False)
    output, lengths = nn.utils.rnn.pad_packed_sequence(nn.LSTM(4, 2).cuda()(packed)[0])
    assert nn.LazyLinear(1).cuda()(output).is_cuda and lengths.is_cpu
    table = nn.Embedding(5, 2, sparse=True).cuda()
    table(torch.tensor([1, 1]).cuda()).sum().backward()
    torch.optim.SparseAdam(table.parameters()).step()
    assert table.weight.grad.is_sparse and table.weight.grad.is_cuda


def check_a_subclass_keeps_its_type_and_device():
    class Tagged(torch.Tensor):
        pass

    moved = torch.ones(2).as_subclass(Tagged).to("cuda:1")
    assert {(type(each), str(each.device)) for each in (moved, moved * 2, moved.new_ones(1))} == {(Tagged, "cuda:1")}


def check_attention_restricted_to_a_cuda_kernel():
    query = torch.ones(1, 1, 2, 4, device="cuda")
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert F.scaled_dot_product_attention(query, query, query).is_cuda


def check_scripted_code_sees_the_devices():
    @getattr(torch.jit, "script", lambda function: function)  # the newest releases have dropped it
    def shifted(values: torch.Tensor) -> torch.Tensor:
        return values + torch.ones(2, device=values.device)

    assert shifted(torch.ones(2).cuda()).tolist() == [2, 2]


def check_a_scripted_or_traced_module_can_be_saved():
    if not hasattr(torch.jit, "script"):
        return
    layers = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Dropout(), nn.TransformerEncoderLayer(4, 2, 8)
    model, rows = nn.Sequential(*layers).cuda().eval(), torch.ones(3, 2, 4).cuda()
    for make in (torch.jit.script, lambda module: torch.jit.trace(module, rows)):
        torch.jit.save(make(model), file := io.BytesIO())
        loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cpu")
        assert loaded.state_dict().keys() == model.state_dict().keys()


def check_kernels_and_graphs_are_refused_by_name():
    from torch.utils import cpp_extension

    with raises(NotImplementedError, "CUDA graphs cannot run on samestep's virtual GPUs. Turn graph capture off"):
        torch.cuda.CUDAGraph()
    with raises(NotImplementedError, "The CUDA extension fused_adam cannot run"):
        cpp_extension.load("fused_adam", ["adam.cu"])
    with raises(NotImplementedError, "The operator cudnn_convolution, which has only a CUDA kernel, cannot run"):
        image = torch.ones(1, 1, 1, 1).cuda()
        torch.cudnn_convolution(image, image, [0, 0], [1, 1], [1, 1], 1, False, False, False)
