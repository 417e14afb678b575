"""Time and peak memory of the `mixprec` command, and what `quantize` does to a language model's perplexity.

command.py MODEL_FOLDER --perplexity    a real model; --perplexity needs transformers and accelerate
command.py --made-up 2.7                a made-up model of about this many GB
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

WIDTH, SHARD_BYTES, PAGE_TOKENS = 2048, 2**28, 1024


def make_up(folder: Path, gigabytes: float) -> None:
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32).astype(ml_dtypes.bfloat16)
    count, homes = max(1, round(gigabytes * 1e9 / SHARD_BYTES)), dict[str, str]()
    folder.mkdir()
    for shard in range(count):
        file = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        names = [f"model.layers.{shard}.proj_{index}.weight" for index in range(SHARD_BYTES // weight.nbytes)]
        save_file(dict.fromkeys(names, weight), folder / file)
        homes |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text("{}")


def measure(command: str, *paths: Path) -> None:
    arguments, start = [sys.executable, "-m", "mixprec", command, *map(str, paths)], time.perf_counter()
    silence = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, arguments, os.environ, file_actions=silence), 0)
    if status:
        sys.exit(f"{command} failed")
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{command:<10}  {seconds:5.1f} s  {cpu_seconds:5.1f} s of CPU  peak {usage.ru_maxrss * 1024 / 1e6:4.0f} MB")


def perplexity(folder: Path) -> float:
    """In float32, on the start of Python's help for the `for`, `while` and `try` statements."""
    import torch
    import transformers

    text = "\n".join(topics[topic] for topic in ("for", "while", "try"))
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"][:, :PAGE_TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return math.exp(model(tokens, labels=tokens).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("model", nargs="?", type=Path)
    choice.add_argument("--made-up", type=float, metavar="GB")
    parser.add_argument("--perplexity", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, fp8 = arguments.model or Path(scratch, "model"), Path(scratch, "fp8")
        if not arguments.model:
            make_up(model, arguments.made_up)
        sizes = [file.stat().st_size / 1e6 for file in model.glob("*.safetensors")]
        print(f"{sum(sizes):.0f} MB of tensors; the largest shard has {max(sizes, default=0):.0f} MB")
        # A child's peak starts from this process's size, so PyTorch is imported only afterwards.
        measure("quantize", model, fp8)
        measure("dequantize", fp8, Path(scratch, "back"))
        measure("inspect", model)
        if arguments.perplexity:
            print(f"perplexity {perplexity(model):.3f} before, {perplexity(fp8):.3f} after")


if __name__ == "__main__":
    main()
