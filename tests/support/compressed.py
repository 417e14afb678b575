"""Model folders through transformers and compressed-tensors."""

import numpy as np
import pytest

from support.cli_tools import BF16

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")


def in_numpy(tensor):
    tensor = tensor.detach()
    return tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else np.asarray(tensor)


def widened(kind, folder, at_load):
    """The model after a forward pass, which is where compressed-tensors widens weights unless `at_load` is set."""
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if at_load else {}
    model, problems = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(problems.values())
    tokens = torch.arange(4)[None]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        model(tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    return model
