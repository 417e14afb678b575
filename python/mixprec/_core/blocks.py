"""The `block` argument. csrc/ops/blocks.hpp says how a block cuts an array, and where its scales go."""

from typing import TypeAlias

Block: TypeAlias = tuple[int, int] | None


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
