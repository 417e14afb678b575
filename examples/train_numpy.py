"""Train one small language model in several precisions, with no framework, and plot the curves together.

train_numpy.py                                  # on the text of Python's own help
train_numpy.py book.txt --cupy
train_numpy.py --modes bf16-no-master fp16-no-scaling

Each run is saved as it goes. The same command takes it up again, and gives the bits of an unbroken run.
"""

import argparse
import hashlib
import importlib
import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mixprec as mxp
from byte_model import CONTEXT, Model, initial_weights
from curves import HELP_TEXT, plot, positive, read_text


class Mode(NamedTuple):
    fmt: str
    fp8: bool = False
    scales_loss: bool = False
    update: str = "master"


MODES = {
    "fp32": Mode("fp32"),
    "bf16": Mode("bf16"),
    "fp16": Mode("fp16", scales_loss=True),
    "fp8": Mode("bf16", fp8=True),
    "bf16-no-master": Mode("bf16", update="nearest"),
    "fp16-no-scaling": Mode("fp16"),
}
SETTINGS = ("steps", "batch", "width", "blocks", "lr", "seed", "cupy")
HELD_OUT_BATCHES, REPORTS, FEWEST_BYTES = 32, 20, 1000


class Text:
    """Its bytes in UTF-8. The last tenth is held out."""

    def __init__(self, path: Path | None, xp: Any) -> None:
        data = read_text(path).encode()
        if len(data) < FEWEST_BYTES:
            raise ValueError(f"{path} has {len(data)} bytes; name a text of {FEWEST_BYTES} or more")
        self.bytes, self.digest, self.xp = np.frombuffer(data, np.uint8), hashlib.sha256(data).hexdigest(), xp
        self.split = len(data) * 9 // 10

    def unigram_entropy(self) -> float:
        shares = np.unique(self.bytes, return_counts=True)[1] / len(self.bytes)
        return float(-np.sum(shares * np.log(shares)))

    def batch(self, size: int, seed: list[int], held_out: bool = False) -> tuple[Any, Any]:
        part = self.bytes[self.split :] if held_out else self.bytes[: self.split]
        starts = np.random.default_rng(seed).integers(0, len(part) - CONTEXT, size)
        windows = part[starts[:, None] + np.arange(CONTEXT + 1)].astype(np.int32)
        return self.xp.asarray(windows[:, :-1]), self.xp.asarray(windows[:, -1])


def train(name: str, text: Text, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the state at the last step taken."""
    mode, path, xp = MODES[name], arguments.out / f"{name}.safetensors", text.xp
    settings = {key: getattr(arguments, key) for key in SETTINGS} | {"text": text.digest}
    start = initial_weights(arguments.width, arguments.blocks, arguments.seed)
    state: dict[str, Any] = {
        "weights": {key: mxp.cast(w, mode.fmt) for key, w in start.items()},
        "step": 0,
        "curve": [],
    }
    if path.exists():
        state = mxp.load(path)
        if state.get("settings") != settings:
            raise ValueError(f"{path} is from a run with other settings or text; delete it, or pass another --out")
        print(f"{name}: resuming after step {state['step']}")

    weights = mxp.asarray(state["weights"], like=xp.empty(0))
    model, decays = Model(weights, mode.fmt, mode.fp8, xp), {key: 0.1 * (w.ndim > 1) for key, w in weights.items()}
    optimizer = mxp.AdamW(weights, betas=(0.9, 0.95), weight_decay=decays, update=mode.update, max_grad_norm=1.0)
    scaler = mxp.LossScaler(growth_interval=200) if mode.scales_loss else None
    if state["step"]:
        optimizer.load_state_dict(state["optimizer"])
        if scaler:
            scaler.load_state_dict(state["scaler"])

    began, last = time.perf_counter(), min(arguments.stop_after or arguments.steps, arguments.steps)
    for step in range(state["step"] + 1, last + 1):
        progress = step / arguments.steps
        optimizer.lr = arguments.lr * min(progress / 0.05, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / arguments.steps))
        loss, gradients = model.loss(*text.batch(arguments.batch, [arguments.seed, step]))
        if scaler:
            scaler.scale_loss(loss)  # So that it can tell an overflow in the forward pass from its own.
        optimizer.step(gradients(scaler.scale_array if scaler else 1.0), scaler)

        if reports := step % math.ceil(arguments.steps / REPORTS) == 0 or step == arguments.steps:
            batches = (text.batch(arguments.batch, [index], True) for index in range(HELD_OUT_BATCHES))
            held_out = float(np.mean([float(model.loss(*batch)[0]) for batch in batches]))
            state["curve"].append((step, held_out))
            notes = (f"loss scale {scaler.get_scale():g}  " if scaler else "") + f"{time.perf_counter() - began:.0f} s"
            print(f"{name}: step {step}/{arguments.steps}  held-out loss {held_out:.4f}  {notes}", flush=True)
        if reports or step == last:
            state |= {"settings": settings, "step": step, "weights": weights, "optimizer": optimizer.state_dict()}
            state |= {"scaler": scaler and scaler.state_dict(), "skipped": step - state["optimizer"]["step"]}
            mxp.save(path, state)
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help=HELP_TEXT)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[:4])
    parser.add_argument("--cupy", action="store_true", help="train on the GPU")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for checkpoints and the plot")
    for option, default in {"steps": 1000, "batch": 256, "width": 256, "blocks": 2}.items():
        parser.add_argument(f"--{option}", type=positive, default=default)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stop-after", type=positive, metavar="STEP", help="save and stop there")
    arguments = parser.parse_args()
    if arguments.width % CONTEXT:
        parser.error(f"--width must be a multiple of {CONTEXT}")

    try:
        importlib.import_module("matplotlib")  # Better missed now than after the training.
        if arguments.cupy and not mxp.cuda_available():
            raise ValueError("--cupy needs a GPU, and mixprec finds none")
        text = Text(arguments.text, importlib.import_module("cupy") if arguments.cupy else np)
        arguments.out.mkdir(parents=True, exist_ok=True)
        print(f"{len(text.bytes)} bytes of text, with a unigram entropy of {text.unigram_entropy():.4f} nats a byte")
        states = {name: train(name, text, arguments) for name in arguments.modes}
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; install mixprec's extra {'cuda12 or cuda13' if error.name == 'cupy' else 'plot'}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes from the last report.")

    if curves := {name: state["curve"] for name, state in states.items() if state["curve"]}:
        base_name, base = next((name, curve[-1][1]) for name, curve in curves.items())
        print(f"\n{'':<16}held-out loss  above {base_name:<8}skipped steps")
        for name, (*_, (_, loss)) in curves.items():
            print(f"{name:<16}{loss:>13.4f}{loss / base - 1:>+12.2%}{states[name]['skipped']:>17}")
        plot(curves, "byte", arguments.out / "losses.png")
        print(f"The curves are in {arguments.out / 'losses.png'}")


if __name__ == "__main__":
    main()
