"""How a product is cut up for several threads."""

import pytest

from mlrt_ops.cpu import caches, tiling
from mlrt_ops.cpu.encoding import Tiles


def tiles_of_product(rows, columns, depth=1024, workers=2):
    nest = tiling.NestTraits(workers, caches.REFERENCE, True, 6, 64, True, True, 4, 0, ())
    return Tiles(*tiling.choose_tiles(nest, rows, columns, 300_000, 4 * depth * columns))


@pytest.mark.parametrize("columns", [128, 320, 384])
def test_few_rows_are_not_split_so_that_threads_read_different_weights(columns):
    tiles = tiles_of_product(16, columns)
    assert (tiles.row_tiles, tiles.tasks) == (1, columns // 64)


@pytest.mark.parametrize(("rows", "columns"), [(16, 64), (16, 192), (96, 384)])
def test_rows_are_split_if_they_are_many_or_columns_cannot_be_shared_evenly(rows, columns):
    assert tiles_of_product(rows, columns).row_tiles > 1
