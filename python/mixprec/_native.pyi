from collections.abc import Callable, Hashable, Sequence, Sized
from typing import Any, TypeAlias, TypeVar

_R = TypeVar("_R")

# Pointers and streams are integers. Nothing is checked: see csrc/ops/params/cast_quantize.hpp.
DeviceStream: TypeAlias = tuple[int, int]  # Device, -1 for the CPU, and stream.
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
HISTOGRAM_WORDS: dict[str, int]  # For float32 and float64, with the bins.
TOTAL_WORKSPACE_BYTES: int
QUANTIZE_WORKSPACE_BYTES: int
TILE_ELEMENTS: int
MOST_THREADS: int
RECORD_BYTES: dict[str, int]  # Of the structures that Python lays out too.

def address(array: Any, /) -> int: ...
def get_num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def exchange_interrupt_interval(ns: int, /) -> int: ...
def cpu_isas() -> list[str]: ...
def get_cpu_isa() -> str: ...
def set_cpu_isa(name: str, /) -> None: ...
def copy(
    where: DeviceStream,
    source: int,
    source_strides: Sequence[int],
    target: int,
    target_strides: Sequence[int],
    shape: Sequence[int],
    item_bytes: int,
    /,
) -> None: ...

deliver = copy  # An interrupt waits for its end.

def cast(
    where: DeviceStream, source: Elements, target: Elements, count: int, rounding: int, saturate: bool, noise: Noise, /
) -> None: ...
def round_to(
    where: DeviceStream, source: Elements, target: int, count: int, to: ValueRule, noise: Noise, /
) -> None: ...
def ulp(
    where: DeviceStream, source: Elements, target: int, count: int, exponent_bits: int, mantissa_bits: int, /
) -> None: ...
def amax(where: DeviceStream, source: Elements, count: int, result: int, /) -> None: ...
def quantize(where: DeviceStream, op: Quantize, /) -> None: ...
def quantize_with_transpose(
    where: DeviceStream, direct: Quantize, codes: int, grid: Grid, blocks: tuple[int, int], /
) -> None: ...
def close_step(where: DeviceStream, history: int, /) -> None: ...
def dequantize(where: DeviceStream, codes: Elements, target: Elements, grid: Grid, /) -> None: ...
def rowwise_workspace_bytes(where: DeviceStream, op: Rows, /) -> int: ...
def rowwise(where: DeviceStream, op: Rows, workspace: int, /) -> None: ...
def elementwise(
    where: DeviceStream,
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
    where: DeviceStream,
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
def unscale_check_norm(
    where: DeviceStream,
    tensors: List,
    scale: int,
    listeners: tuple[int, int, int],
    others: int,
    max_norm: float,
    tile_squares: int,
    verdict: int,
    /,
) -> None: ...
def multi_tensor_scale(where: DeviceStream, tensors: List, verdict: int, weight: float, /) -> None: ...
def adamw(
    where: DeviceStream, parameters: List, verdict: int, seed: int, stores_gradients: bool, coefficients: int, /
) -> None: ...
def store_word(where: DeviceStream, target: int, word: int, /) -> None: ...
def update_scale(where: DeviceStream, state: int, found: int, found_bytes: int, mailbox: int, /) -> None: ...
def scale_loss(where: DeviceStream, state: int, losses: int, target: int, count: int, /) -> None: ...
def exponent_histogram(
    where: DeviceStream, source: Elements, count: int, limits: Sequence[int], result: int, /
) -> None: ...
def lost_updates(
    where: DeviceStream, weights: Elements, updates: Elements, count: int, to: ValueRule, counts: int, /
) -> None: ...
def elementwise_abs(where: DeviceStream, source: Elements, target: int, count: int, /) -> None: ...
def emulate_matmul(product: Product, gpu: int, start: int, /) -> None: ...
def export_dlpack(
    owner: object,
    pointer: int,
    device: tuple[int, int],
    code_and_bits: tuple[int, int],
    shape: Sequence[int],
    strides: Sequence[int],
    writable: bool,
    copied: bool,
    versioned: bool,
    /,
) -> object: ...
def import_dlpack(
    capsule: object, /
) -> tuple[object, int, tuple[int, int], tuple[int, int, int], list[int], list[int] | None, bool]: ...

Memory: TypeAlias = tuple[int, int, int]  # A pointer, and the offsets from it that it spans.

class Recording:
    def run(self, call: Callable[[], _R], /) -> _R: ...
    def close(self, where: DeviceStream, arguments: Sequence[Memory], allocations: Sequence[Memory], /) -> bool: ...

class Known:
    def __init__(
        self,
        recording: Recording,
        device: int,
        stream: Callable[[int], int],
        is_capturing: Callable[[DeviceStream], bool],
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

class Event:
    def __init__(self, device: int, /) -> None: ...
    def record(self, where: DeviceStream, /) -> None: ...
    def block(self, where: DeviceStream, /) -> None: ...
    @property
    def done(self) -> bool: ...

def driver_version() -> int: ...
def device_count() -> tuple[int, str]: ...
def current_device() -> int: ...
def device_of(address: int, /) -> int | None: ...
def device_info(device: int, /) -> tuple[str, int, int]: ...
def upload(where: DeviceStream, target: int, source: int, nbytes: int, /) -> None: ...
def download(where: DeviceStream, target: int, source: int, nbytes: int, /) -> None: ...
def copy_from_peer(where: DeviceStream, target: int, source: int, source_device: int, nbytes: int, /) -> None: ...
def fill_zero(where: DeviceStream, target: int, nbytes: int, /) -> None: ...
def synchronize_device(where: DeviceStream, /) -> None: ...
def order_streams(earlier: DeviceStream, later: int, /) -> None: ...
def is_capturing(where: DeviceStream, /) -> bool: ...
def watch(where: DeviceStream, /) -> Watch | None: ...
def allocate_pinned(where: DeviceStream, nbytes: int, /) -> int: ...
def next_philox_offset(where: DeviceStream, counter: int, ticket: int, /) -> None: ...
def matmul(where: DeviceStream, product: Product, capability: int, /) -> None: ...

class ArchSpec:
    name: str
    code: int
    has_fp8_mma: bool
    has_tma: bool
    has_clusters: bool
    has_pdl: bool
    is_portable: bool
    gemm_family: str
    mma_instruction: str

ARCH_SPECS: tuple[ArchSpec, ...]

def arch_of(capability: int, /) -> ArchSpec: ...
def gemm_kernels() -> list[dict[str, Any]]: ...
def gemm_plans(product: Product, capability: int, sms: int, /) -> list[dict[str, Any]]: ...
def gemm_tile(product: Product, capability: int, sms: int, cluster_tile: int, rank: int, /) -> dict[str, Any]: ...
def force_gemm_plan(
    kernel: int | None, cluster: tuple[int, int] = (1, 1), stages: int = 0, raster_width: int = 0
) -> None: ...
