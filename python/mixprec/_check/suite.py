"""Every check of a GPU, or of the CPU."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from .. import _native
from .._core.device import CPU
from .._ops.tensor_core_models import model_of
from . import bitwise, convolutions, gemms
from .cases import Case, Check, Processor
from .operation import OperationCase
from .product import Product
from .rowwise import FP32_OPS

_GROUPS = {
    "casts": bitwise.CASTS,
    "quantisation": bitwise.QUANTIZATION,
    "sums": bitwise.SUMS,
    "fp32 ops": FP32_OPS,
    "training": bitwise.TRAINING,
    "diagnosis": bitwise.DIAGNOSIS,
}
_CPU_SMS = 16  # The CPU gets the shapes of a GPU this large, which are enough to share among its threads.


def checks_for(device: int, quick: bool) -> list[Check]:
    return list(_cpu_checks(quick) if device == CPU else _gpu_checks(device, quick))


def _gpu_checks(device: int, quick: bool) -> Iterator[Check]:
    processor, sms, model = Processor(device), _native.device_info(device)[2], model_of(device)

    def products(
        group: str, name: str, cases: Callable[[bool, bool], Iterable[Product | convolutions.Convolution]]
    ) -> Check:
        modelled = [] if model is None else [replace(case, model=model) for case in cases(quick, False)]
        return _check(group, name, processor, cases(quick, True), modelled)

    for name, kernel in gemms.kernels_of(device).items():
        yield products(f"GEMM kernels, {kernel['accum_mode']}", name, partial(gemms.kernel_cases, kernel, sms))
    yield products("planned products", "matmul", partial(gemms.planned_cases, sms))
    yield products("planned products", "quantised-weights", partial(gemms.widening_cases, sms))
    yield products("planned products", "conv2d", partial(convolutions.cases, device, sms))
    yield from _operation_checks(processor, sms, quick)


def _cpu_checks(quick: bool) -> Iterator[Check]:
    """The baseline ISA is the reference for the others, so it can only be checked for exactness on integers."""
    baseline, *others = _native.cpu_isas()
    exact, modelled = (list(gemms.emulated_cases(quick, integers)) for integers in (True, False))
    yield _check("emulated products", "matmul", Processor(CPU, baseline), exact)
    for isa in others:
        yield _check("emulated products", "matmul", Processor(CPU, isa), exact, modelled)
        yield from _operation_checks(Processor(CPU, isa), _CPU_SMS, quick)


def _operation_checks(processor: Processor, sms: int, quick: bool) -> Iterator[Check]:
    for group, operations in _GROUPS.items():
        for name, (setup, shapes, variants) in operations.items():
            cases = [
                OperationCase(shape, setup, fmt, options, processor.device == CPU)
                for shape in shapes(sms)[: 1 if quick else None]
                for fmt, options in variants
            ]
            yield _check(group, name, processor, cases)


def _check(group: str, name: str, processor: Processor, *passes: Iterable[Case]) -> Check:
    """Each pass runs its smallest case first.

    Every case has data of its own, so memory that still holds an earlier result never looks right.
    """
    name = name if processor.isa is None else f"{processor.isa}-{name}"
    cases = [case for each in passes for case in sorted(each, key=lambda case: math.prod(case.shape))]
    first_seed = zlib.crc32(name.encode())
    return Check(group, name, processor, [replace(case, seed=first_seed + i) for i, case in enumerate(cases)])
