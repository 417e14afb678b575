"""Quantise a Hugging Face language model's weights, and compare its memory, speed and perplexity with the original's.

generate.py --formats e4m3 nvfp4
generate.py book.txt --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Name three rivers."
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from curves import HELP_TEXT, positive, read_text

try:
    import torch
    import transformers

    import mixprec.torch as mxt
except ModuleNotFoundError as error:
    sys.exit(f"{error}; pip install 'mixprec[torch]' transformers")

PLAIN = {"float32": torch.float32, "bf16": torch.bfloat16}
FORMATS = ("e4m3", "mxfp8", "int8", "nvfp4", "mxfp4", "int4")


def loaded(name: str, arguments: argparse.Namespace) -> Any:
    """What is not packed, such as the embeddings and the activations, is bf16."""
    dtype = PLAIN.get(name, torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, use_kernels=False)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    return model if name in PLAIN else mxt.quantize_weights(model, name)


def passages(tokenizer: Any, arguments: argparse.Namespace) -> torch.Tensor:
    """Rows of tokens from all over the text."""
    tokens, length = (
        torch.tensor(tokenizer(read_text(arguments.text), verbose=False)["input_ids"]),
        arguments.length + 1,
    )
    if len(tokens) < length:
        raise ValueError(f"the text has {len(tokens)} tokens; pass {length} or more, or lower --length")
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[:: max(1, len(rows) // arguments.passages)][: arguments.passages]


def perplexity(model: Any, rows: torch.Tensor) -> float:
    losses = [mxt.cross_entropy(model(row[None, :-1]).logits[0], row[1:]).item() for row in rows.to(model.device)]
    return math.exp(statistics.mean(losses))


def generated(model: Any, prompt: Any, count: int) -> tuple[list[int], float]:
    """Greedy tokens, and how many came each second, counting the time that the prompt takes."""
    began = time.perf_counter()
    output = model.generate(**prompt.to(model.device), do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return output[0, -count:].tolist(), count / (time.perf_counter() - began)


def compare(arguments: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = passages(tokenizer, arguments)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": arguments.prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        prompt = tokenizer(arguments.prompt, return_tensors="pt")

    figures = {}
    for name in dict.fromkeys([*PLAIN, *arguments.formats]):
        model = loaded(name, arguments)
        generated(model, prompt, 2)  # The first call also pages the weights in.
        runs = [generated(model, prompt, arguments.tokens) for _ in range(arguments.rounds)]
        print(f"{name}: {tokenizer.decode(runs[0][0])!r}", flush=True)
        size = sum(parameter.nbytes for parameter in model.parameters())
        figures[name] = size, statistics.median(speed for _, speed in runs), perplexity(model, rows)
        del model

    place = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(f"\nOn {place}. The last figure of each pair is against float32's.")
    print(f"{'weights':<8}{'MB':>8}{'tokens a second':>18}{'perplexity':>19}")
    _, plain_speed, plain_value = figures["float32"]
    for name, (size, speed, value) in figures.items():
        gain, rise = speed / plain_speed, value / plain_value - 1
        print(f"{name:<8}{size / 1e6:>8.1f}{speed:>11.1f}{gain:>6.2f}x{value:>11.3f}{rise:>+8.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help=f"for the perplexity: {HELP_TEXT}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="float32 and bf16 always run")
    parser.add_argument("--prompt", default="Explain why the sky is blue.")
    for option, default, meaning in [
        ("tokens", 64, "how many to generate"),
        ("rounds", 3, "how often to generate them"),
        ("passages", 16, "how many pieces of the text to score"),
        ("length", 256, "the tokens in each piece"),
    ]:
        parser.add_argument(f"--{option}", type=positive, default=default, help=meaning)
    arguments = parser.parse_args()
    if not arguments.prompt:
        parser.error("--prompt is empty")
    transformers.logging.disable_progress_bar()
    try:
        with torch.inference_mode():
            compare(arguments)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
