"""Fine-tune a Hugging Face causal language model in fp8 or fp4, and plot its loss against bf16's.

finetune.py --recipes blockwise
finetune.py book.txt --model HuggingFaceTB/SmolLM2-135M-Instruct --recipes current delayed
torchrun --nproc-per-node 2 finetune.py --fsdp
"""

import argparse
import importlib
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from curves import HELP_TEXT, plot, positive, read_text

try:
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    import mixprec.torch as mxt

    importlib.import_module("matplotlib")
except ModuleNotFoundError as error:
    sys.exit(f"{error}; pip install 'mixprec[torch,plot]' transformers")

RECIPES = ("bf16", "current", "delayed", "blockwise", "rowwise", "mxfp8", "nvfp4")
REPORTS = 4

log = logging.getLogger(__name__)


def sequences(arguments: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of tokens to train on, and some from all over the text that are held out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(read_text(arguments.text), verbose=False)["input_ids"])
    length, held = arguments.length + 1, arguments.held_out
    if len(tokens) < 2 * held * length:
        raise ValueError(f"the text has {len(tokens)} tokens; pass {2 * held * length} or more, or lower --length")
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[held:], rows[:held]


def prepared_model(recipe: str, device: torch.device, arguments: argparse.Namespace) -> torch.nn.Module:
    """bf16 weights, whose masters the optimiser keeps; FSDP keeps float32 shards itself."""
    dtype = torch.float32 if arguments.fsdp else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    mxt.convert(model, recipe)
    if arguments.fsdp:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
        for module in (*layers, model):
            fully_shard(module, mp_policy=policy)
    elif dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, mxt.allreduce_fp32_hook)
    return model


def loss_of(model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=rows[:, :-1], use_cache=False).logits
    return mxt.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train(recipe: str, data: tuple[Any, Any], device: torch.device, arguments: argparse.Namespace) -> list[Any]:
    """Returns the held-out loss at a few steps."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(arguments.seed)
    model, (rows, held_out), steps = prepared_model(recipe, device, arguments), data, arguments.steps
    optimizer = mxt.AdamW(model.named_parameters(), arguments.lr, (0.9, 0.95), weight_decay=0.0, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), 1 - step / steps)
    )
    order = torch.Generator().manual_seed(arguments.seed)
    needed = steps * ranks * arguments.batch
    order = torch.cat([torch.randperm(len(rows), generator=order) for _ in range(0, needed, len(rows))])
    batches, curve, began = order[:needed].view(steps, ranks, -1)[:, rank], [], time.perf_counter()

    for step in range(steps + 1):
        if step:
            loss = loss_of(model.train(), rows[batches[step - 1]].to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            log.info("%s: step %d/%d  loss %.4f  %.0f s", recipe, step, steps, loss.item(), time.perf_counter() - began)
        if step % -(-steps // REPORTS) == 0 or step == steps:
            with torch.no_grad(), mxt.cached_weights():
                parts = held_out.to(device).split(arguments.batch)
                curve.append(
                    (step, sum(loss_of(model.eval(), part).item() * len(part) for part in parts) / len(held_out))
                )
            log.info("%s: step %d/%d  held-out loss %.4f", recipe, step, steps, curve[-1][1])
    return curve


def report(curves: dict[str, list[Any]], folder: Path) -> None:
    print(f"\n{'held-out loss':<14}{'first':>8}{'last':>8}{'fall':>8}  above bf16")
    for name, ((_, first), *_, (_, last)) in curves.items():
        print(f"{name:<14}{first:>8.4f}{last:>8.4f}{1 - last / first:>8.1%}{last / curves['bf16'][-1][1] - 1:>+12.2%}")
    (folder / "finetune.json").write_text(json.dumps(curves))
    plot(curves, "token", folder / "finetune.png")
    print(f"The curves are in {folder / 'finetune.png'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help=HELP_TEXT)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["blockwise"], help="bf16 always runs first")
    for option, default in {"steps": 40, "batch": 4, "length": 128, "held-out": 24}.items():
        parser.add_argument(f"--{option}", type=positive, default=default)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, shard the model instead of copying it")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for the curves")
    arguments = parser.parse_args()
    is_launched, is_first = "LOCAL_RANK" in os.environ, os.environ.get("RANK", "0") == "0"
    if arguments.fsdp and not is_launched:
        parser.error("--fsdp needs torchrun")

    logging.basicConfig(level=logging.WARNING, format="%(message).200s", stream=sys.stdout)
    for name in (__name__, "mixprec.torch"):
        logging.getLogger(name).setLevel(logging.INFO if is_first else logging.WARNING)
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_launched:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        data = sequences(arguments)
        curves = {name: train(name, data, device, arguments) for name in dict.fromkeys(["bf16", *arguments.recipes])}
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    finally:
        if is_launched:
            dist.destroy_process_group()
    if is_first:
        report(curves, arguments.out)


if __name__ == "__main__":
    main()
