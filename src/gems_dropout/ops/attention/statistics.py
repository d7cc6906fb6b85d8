"""What a product's backward hands from kernel to kernel for each query: its mean, its top, and any inverse.

They lie side by side. Triton would have every thread load a short vector for itself, but shares a tile out.
"""

from gems_dropout.ops.attention.logits import Logits
from gems_dropout.ops.attention.tiles import Tiles
from gems_dropout.runtime.language import tl, triton


@triton.jit
def store_statistics(means_ptr: tl.tensor, fields: tl.tuple, batch: tl.tensor, query: tl.tensor, tiles: Tiles) -> None:
    FIELDS: tl.constexpr = 2 if len(fields) == 2 else 4
    for at in tl.static_range(len(fields)):
        tl.store(means_ptr + (batch * tiles.queries + query) * FIELDS + at, fields[at], query < tiles.queries)


@triton.jit
def load_statistics(means_ptr: tl.tensor, tile: tl.tuple, logits: Logits, tiles: Tiles) -> tuple:
    """As vectors. In base 2 the top has taken the inverse in."""
    FIELDS: tl.constexpr = 2 if logits.in_base_2 else 4
    query = tl.minimum(tile[4] + tl.arange(0, tiles.block_queries)[:, None], tiles.queries - 1)
    fields = tl.load(means_ptr + (tile[0] * tiles.queries + query) * FIELDS + tl.arange(0, FIELDS)[None, :])
    if logits.in_base_2:
        statistics = tl.split(fields)
    else:
        even, odd = tl.split(tl.reshape(fields, (tiles.block_queries, 2, 2)))
        mean, inverse = tl.split(even)
        statistics = mean, tl.split(odd)[0], inverse
    return statistics
