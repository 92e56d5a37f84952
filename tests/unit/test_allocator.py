"""The model of CUDA's caching allocator, against the rules of PyTorch's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.virtual.core.allocator import CachingAllocator

MIB = 1 << 20


def allocator(limit=1 << 40, *, expands=False):
    made = CachingAllocator(limit)
    made.configure(f"max_split_size_mb:512,expandable_segments:{expands}")
    return made


@pytest.mark.parametrize(
    ("sizes", "reserved"), [([512], 2), ([MIB] * 3, 4), ([2 * MIB] * 10, 20), ([11 * MIB], 12), ([512, 5 * MIB], 22)]
)
def test_requests_get_segments_of_the_sizes_that_torch_uses(sizes, reserved):
    own = allocator()
    for size in sizes:
        own.take(size, 0)
    assert own.reserved == own.occupied == reserved * MIB


@pytest.mark.parametrize(("stream", "reserved"), [(0, 100), (1, 160)])
def test_a_freed_block_serves_only_its_own_stream(stream, reserved):
    own = allocator()
    own.released.append(own.take(100 * MIB, 0))
    own.take(60 * MIB, stream)
    assert own.reserved == reserved * MIB


@pytest.mark.parametrize(("expands", "limit", "reserved"), [(False, 1000, 600), (False, 400, 300), (True, 1000, 300)])
def test_growing_requests_fill_the_cache_unless_segments_expand_or_the_gpu_is_full(expands, limit, reserved):
    own = allocator(limit * MIB, expands=expands)
    for size in (100, 200, 300):
        own.released.append(own.take(size * MIB, 0))
    assert own.reserved == reserved * MIB


@pytest.mark.parametrize(("expands", "kept"), [(False, 1000), (True, 20)])
def test_one_small_tensor_keeps_a_whole_segment(expands, kept):
    own = allocator(expands=expands)
    own.released.append(own.take(1000 * MIB, 0))
    own.take(2 * MIB, 0)
    own.empty_cache()
    assert own.reserved == kept * MIB


@settings(derandomize=True, deadline=None, database=None)
@given(st.booleans(), st.lists(st.tuples(st.integers(1, 1 << 17), st.integers(0, 3)), max_size=40))
def test_live_blocks_never_overlap_and_all_is_given_back(expands, requests):
    own, live = allocator(64 * MIB, expands=expands), []
    for blocks, dropped in requests:
        live.append(own.take(512 * blocks, 0))
        spans = sorted((address, address + size) for _, address, size in live)
        assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007
        assert sum(size for *_, size in live) <= own.occupied <= own.reserved
        own.released.extend([live.pop(dropped)] if dropped < len(live) else [])
    own.released.extend(live)
    own.empty_cache()
    assert own.reserved == 0
