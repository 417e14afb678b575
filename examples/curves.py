"""What the two training examples share: a text, and the plot of their loss curves."""

import codecs
import io
from pathlib import Path
from pydoc_data.topics import topics

HELP_TEXT = "a text file; by default, Python's own help"


def read_text(path: Path | None) -> str:
    if path is None:  # Many paragraphs stand under several topics, and would leak into the held-out text.
        return "\n\n".join(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = io.StringIO(data.decode(encoding), newline=None).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text


def plot(curves: dict[str, list[tuple[int, float]]], unit: str, path: Path) -> None:
    """Each curve of steps and losses, and its distance from the first."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    base_name, base = next((name, dict(curve)) for name, curve in curves.items())
    for name, curve in curves.items():
        losses.plot(*zip(*curve, strict=True), label=name)
        gaps.plot(*zip(*((step, 100 * (loss / base[step] - 1)) for step, loss in curve if step in base), strict=True))
    losses.set(xlabel="step", ylabel=f"held-out loss, nats a {unit}")
    gaps.set(xlabel="step", ylabel=f"% above {base_name}")
    losses.legend()
    figure.savefig(path, dpi=120)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
