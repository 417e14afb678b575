import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias, TypedDict, TypeGuard, TypeVar

import numpy as np
from typing_extensions import Self

from ._core.arrays import Array, Library, NumPyDType, Shape
from ._core.blocks import Block
from ._core.formats import Format
from ._core.site import CallSite
from ._core.state import DeviceState
from ._ops.quantized import GroupedQuantized, Quantized

_T = TypeVar("_T")

# Pointers and streams are integers.
DeviceStream: TypeAlias = tuple[int, int]  # The device, -1 for the CPU, and the stream.

class _Enum:
    """One whose members Python finds by name."""

    name: str
    value: int
    __members__: ClassVar[dict[str, Self]]

class DType(_Enum): ...
class TensorCoreModel(_Enum): ...

DTYPE_TRAITS: list[tuple[DType, str, int, int, bool]]  # NumPy's name for its storage, and the fields of its Format.
SCALE_BLOCK_K: int
QUANT_FORMATS: dict[str, tuple[str, int, bool, str, bool]]
SCALE_PITCH_MULTIPLE: int
MOST_EARLIER_STEPS: int

def connect(**hooks: object) -> None: ...  # csrc/bindings/hooks.hpp lists them.

# Plain arguments. An operator's own are `object` here, since it checks them.

def is_integer(value: object, /) -> bool: ...
def is_number(value: object, /) -> TypeGuard[float]: ...
def flag(function: str, name: str, value: object, /) -> bool: ...
def integer(function: str, name: str, value: object, low: int, high: int, /) -> int: ...
def number(function: str, name: str, value: object, low: float = ..., high: float = ..., ends: str = "[]") -> float: ...
def choice(function: str, name: str, value: object, choices: dict[str, _T], /) -> _T: ...
def checked_block(function: str, block: object, /) -> Block: ...
def named_type(function: str, name: str, fmt: object, allowed: list[DType], /) -> DType: ...

# Arrays

class View:
    """An array of any library. `owner` keeps the memory alive, strides are in bytes, and the CPU's device is -1."""

    def __init__(
        self,
        library: Library,
        owner: Any,
        pointer: int,
        shape: Shape,
        strides: Shape,
        dtype: NumPyDType,
        device: int,
        writable: bool = True,
    ) -> None: ...
    library: Library
    owner: Any
    pointer: int
    shape: Shape
    strides: Shape
    element_strides: Shape
    dtype: NumPyDType
    device: int
    writable: bool
    stream: DeviceStream  # The library's current one.
    size: int
    span: tuple[int, int]  # The bytes that it touches, as offsets from the pointer.
    is_contiguous: bool
    is_aligned: bool
    is_recorded: bool  # Whether autograd was recording the array when this view was taken.
    def restrided(self, shape: Shape, strides: Shape, offset: int = 0) -> View: ...
    def transposed(self) -> View: ...
    def permuted(self, order: Sequence[int], /) -> View: ...
    def as_numpy(self) -> Array: ...  # On a GPU's memory it serves for index arithmetic, and must never be read.
    def as_array(self) -> Array: ...

def set_own_libraries(numpy: Library, device_array: Library, /) -> None: ...
def view_of(function: str, name: str, array: Array, /) -> View: ...
def numpy_view(array: Array, may_write: bool, /) -> View: ...
def contiguous_strides(shape: Shape, item_bytes: int, /) -> Shape: ...
def dtype_of(function: str, name: str, view: View, /) -> DType: ...
def copy(source: View, target: View, /) -> None: ...
def clone(view: View, shape: Shape, /) -> View: ...
def indexed(view: View, key: object, /) -> View: ...
def reshaped(function: str, view: View, arguments: tuple[object, ...], /) -> View: ...
def moved(view: View, library: Library, device: int, /) -> View: ...  # It is copied only if it must be.
def move_array(function: str, name: str, array: Array, library: Library, device: int, /) -> Array: ...
def next_philox_offset(site: CallSite, counter: int, /) -> View: ...

# Casts and quantisation

Delayed: TypeAlias = tuple[DeviceState, int, int, int]  # With its length, the margin, and how many steps ago.
Words: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]

def cast(
    x: Array, fmt: object, rounding: object, saturate: object, rng: object, out: Array, device: object, /
) -> Array: ...
def round_to(x: Array, fmt: object, rounding: object, saturate: object, rng: object, out: Array, /) -> Array: ...
def ulp(x: Array, fmt: object, out: Array, /) -> Array: ...
def amax(x: Array, out: Array, /) -> Array: ...
def quantize(
    function: str,
    x: Array,
    fmt: object,
    block: object,
    rounding: object,
    rng: object,
    power_of_two: object,
    amax_floor: object,
    out: object,
    device: object,
    delayed: Delayed | None,
    scale_rule: object,
    /,
) -> Quantized: ...
def quantize_with_transpose(
    function: str,
    x: Array,
    fmt: object,
    block: object,
    rounding: object,
    rng: object,
    power_of_two: object,
    amax_floor: object,
    out: object,
    device: object,
    delayed: Delayed | None,
    scale_rule: object,
    /,
) -> tuple[Quantized, Quantized]: ...
def hadamard_transpose(function: str, x: Array, /) -> Array: ...
def quantize_groups(function: str, x: Array, /, *options: object) -> tuple[Quantized, GroupedQuantized]: ...
def dequantize_groups(self: GroupedQuantized, dtype: object, out: Array, /) -> Array: ...
def dequantize(self: Quantized, dtype: object, out: Array, /) -> Array: ...
def tiling(function: str, name: str, shape: Shape, block: Block, /) -> tuple[Shape, tuple[int, int]]: ...
def scheme_block(function: str, scheme: str, block: object, /) -> Block: ...
def assemble(data: Array, scale: Array, block: Block, /) -> Quantized: ...  # From fp8 parts that are known to fit.

class _QuantizedMethods:
    def initialize(self, quantized: Quantized, /, *arguments: object) -> None: ...
    def get_item(self, quantized: Quantized, key: object, /) -> Quantized: ...
    def reshape(self, quantized: Quantized, arguments: tuple[object, ...], /) -> Quantized: ...
    def transposed(self, quantized: Quantized, /) -> Quantized: ...
    def move(self, function: str, name: str, quantized: Quantized, library: Library, device: int, /) -> Quantized: ...
    def shape(self, quantized: Quantized, /) -> Shape: ...
    def spanned_axes(self, block: Block, /) -> int: ...
    def with_parts(self, quantized: Quantized, arrays: Sequence[Array], /) -> Quantized: ...

quantized: _QuantizedMethods

def parts_of(function: str, name: str, quantized: Quantized, /) -> list[View]: ...
def pack_history(amaxes: Words, current: int | None, stale_ratio: float, depth: int, /) -> Words: ...
def unpack_history(words: Words, /) -> tuple[Words, int | None]: ...
def close_step(site: CallSite, history: DeviceState, /) -> None: ...

# Products

def conv2d(x: Array, weight: Array, bias: Array, out: Array, out_dtype: object, /, *options: object) -> Array: ...
def conv2d_backward(dy: Array, x: Array, weight: Array, /, *options: object) -> tuple[Array, Array, Array]: ...
def matmul(
    function: str,
    a: Array,
    b: Array,
    offsets: Array,
    out: Array,
    out_dtype: object,
    bias: Array,
    accumulate: object,
    compute: object,
    promote_every: object,
    split_k: object,
    emulate: object,
    device: object,
    /,
) -> Array: ...

# Softmax, norms, losses and elementwise functions

class NormKind(enum.Enum):
    layer = ...
    rms = ...
    group = ...

def elementwise(function: str, x: Array, p: object, out: Array, out_dtype: object, /) -> Array: ...
def softmax(x: Array, axis: object, out: Array, out_dtype: object, /) -> Array: ...
def softmax_backward(dy: Array, y: Array, axis: object, out: Array, out_dtype: object, /) -> Array: ...
def log_softmax(x: Array, axis: object, out: Array, out_dtype: object, /) -> Array: ...
def log_softmax_backward(dy: Array, y: Array, axis: object, out: Array, out_dtype: object, /) -> Array: ...
def normalize(
    function: str,
    kind: NormKind,
    x: Array,
    groups: object,
    weight: Array,
    bias: Array,
    eps: object,
    out: Array,
    out_dtype: object,
    /,
) -> Array: ...
def normalize_backward(
    function: str,
    kind: NormKind,
    dy: Array,
    x: Array,
    groups: object,
    weight: Array,
    eps: object,
    out: Array,
    out_dtype: object,
    /,
) -> tuple[Array, ...]: ...
def cross_entropy(
    logits: Array, targets: Array, ignore_index: object, reduction: object, out: Array, out_dtype: object, /
) -> Array: ...
def cross_entropy_backward(
    dloss: Array,
    logits: Array,
    targets: Array,
    ignore_index: object,
    reduction: object,
    out: Array,
    out_dtype: object,
    /,
) -> Array: ...
def swiglu(gate: Array, up: Array, out: Array, out_dtype: object, /) -> Array: ...
def swiglu_backward(dy: Array, gate: Array, up: Array, out: object, out_dtype: object, /) -> tuple[Array, Array]: ...
def quantize_swiglu(gate: Array, up: Array, dy: Array, /) -> list[Array]: ...
def mse_loss(x: Array, target: Array, reduction: object, out: Array, out_dtype: object, /) -> Array: ...
def mse_loss_backward(
    dloss: Array, x: Array, target: Array, reduction: object, out: Array, out_dtype: object, /
) -> Array: ...

# Sums and statistics

class Histogram(TypedDict):
    """csrc/ops/stats.hpp describes the fields."""

    reaching: list[int]
    smallest: int
    largest: int
    nonfinite: int
    bins: Array

HistogramInput: TypeAlias = tuple[str, View, list[int], list[int]]  # Its name, the array, the thresholds and the cuts.

def sum(
    function: str,
    x: Array,
    axis: object,
    keepdims: object,
    accumulator: object,
    method: object,
    rounding: object,
    rng: object,
    out: Array,
    /,
) -> Array: ...
def exponent_histograms(inputs: list[HistogramInput], /) -> list[Histogram]: ...
def lost_updates(weights: dict[str, View], updates: dict[str, View] | float, format: Format, /) -> tuple[int, int]: ...
def magnitudes(x: View, /) -> View: ...

class PackedProduct:
    def __init__(
        self,
        scheme: str,
        block: tuple[int, int],
        is_odd: bool,
        library: object,
        exchange_table: object,
        openmp: tuple[int, int] | None,
        /,
    ) -> None: ...
    def multiply(
        self,
        x: Array,
        codes: Array,
        scales: Array,
        tensor_scale: Array | None,
        offsets: Array | None,
        bias: Array | None,
        transposes: bool,
        gives_float32: bool,
        /,
    ) -> Array: ...

class LinearOptions:
    def __init__(
        self,
        input: tuple[DType, Block],
        weight: tuple[DType, Block],
        gradient: tuple[DType, Block],
        emulate: str | None,
        library: object,
        exchange_table: object,
        /,
    ) -> None: ...

def linear_cast(options: LinearOptions, x: Array, transposed: bool, /) -> list[Array]: ...
def linear_forward(
    options: LinearOptions,
    x: Array,
    casts: list[Array] | None,
    weight: Array,
    bias: Array,
    dtype: DType,
    needs_dx: bool,
    needs_dw: bool,
    /,
) -> list[Array]: ...
def linear_backward(
    options: LinearOptions,
    dy: Array,
    casts: list[Array] | None,
    saved: Sequence[Array],
    dx: DType | Array | None,
    dw: DType | Array | None,
    wants_dbias: bool,
    /,
) -> tuple[Array, Array, Array]: ...

# Multi-tensor apply. A GradStats or a ScalerState crosses as a View, whose fields are found by name.

LabelledArrays: TypeAlias = tuple[list[Array], Callable[[int], str]]  # The arrays, and the label for an index.
# With the parameter's number, and the addresses of its step count, its moments, and any master or remainder.
ParameterState: TypeAlias = tuple[AdamSettings, int, list[int]]

MOST_PARAMETERS: int
REMAINDER_FACTOR: float  # A Kahan remainder is multiplied by this before it is checked against its weight.
TENSOR_NUMBERS: int
SKIPS_BEFORE_ALARM: int
OPEN_STEP_FIELDS: dict[str, int]  # The fields of ScalerState that a step fills in, as they are when it begins.

class WeightUpdate(enum.Enum):
    nearest = ...
    master = ...
    stochastic = ...
    kahan = ...

class ScalerAlarm(enum.Enum):
    loss_not_finite = ...
    at_floor = ...
    falling = ...

class ScaleChangeCause(enum.Enum):
    growth = ...
    gradient = ...
    loss = ...

class TensorList:
    site: CallSite
    def can_write_gradients(self, allows_float64: bool) -> bool: ...
    def mark_weights_written(self) -> None: ...

class AdamSettings:
    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        update: WeightUpdate,
        moments: DType,
        lr_address: int = 0,
        beta1_address: int = 0,
        beta2_address: int = 0,
    ) -> None: ...

class ScalerAlarms:
    def poll(self) -> tuple[ScalerAlarm, int, int] | None: ...  # With the step, and the gradient's number or -1.
    def reset(self) -> None: ...

class OptimizerAlarm:
    def poll(self) -> tuple[int, int] | None: ...  # How many gradients were not finite, 0 for all, and the last one.

def gradient_list(function: str, gradients: LabelledArrays, /) -> TensorList: ...
def parameter_list(
    function: str, weights: LabelledArrays, gradients: LabelledArrays, originals: list[View], tie_hint: str, /
) -> TensorList: ...
def unscale_check_norm(
    tensors: TensorList,
    max_norm: float,
    *,
    scale: Array = None,
    scaler: DeviceState | None = None,
    alarm: OptimizerAlarm | None = None,
    first_number: int = 0,
    other_squares: Array = None,
    reads_gradients: bool = True,
) -> View: ...
def grad_stats_field(stats: View, name: str, /) -> View: ...
def clip_grad_norm(gradients: LabelledArrays, max_norm: float, /) -> View: ...
def accumulate(
    totals: LabelledArrays, gradients: LabelledArrays, weight: float, rounding: object, rng: object, /
) -> None: ...
def unscale(gradients: LabelledArrays, scaler: DeviceState, first_number: int, /) -> tuple[list[Array], View]: ...
def check_weights(function: str, weights: LabelledArrays, /) -> None: ...
def adamw(
    lists: list[tuple[TensorList, list[ParameterState], View]],
    seed: int,
    stores_gradients: bool,
    scaler: DeviceState | None,
    alarms: ScalerAlarms | None,
    /,
) -> None: ...
def torch_state_addresses(
    tensors: TensorList, index: int, state: dict[str, Any], dtypes: dict[str, Any], tensor_type: type, /
) -> list[int] | None: ...
def sync_masters(weights: LabelledArrays, originals: list[View], extras: list[View | None], /) -> None: ...
def zeros(site: CallSite, shape: Shape, dtype: DType, /) -> View: ...
def store_word(site: CallSite, target: int, word: int, /) -> None: ...
def new_scaler_state(
    scale: float,
    min_scale: float,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    growth_tracker: int,
) -> Array: ...
def scaler_field(state: View, name: str, /) -> View: ...
def scale_history(state: Array, /) -> list[tuple[int, float, float, ScaleChangeCause, int]]: ...
def scale_loss(loss: Array, scaler: DeviceState, out: Array, /) -> Array: ...
def update_scale(site: CallSite, scaler: DeviceState, alarms: ScalerAlarms, found: bool | View, /) -> None: ...

# For tests and benchmarks

class Accumulation(enum.Enum):
    chained = ...
    promoted = ...
    block_scaled = ...

Product: TypeAlias = tuple[Any, ...]  # The ProductTuple of csrc/bindings/testing.hpp.

def emulate_matmul(product: Product, model: TensorCoreModel, start: int, /) -> None: ...
def k_per_split(k: int, split_k: int, /) -> int: ...
def force_blas_work(most: int, /) -> None: ...
def force_capability(capability: int, /) -> None: ...
def host_copy_count() -> int: ...
def find_overlap(views: list[View], written_count: int, /) -> tuple[tuple[int, int] | None, int]: ...  # With its work.
def launch_counts() -> dict[str, int]: ...
def exchange_interrupt_interval(ns: int, /) -> int: ...

# The build, the CPU's threads, and DLPack

HAS_CUDA: bool
BUILD: dict[str, str | None]  # The compiler, nvcc's version as "cuda", and its architectures.
MOST_THREADS: int
MOVABLE_DTYPES: frozenset[NumPyDType]  # Those that can move between libraries and devices.

def address(array: Any, /) -> int: ...
def get_num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def cpu_isas() -> list[str]: ...
def get_cpu_isa() -> str: ...
def set_cpu_isa(name: str, /) -> None: ...
def export_dlpack(view: View, dtype: NumPyDType, versioned: bool, copied: bool, /) -> object: ...
def export_device_array(
    view: View, stream: object, max_version: object, dl_device: object, copy: object, /
) -> object: ...

DLPACK_CUDA: int

def import_dlpack(producer: object, /) -> View: ...

# The rest exists only where HAS_CUDA is true.
class Allocation:
    def __init__(self, device: int, nbytes: int, contents: int = ..., /) -> None: ...
    @property
    def pointer(self) -> int: ...

class CompletionFlag:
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
def synchronize_device(device: int, /) -> None: ...
def order_streams(earlier: DeviceStream, later: int, /) -> None: ...
def is_capturing(where: DeviceStream, /) -> bool: ...
def deferred_free(where: DeviceStream, memory: object, /) -> CompletionFlag: ...
def free_after(event: Event, memory: object, /) -> None: ...
def count_deferred_frees() -> int: ...
def kept_for_legacy_stream(view: View, /) -> View: ...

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
def gemm_kernels(capability: int | None = None) -> list[dict[str, Any]]: ...
def gemm_plans(product: Product, capability: int, sms: int, /) -> list[dict[str, Any]]: ...
def gemm_tile(product: Product, capability: int, sms: int, cluster_tile: int, rank: int, /) -> dict[str, Any]: ...
def force_widening(tile_m: int = 0, stages: int = 0, panel_bytes: int = 0, teams: int = 0) -> None: ...
def force_gemm_plan(
    kernel: int | None,
    cluster: tuple[int, int] = (1, 1),
    stages: int = 0,
    raster_width: int = 0,
    balanced: bool = False,
) -> None: ...

TUNING_PHASES: int

def begin_tuning(tiles: int, samples: int, /) -> None: ...
def end_tuning() -> list[dict[str, Any]]: ...
def set_tuned_plan(
    device: int,
    problem: str,
    phases: int,
    kernel: str,
    cluster: tuple[int, int],
    stages: int,
    raster_width: int,
    balanced: bool,
) -> None: ...
def clear_tuned_plans() -> None: ...
def tune_with_timer(
    product: Product,
    capability: int,
    sms: int,
    device: int,
    timer: Callable[[dict[str, Any]], float],
    checksum: Callable[[dict[str, Any]], int],
    /,
) -> None: ...
def chosen_gemm_plan(product: Product, capability: int, sms: int, device: int, /) -> dict[str, Any]: ...
