"""Arrays that are cut from slabs."""

import weakref

from mlrt_ops.host import huge_pages


def test_arrays_are_zero_aligned_and_apart():
    sizes = [0, 1, 1000, 200_001, 300_000, 15 << 20, 15 << 20, 15 << 20, 20 << 20]
    arrays = list(map(huge_pages.zeros, sizes))
    for number, (array, size) in enumerate(zip(arrays, sizes, strict=True), 1):
        assert array.size == size and not array.any()
        assert not size or array.ctypes.data % 64 == 0
        array[:] = number
    assert all((array == number).all() for number, array in enumerate(arrays, 1))


def test_a_slab_is_freed_with_its_last_array():
    arrays = [huge_pages.zeros(15 << 20) for _ in range(4)]
    slab = weakref.ref(arrays[-1].base)
    del arrays
    assert slab() is None
