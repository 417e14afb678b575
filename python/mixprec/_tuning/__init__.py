"""Letting the user's own GPU choose the plans of its GEMMs."""

from contextlib import ContextDecorator

from .. import _native
from .._core.locks import importing

# The cost model's cheapest plans that are tried, and the samples of each candidate in each half of a phase.
TILES, SAMPLES = 6, 7


class autotune(ContextDecorator):
    """A region, or a decorated function, in which products on a GPU try their plans and keep the fastest.

    Put a few warm-up steps inside. A product's first call tries tiles, and a later call tries settings of the best
    tile, each with up to about 600 extra launches on scratch memory. Every plan gives the same bits. The winners are
    saved for this GPU, driver and build, and are used from then on, by every thread and by later processes.

    The region holds for the whole process, so it covers PyTorch's backward pass. Leaving it waits for the trials.
    Nothing is tried on the CPU, during a graph capture, or for a product that has been tuned before.
    """

    def __enter__(self) -> None:
        if _native.HAS_CUDA:
            _native.begin_tuning(TILES, SAMPLES)

    def __exit__(self, *exception: object) -> None:
        if _native.HAS_CUDA and (phases := _native.end_tuning()):
            with importing:
                from . import results

            results.save(phases)
            results.warn_of_wrong_bits(phases)
