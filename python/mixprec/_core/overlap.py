"""Finding two views that share memory, among many, without comparing every pair.

Views whose spans of addresses lie apart are clear of each other. Views that interleave, as a matrix's columns do, have
spans that lie apart once addresses are taken modulo a stride. Only those that no modulus parts are compared in pairs.
"""

import math
from collections import Counter
from collections.abc import Container, Mapping
from typing import TypeAlias

from .arrays import View

_Span: TypeAlias = tuple[int, int, str]  # Its two ends, and the label of its view.

_FEW = 3
_MOST_MODULI = 4


def find_overlap(views: Mapping[str, View], written: Container[str]) -> tuple[str, str] | None:
    """The labels of two views that share a byte, one of which is written."""
    pending = _clusters(_spans(views))
    while pending:
        cluster = pending.pop()
        if not any(label in written for label in cluster):
            continue
        if len(cluster) > _FEW and (parts := _parted({label: views[label] for label in cluster})) is not None:
            pending += parts
        elif pair := _compare_pairs(views, cluster, written):
            return pair
    return None


def _spans(views: Mapping[str, View]) -> list[_Span]:
    return [
        (view.pointer + view.span[0], view.pointer + view.span[1], label) for label, view in views.items() if view.size
    ]


def _clusters(spans: list[_Span]) -> list[list[str]]:
    """The runs of two or more spans that reach into each other."""
    clusters: list[list[str]] = []
    reach = -1
    for low, high, label in sorted(spans):
        if low >= reach:
            clusters.append([])
        clusters[-1].append(label)
        reach = max(reach, high)
    return [cluster for cluster in clusters if len(cluster) > 1]


def _parted(views: dict[str, View]) -> list[list[str]] | None:
    """Smaller clusters, under the first modulus that gives any."""
    steps = [_steps(view) for view in views.values()]
    common = Counter(step for each in steps for step in each).most_common(_MOST_MODULI)
    shared = math.gcd(*(max(each, default=0) for each in steps))
    for modulus in (0, shared, *(step for step, _ in common)):
        clusters = _clusters(_folded(views, modulus) if modulus else _spans(views))
        if not clusters or len(clusters[0]) < len(views):
            return clusters
    return None


def _steps(view: View) -> list[int]:
    return [abs(stride) for length, stride in zip(view.shape, view.strides, strict=True) if length > 1 and stride]


def _folded(views: dict[str, View], modulus: int) -> list[_Span]:
    """Each view's span modulo `modulus`. An axis whose stride is a multiple adds nothing to it."""
    spans = []
    for label, view in views.items():
        low, width = view.pointer + view.span[0], view.dtype.itemsize
        for length, stride in zip(view.shape, view.strides, strict=True):
            width += abs(stride) * (length - 1) if stride % modulus else 0
        spans.append((low % modulus, width, label))
    # The residues form a circle, which is cut where no span crosses, not even one that wraps around.
    reach = max(low + width for low, width, _ in spans) - modulus
    for cut, cut_width, _ in sorted(spans):
        if cut >= reach:
            return [((low - cut) % modulus, (low - cut) % modulus + width, label) for low, width, label in spans]
        reach = max(reach, cut + cut_width)
    return [(0, modulus, label) for label in views]


def _compare_pairs(views: Mapping[str, View], cluster: list[str], written: Container[str]) -> tuple[str, str] | None:
    targets: list[str] = []
    for index, label in enumerate(cluster):
        for other in cluster[:index] if label in written else targets:
            if views[label].overlaps(views[other]):
                return label, other
        if label in written:
            targets.append(label)
    return None
