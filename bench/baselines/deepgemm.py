"""DeepGEMM's call for a block-scaled fp8 product y = x @ w.T. It compiles a kernel the first time it sees a shape."""

from typing import Any

from mixprec import _native

from ..cases.gemms import KINDS, Arrays, Gemm, Kind
from ..harness import Unsupported, Work, baseline_module


def offers(gemm: Gemm) -> bool:
    """Whether DeepGEMM has a call for this product. Its grouped calls would need every group padded to 128 rows."""
    return KINDS[gemm.kind].has_block_scales and not gemm.groups and gemm.batch == 1


def require_supported(gemm: Gemm, capability: int) -> None:
    if not hasattr(baseline_module("deep_gemm"), "fp8_gemm_nt"):
        raise Unsupported("it has no fp8_gemm_nt; install version 2 or later")
    if _native.arch_of(capability).name != "hopper":
        raise Unsupported("it takes float32 scales only on Hopper")
    if gemm.n % 8 or gemm.k % 16:
        raise Unsupported("it needs rows whose bytes are a multiple of 16")


def call(kind: Kind, arrays: Arrays) -> Work:
    """DeepGEMM takes our 1x128 scales in their own layout, but needs the 128x128 scales without padding."""
    product, (x, w, y, _, _) = baseline_module("deep_gemm").fp8_gemm_nt, arrays
    w_scale = w.scale.contiguous() if w.block[0] > 1 else w.scale
    options = {"c": y if kind.accumulate else None, "recipe": (1, *w.block)}

    def run() -> Any:
        product((x.data, x.scale), (w.data, w_scale), y, **options)
        return y

    return run
