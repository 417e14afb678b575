"""Two uses of bf16 outside neural networks: a time step that does not stall, and a solve to float32's accuracy.

science.py                  # on NumPy
science.py --cupy           # on a GPU
"""

import argparse
import importlib
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import mixprec as mxp
from curves import positive

Array = Any
DIFFUSION = 0.2  # The diffusivity times the time step, over the spacing squared. Above 0.25 the step is unstable.
SAMPLES, INVERSE_STEPS, REFINEMENTS = 50, 8, 6


def laplacian(u: Array, xp: Any) -> Array:
    """On a plate whose edges wrap around."""
    return sum(xp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u


def diffuse(start: Array, steps: int, rounding: str | None, xp: Any) -> Array:
    """The plate at even intervals, on the host. Its state is bf16 if `rounding` is given, and else float32."""
    u = mxp.cast(xp.asarray(start), "bf16" if rounding else "fp32")
    rng = mxp.Generator(0) if rounding == "stochastic" else None
    plates, sampled = [start], set(np.linspace(0, steps, SAMPLES + 1).astype(int))
    for step in range(1, steps + 1):
        mxp.accumulate(u, laplacian(mxp.cast(u, "fp32"), xp), DIFFUSION, rounding=rounding, rng=rng)
        if step in sampled:
            plates.append(mxp.to_host(mxp.cast(u, "fp32")))
    return np.stack(plates)


def heat(side: int, steps: int, xp: Any) -> dict[str, Array]:
    """A warm spot on a plate at a temperature of 1."""
    x = np.linspace(-1, 1, side, endpoint=False)
    start = mxp.round_to(np.float32(1 + 0.9 * np.exp(-8 * (x[:, None] ** 2 + x**2))), "bf16")
    roundings = {"float32": None, "bf16, to nearest": "nearest", "bf16, stochastic": "stochastic"}
    return {name: diffuse(start, steps, rounding, xp) for name, rounding in roundings.items()}


def rough_inverse(a: Array, xp: Any) -> Array:
    """Newton-Schulz iteration in bf16, for a positive definite matrix. Nearly all the solve's arithmetic is here."""
    identity, a16 = xp.eye(len(a), dtype=np.float32), mxp.cast(a, "bf16")
    inverse = mxp.cast(identity / abs(a).sum(1).max(), "bf16")
    for _ in range(INVERSE_STEPS):
        inverse = mxp.matmul(inverse, mxp.cast(2 * identity - mxp.matmul(a16, inverse, out_dtype="fp32"), "bf16"))
    return inverse


def refine(a: Array, b: Array, inverse: Array, compute: str, xp: Any) -> Array:
    """Each estimate of the x in a @ x = b, on the host. `compute` is the precision of the residual's product."""
    x, estimates = xp.zeros_like(b), []
    for _ in range(REFINEMENTS):
        residual = b - mxp.matmul(a, x, compute=compute)
        mxp.matmul(inverse, residual, compute="bf16", out=x, accumulate=True)
        estimates.append(np.array(mxp.to_host(x)))
    return np.stack(estimates)


def solve(size: int, xp: Any) -> dict[str, Array]:
    """The error after each refinement, for a ridge regression's matrix and 16 right-hand sides."""
    rng = np.random.default_rng(0)
    features, b = rng.standard_normal((size, size), np.float32), rng.standard_normal((size, 16), np.float32)
    a = np.eye(size, dtype=np.float32) + features @ features.T / size
    exact = np.linalg.solve(a.astype(np.float64), b)
    a, b = xp.asarray(a), xp.asarray(b)
    inverse = rough_inverse(a, xp)
    misses = {
        f"{compute} residuals": refine(a, b, inverse, compute, xp) - exact for compute in ("bf16", "tf32", "fp32")
    }
    return {name: np.linalg.norm(miss, axis=(1, 2)) / np.linalg.norm(exact) for name, miss in misses.items()}


def draw(plates: dict[str, Array], steps: int, errors: dict[str, Array]) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    cooling, profile, refinement = figure.subplots(1, 3)
    start = plates["float32"][0]
    profile.plot(start[len(start) // 2], color="0.85", linewidth=6, label="at the start")
    styles: list[dict[str, Any]] = [{"color": "lightskyblue", "linewidth": 6}, {"color": "C1"}, {"color": "black"}]
    for (name, history), style in zip(plates.items(), styles, strict=True):
        middle = history[:, len(start) // 2]
        cooling.plot(np.linspace(0, steps, len(middle)), middle[:, len(start) // 2], label=name, **style)
        profile.plot(middle[-1], **style)
    cooling.set(title="Heat equation: the plate's centre", xlabel="steps", ylabel="temperature")
    profile.set(title=f"Its middle row after {steps} steps", xlabel="cell", ylabel="temperature")
    for (name, error), colour in zip(errors.items(), ("C3", "C4", "C5"), strict=True):
        refinement.semilogy(range(1, len(error) + 1), error, "o-", color=colour, label=name)
    refinement.set(title="A solve from a bf16 inverse", xlabel="refinements", ylabel="relative error")
    profile.set_ylim(top=2.05)
    cooling.legend(loc="center right")
    profile.legend(loc="upper left")
    refinement.legend(loc="center right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cupy", action="store_true", help="run on the GPU")
    parser.add_argument("--side", type=positive, default=128, help="the plate's cells each way")
    parser.add_argument("--steps", type=positive, default=2000, help="the plate's time steps")
    parser.add_argument("--size", type=positive, default=512, help="the unknowns of the linear system")
    parser.add_argument("--out", type=Path, default=Path("science.png"), help="the picture to write")
    options = parser.parse_args()
    if options.cupy and not mxp.cuda_available():
        parser.error("--cupy needs a GPU; `mixprec info` says why there is none")
    xp = importlib.import_module("cupy" if options.cupy else "numpy")

    plates = heat(options.side, options.steps, xp)
    print(f"The plate after {options.steps} steps:")
    for name, history in plates.items():
        miss = np.sqrt(np.mean((history[-1] - plates["float32"][-1]) ** 2))
        print(f"  {name:<18} warmest {history[-1].max():.3f}, RMS distance from float32 {miss:.4f}")
    errors = solve(options.size, xp)
    print(f"The solve's relative error after {REFINEMENTS} refinements:")
    for name, error in errors.items():
        print(f"  {name:<18} {error[-1]:.1e}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    draw(plates, options.steps, errors).savefig(options.out, dpi=100)
    print(f"The picture is in {options.out}")


if __name__ == "__main__":
    main()
