"""The choices of `quantize --format`."""

from typing import NamedTuple

from .._core.arguments import listing


class WeightFormat(NamedTuple):
    name: str
    scheme: str
    sides: tuple[int, ...]  # The lengths that a block may have along a row by default, largest first. -1 is all of it.
    takes_block: bool = False  # Whether --block may choose another length.
    is_square: bool = False

    def block(self, side: int) -> tuple[int, int]:
        return side if self.is_square else 1, side


BLOCK_FP8 = WeightFormat("block-fp8", "e4m3", (128, 64, 32), takes_block=True, is_square=True)
FORMATS = {
    each.name: each
    for each in (
        BLOCK_FP8,
        WeightFormat("row-fp8", "e4m3", (-1,)),
        WeightFormat("mxfp8", "mxfp8", (32,)),
        WeightFormat("mxfp4", "mxfp4", (32,)),
        WeightFormat("nvfp4", "nvfp4", (16,)),
        WeightFormat("int8", "int8", (-1,), takes_block=True),
        WeightFormat("int4", "int4", (128, 64, 32), takes_block=True),
    )
}


def named_format(name: str, block: int | None) -> WeightFormat:
    """It checks --format and --block together. As in `quantize_weights`, e4m3 is block fp8."""
    chosen = {**FORMATS, BLOCK_FP8.scheme: BLOCK_FP8}.get(name.lower())
    if chosen is None:
        raise ValueError(f"--format is {name!r}; pass {listing(FORMATS)}")
    if block and not chosen.takes_block and block not in chosen.sides:
        raise ValueError(f"--block is {block}, but {chosen.name} has blocks of its own; leave it out")
    if block and block % 2 and chosen.scheme == "int4":
        raise ValueError(f"--block is {block}, but int4 has two codes in a byte; pass an even number, such as 128")
    return chosen
