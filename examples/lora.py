"""Train LoRA adapters on a Hugging Face model whose weights stay packed, and compare that with a bf16 base.

lora.py --formats nvfp4
lora.py book.txt --model HuggingFaceTB/SmolLM2-135M-Instruct --formats e4m3 int4
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from curves import HELP_TEXT, positive
from finetune import loss_of, sequences
from generate import FORMATS, loaded

try:
    import peft
    import torch
except ModuleNotFoundError as error:
    sys.exit(f"{error}; pip install peft")


def train(name: str, rows: Any, held_out: Any, arguments: argparse.Namespace) -> tuple[float, float]:
    """The held-out loss before and after."""
    torch.manual_seed(0)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=arguments.rank)
    model, steps = peft.get_peft_model(loaded(name, arguments), adapters), arguments.steps
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], arguments.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    def held_out_loss() -> float:
        with torch.no_grad():
            return float(sum(loss_of(model.eval(), row[None].to(model.device)) for row in held_out) / len(held_out))

    before = held_out_loss()
    for step, batch in enumerate((torch.arange(steps * arguments.batch) % len(rows)).view(steps, -1), 1):
        loss = loss_of(model.train(), rows[batch].to(model.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"{name}: step {step}/{steps}  loss {loss.item():.4f}", flush=True)
    return before, held_out_loss()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help=HELP_TEXT)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["nvfp4"], help="bf16 always runs first")
    for option, default in {"steps": 40, "batch": 4, "length": 128, "held-out": 24, "rank": 8}.items():
        parser.add_argument(f"--{option}", type=positive, default=default)
    parser.add_argument("--lr", type=float, default=2e-3)
    arguments = parser.parse_args()
    try:
        rows, held_out = sequences(arguments)
        losses = {name: train(name, rows, held_out, arguments) for name in dict.fromkeys(["bf16", *arguments.formats])}
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(f"\n{'held-out loss':<14}{'first':>8}{'last':>8}{'fall':>8}")
    for name, (first, last) in losses.items():
        print(f"{name:<14}{first:>8.4f}{last:>8.4f}{first - last:>8.4f}")


if __name__ == "__main__":
    main()
