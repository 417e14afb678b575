"""The `block` argument. csrc/ops/blocks.hpp says how a block cuts an array, and where its scales go."""

from typing import TypeAlias

from .arguments import is_integer

Block: TypeAlias = tuple[int, int] | None


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def checked_block(function: str, block: object) -> Block:
    if block is None:
        return None
    if type(block) is tuple and len(block) == 2:
        rows, columns = block
        if type(rows) is int is type(columns) and rows > 0 < columns:  # The usual case, with no calls.
            return block
    error: type[Exception] = TypeError
    if isinstance(block, (tuple, list)) and len(block) == 2 and is_integer(block[0]) and is_integer(block[1]):
        rows, columns, error = int(block[0]), int(block[1]), ValueError
        if (rows > 0 or rows == -1) and (columns > 0 or columns == -1):
            return rows, columns
    raise error(
        f"{function}: block is {block!r}; pass None or (rows, columns), such as (1, 128) or (128, 128), "
        "with -1 for a whole axis"
    )
