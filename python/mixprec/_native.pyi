from collections.abc import Callable, Hashable, Sequence, Sized
from typing import Any, TypeAlias, TypeVar

_R = TypeVar("_R")

# Pointers and streams are integers. Nothing is checked: see csrc/numerics/operations.hpp.
Where: TypeAlias = tuple[int, int]  # Device, -1 for the CPU, and stream.
Elements: TypeAlias = tuple[int, int]  # Pointer and type code.
Noise: TypeAlias = tuple[int, int, int, int]  # Seed, subsequence, call, and a device pointer that replaces call.
Grid: TypeAlias = tuple[int, ...]  # The fields of BlockGrid.
ValueRule: TypeAlias = tuple[int, int, bool, float, int, bool]  # The format, its largest value, rounding, saturate.
# Source, codes and grid; the scale rule; the rounding and its noise; the workspace and the history.
Quantize: TypeAlias = tuple[Elements, Elements, Grid, tuple[float, float, bool], int, Noise, int, int]
List: TypeAlias = tuple[int, int]  # The address of records, and their count.
Matrices: TypeAlias = tuple[int, ...]  # The fields of Matrices.
# Its arrays, each operand's rows per scale, its shape, its accumulation and its groups.
Product: TypeAlias = tuple[Sequence[Matrices | None], tuple[int, int], Sequence[int], Sequence[int], Sequence[int]]

LossGradient: TypeAlias = tuple[int, bool, float]  # The fields of LossGradient.
# Those of RowsOp: the function; x, dy and out; rows; columns; NormArguments; CrossEntropyArguments.
Rows: TypeAlias = tuple[int, Sequence[Elements], int, int, tuple[object, ...] | None, tuple[object, ...] | None]

HAS_CUDA: bool
BUILD: dict[str, str | None]  # The compiler, nvcc's version as "cuda", and its architectures.
CENSUS_WORDS: dict[str, int]  # For float32 and float64, with the bins.
TOTAL_WORKSPACE_BYTES: int
QUANTIZE_WORKSPACE_BYTES: int
TILE_ELEMENTS: int
RECORD_BYTES: dict[str, int]  # Of the structures that Python lays out too.

def address(array: Any, /) -> int: ...
def get_num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def cpu_levels() -> list[str]: ...
def get_cpu_level() -> str: ...
def set_cpu_level(name: str, /) -> None: ...
def copy(
    where: Where,
    source: int,
    source_strides: Sequence[int],
    target: int,
    target_strides: Sequence[int],
    shape: Sequence[int],
    item_bytes: int,
    /,
) -> None: ...
def cast(
    where: Where, source: Elements, target: Elements, count: int, rounding: int, saturate: bool, noise: Noise, /
) -> None: ...
def round_to(where: Where, source: Elements, target: int, count: int, to: ValueRule, noise: Noise, /) -> None: ...
def ulp(where: Where, source: Elements, target: int, count: int, exponent_bits: int, mantissa_bits: int, /) -> None: ...
def amax(where: Where, source: Elements, count: int, result: int, /) -> None: ...
def quantize(where: Where, op: Quantize, /) -> None: ...
def quantize_with_transpose(
    where: Where, direct: Quantize, codes: int, grid: Grid, blocks: tuple[int, int], /
) -> None: ...
def close_step(where: Where, history: int, /) -> None: ...
def dequantize(where: Where, codes: Elements, target: Elements, grid: Grid, /) -> None: ...
def rows_workspace_bytes(where: Where, op: Rows, /) -> int: ...
def rows(where: Where, op: Rows, workspace: int, /) -> None: ...
def map(
    where: Where,
    function: int,
    arrays: Sequence[Elements],
    count: int,
    exponent: float,
    reduction: int,
    dloss: LossGradient,
    workspace: int,
    /,
) -> None: ...
def sum_workspace_bytes(outer: int, length: int, inner: int, /) -> int: ...
def sum(
    where: Where,
    source: Elements,
    target: Elements,
    shape: Sequence[int],
    method: int,
    result: int,
    accumulator: ValueRule,
    in_float32: bool,
    noise: Noise,
    workspace: int,
    /,
) -> None: ...
def survey(
    where: Where,
    tensors: List,
    scale: int,
    scaler: tuple[int, int],
    others: int,
    max_norm: float,
    tile_squares: int,
    verdict: int,
    /,
) -> None: ...
def scale_list(where: Where, tensors: List, verdict: int, weight: float, /) -> None: ...
def adamw(where: Where, parameters: List, verdict: int, lr: int, seed: int, coefficients: int, /) -> None: ...
def store_word(where: Where, target: int, word: int, /) -> None: ...
def update_scale(where: Where, state: int, found: int, found_bytes: int, mailbox: int, /) -> None: ...
def scale_loss(where: Where, state: int, losses: int, target: int, count: int, /) -> None: ...
def census(where: Where, source: Elements, count: int, limits: Sequence[int], result: int, /) -> None: ...
def lost_updates(
    where: Where, weights: Elements, updates: Elements, count: int, to: ValueRule, counts: int, /
) -> None: ...
def absolute(where: Where, source: Elements, target: int, count: int, /) -> None: ...
def emulate_matmul(product: Product, gpu: int, start: int, /) -> None: ...
def export_dlpack(
    owner: object,
    pointer: int,
    device: tuple[int, int],
    code_and_bits: tuple[int, int],
    shape: Sequence[int],
    strides: Sequence[int],
    writable: bool,
    versioned: bool,
    /,
) -> object: ...
def import_dlpack(
    capsule: object, /
) -> tuple[object, int, tuple[int, int], tuple[int, int, int], list[int], list[int] | None, bool]: ...

Memory: TypeAlias = tuple[int, int, int]  # A pointer, and the offsets from it that it spans.

class Recording:
    def run(self, call: Callable[[], _R], /) -> _R: ...
    def close(self, where: Where, arguments: Sequence[Memory], allocations: Sequence[Memory], /) -> bool: ...

class Known:
    def __init__(
        self,
        recording: Recording,
        device: int,
        stream: Callable[[int], int],
        is_capturing: Callable[[Where], bool],
        allocators: Sequence[Callable[[], tuple[Any, int]]],
        draw: Callable[[dict[str, Any]], Noise | None] | None,
        written: Sequence[tuple[Callable[[Any], None], int]],
        build: Callable[[tuple[Any, ...], dict[str, Any]], Any],
        /,
    ) -> None: ...

class Repeater:
    def __init__(
        self,
        glances: dict[type, Any],
        containers: dict[type, Any],
        plain: set[type],
        alignment: int,
        holds: Sized,
        release_holds: Callable[[], None],
        /,
    ) -> None: ...
    # A call's key and its arrays, or None if no key can stand for some value, such as a host array.
    def key_of(
        self, function: object, ambient: object, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> tuple[Hashable, list[Any]] | None: ...
    # The call's result; or NotImplemented if it has yet to be recorded, or None if it must simply be made.
    def repeat(
        self,
        store: dict[Hashable, Known],
        function: object,
        ambient: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        /,
    ) -> Any: ...

# The rest exists only where HAS_CUDA is true.
class Allocation:
    def __init__(self, device: int, nbytes: int, contents: int = ..., /) -> None: ...
    @property
    def pointer(self) -> int: ...

class Watch:
    @property
    def done(self) -> bool: ...

def device_count() -> tuple[int, str]: ...
def current_device() -> int: ...
def device_info(device: int, /) -> tuple[str, int, int]: ...
def upload(where: Where, target: int, source: int, nbytes: int, /) -> None: ...
def download(where: Where, target: int, source: int, nbytes: int, /) -> None: ...
def fill_zero(where: Where, target: int, nbytes: int, /) -> None: ...
def synchronize_device(where: Where, /) -> None: ...
def order_streams(earlier: Where, later: int, /) -> None: ...
def is_capturing(where: Where, /) -> bool: ...
def watch(where: Where, /) -> Watch | None: ...
def allocate_mailbox(where: Where, nbytes: int, /) -> int: ...
def take_ticket(where: Where, counter: int, ticket: int, /) -> None: ...
def matmul(where: Where, product: Product, capability: int, /) -> None: ...
def gemm_kernels() -> list[dict[str, Any]]: ...
def gemm_plans(product: Product, capability: int, sms: int, /) -> list[dict[str, Any]]: ...
def gemm_tile(product: Product, capability: int, sms: int, patch: int, rank: int, /) -> dict[str, Any]: ...
def force_gemm_plan(kernel: int | None, cluster: tuple[int, int] = (1, 1), stages: int = 0, band: int = 0) -> None: ...
