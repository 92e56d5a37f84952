"""Each public function of `torch.cuda` and `torch.distributed` works, or is refused by name."""

import contextlib
import datetime
import importlib
import inspect
import warnings

import torch
import torch.distributed as dist
from runner import raises

REFUSAL = "cannot run on samestep's virtual GPUs"
#: Only these names of `torch.cuda` may be refused.
REFUSED = (
    "CUDAGraph graph make_graphed_callables graph_pool_handle export_dot export_graph_data MemPool MemPoolContext "
    "use_mem_pool CUDAPluggableAllocator change_current_allocator LocalizedAllocator caching_allocator_alloc "
    "caching_allocator_delete ExternalStream get_stream_from_external GreenContext execute_on_streams "
    "current_blas_handle current_solver_handle"
)


def cuda_arguments():
    """Return the arguments of the names that need some."""
    return {
        **dict.fromkeys(["device", "set_device", "device_index", "set_device_idx", "set_device_index"], (1,)),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "CudaError"], (1,)),
        **dict.fromkeys(["stream", "set_stream", "StreamContext"], (torch.cuda.Stream(),)),
        "can_device_access_peer": (0, 1),
        "check_error": (0,),
        "device_of": (torch.ones(1, device="cuda"),),
        "set_per_process_memory_fraction": (0.5,),
        "set_rng_state": (torch.cuda.get_rng_state(),),
        "set_rng_state_all": (torch.cuda.get_rng_state_all(),),
        "set_sync_debug_mode": (0,),
    }


def check_every_name_of_torch_cuda():
    warnings.simplefilter("ignore")
    arguments = cuda_arguments()
    for name in torch.cuda.__all__:
        value = getattr(torch.cuda, name)
        if name in REFUSED.split():
            with raises(NotImplementedError, REFUSAL):
                value()
        elif name.endswith(("Tensor", "Storage")):
            assert value(2).is_cuda, name
        elif callable(value):
            result = value(*arguments.get(name, ()))
            with result if hasattr(result, "__enter__") else contextlib.nullcontext():
                pass


def check_a_refused_function_keeps_what_torch_s_compiler_reads_at_import():
    importlib.import_module("torch._dynamo")
    assert torch.cuda.make_graphed_callables.__wrapped__.__name__ == "make_graphed_callables"
    assert torch.backends.mps.is_available.__wrapped__() is False


def check_the_submodules_of_torch_cuda():
    ones = torch.ones(2, device="cuda")
    for refused in (
        lambda: torch.cuda.nccl.all_reduce([ones]),
        lambda: torch.cuda.jiterator._create_jit_fn("template <typename T> T same(T x) { return x; }"),
        torch.cuda.tunable.enable,
        lambda: torch.cuda.cudart().cudaStreamCreate(0),
    ):
        with raises(NotImplementedError, REFUSAL):
            refused()
    with torch.cuda.nvtx.range("step"), torch.cuda.profiler.profile(), torch.cuda.amp.autocast():
        assert (ones @ ones).dtype is torch.float16
    assert torch.nn.parallel.comm.reduce_add([ones, ones.cuda(1)]).tolist() == [2, 2]
    assert torch.cuda.nccl.version() >= (2, 10) and not torch.cuda.tunable.is_enabled()


def check_cudnn_is_present_and_layers_run_without_it():
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() > 90000
    assert torch.backends.cuda.is_flash_attention_available()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        image = torch.nn.Conv1d(2, 2, 1).cuda()(torch.ones(1, 2, 2, device="cuda"))
        assert torch.nn.GRU(2, 2).cuda()(image)[0].is_cuda


def check_the_runtime_pins_host_memory():
    tensor, runtime = torch.ones(8), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    assert tensor.is_pinned() and not tensor.clone().is_pinned()
    assert int(runtime.cudaHostUnregister(tensor.data_ptr())) == 0 and not tensor.is_pinned()


def distributed_calls(rank):
    """Return a call of each function, which is given the function. Other checks look at the values."""
    world, peer = dist.group.WORLD, 1 - rank

    def one(size=1):
        return torch.ones(size, device="cuda")

    def two():
        return [one(), one()]

    def on_root(value):
        return value if rank == 0 else None

    def pair(send, receive):
        return lambda _: send() if rank else receive()

    def without_arguments(function):
        return function()

    def refused(kind, text, *args):
        def call(function):
            with raises(kind, text):
                function(*args)

        return call

    calls = {
        "all_gather": lambda f: f(two(), one()),
        "all_gather_coalesced": refused(NotImplementedError, "does not support", [[one()], [one()]], [one()]),
        "all_gather_into_tensor all_gather_single": lambda f: f(one(2), one()),
        "all_gather_object": lambda f: f([None, None], rank),
        "all_reduce": lambda f: f(one()),
        "all_reduce_coalesced": lambda f: f(two()),
        "all_to_all": lambda f: f(two(), two()),
        "all_to_all_single": lambda f: f(one(2), one(2)),
        "batch_isend_irecv": lambda f: [
            work.wait() for work in f([dist.P2POp(post, one(), peer) for post in (dist.isend, dist.irecv)])
        ],
        "broadcast reduce": lambda f: f(one(), 0),
        "broadcast_object_list": lambda f: f([rank], 0),
        "gather": lambda f: f(one(), on_root(two()), 0),
        "gather_into_tensor gather_single": lambda f: f(one(), on_root(one(2)), 0),
        "gather_object": lambda f: f(rank, on_root([None, None]), 0),
        "get_backend_impl get_backend get_backend_config get_pg_count get_rank get_world_size": without_arguments,
        "barrier new_group": without_arguments,
        "get_default_backend_for_device": lambda f: f("cuda"),
        "get_global_rank get_group_rank": lambda f: f(world, 0),
        "get_node_local_rank": lambda f: f(0),
        "get_process_group_ranks": lambda f: f(world),
        "init_device_mesh": lambda f: f("cuda", (2, 1)),
        "is_backend_available": lambda f: f("nccl"),
        "isend irecv": pair(lambda: dist.isend(one(), 0).wait(), lambda: dist.irecv(one(), 1).wait()),
        "send recv": pair(lambda: dist.send(one(), 0), lambda: dist.recv(one(), 1)),
        "send_object_list recv_object_list": pair(
            lambda: dist.send_object_list([1], 0), lambda: dist.recv_object_list([None], 1)
        ),
        "monitored_barrier": refused(ValueError, "GLOO"),
        "new_subgroups": lambda f: f(1),
        "new_subgroups_by_enumeration": lambda f: f([[0], [1]]),
        "record_comm": lambda f: f("step")(dist.all_reduce)(one()),
        "reduce_scatter": lambda f: f(one(), two()),
        "reduce_scatter_tensor reduce_scatter_single": lambda f: f(one(), one(2)),
        "scatter": lambda f: f(one(), on_root(two()), 0),
        "scatter_object_list": lambda f: f([None], on_root([0, 1]), 0),
        "set_timeout": lambda f: f(datetime.timedelta(minutes=1)),
        "shrink_group": refused(NotImplementedError, REFUSAL, [1]),
        "supports_complex": lambda f: f(dist.ReduceOp.SUM),
    }
    predicates = [name for name in dir(dist) if name.startswith("is_")]
    return dict.fromkeys(predicates, without_arguments) | {
        name: call for names, call in calls.items() for name in names.split()
    }


def check_every_function_of_torch_distributed(rank):
    warnings.simplefilter("ignore")
    calls = distributed_calls(rank)
    checked_with_groups = {"init_process_group", "destroy_process_group", "split_group"}
    without_devices = {"breakpoint", "rendezvous", "register_rendezvous_handler"}
    for name, function in inspect.getmembers(dist, inspect.isfunction):
        if not name.startswith("_") and name not in checked_with_groups | without_devices:
            calls[name](function)


def check_nccls_class_gives_options_and_cannot_be_built_by_hand(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    assert isinstance(options.config, dist.ProcessGroupNCCL.NCCLConfig) and options.config.max_ctas < 0
    options.config.max_ctas = 4
    ones = torch.ones(1, device="cuda")
    dist.all_reduce(ones, group=dist.new_group(pg_options=options))
    assert ones.item() == 2
    with raises(NotImplementedError, REFUSAL):
        dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options)


def check_the_copying_functions_of_torch_cuda_comm():
    comm, values = importlib.import_module("torch.cuda.comm"), torch.arange(4.0, device="cuda")

    def seen(tensors):
        return [(tensor.device.index, tensor.tolist()) for tensor in tensors]

    whole, parts = values.tolist(), comm.scatter(values, [1, 2])
    assert seen(parts) == [(1, [0, 1]), (2, [2, 3])]
    assert seen([comm.gather(parts, destination=3)]) == [(3, whole)]
    assert seen(comm.broadcast(values, [0, 2])) == [(0, whole), (2, whole)]
    copies = comm.broadcast_coalesced([values], [0, 1])
    assert [seen(each) for each in copies] == [[(0, whole)], [(1, whole)]]
    assert seen(comm.reduce_add_coalesced(copies, 1)) == [(1, [0, 2, 4, 6])]
