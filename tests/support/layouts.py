"""One weight in each published layout, made from random codes by the layout's description, with NumPy alone."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.cli_tools import BF16, E4M3

E8M0 = ml_dtypes.float8_e8m0fnu
MODULE, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts.down_proj"
WEIGHT = f"{MODULE}.weight"
ROWS, COLUMNS = 136, 192
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Example(NamedTuple):
    config: dict  # The keys that it adds to config.json.
    tensors: dict  # The codes, then their scales, then the rest.
    values: np.ndarray  # In float64, with the plain model's shape.
    scheme: str
    name: str = WEIGHT


def compressed(format_name, bits, kind, strategy, targets=("Linear",), **weights):
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": strategy, **weights}
    groups = {"group_0": {"targets": list(targets), "weights": weights, "input_activations": None}}
    return method("compressed-tensors", format=format_name, config_groups=groups, ignore=["lm_head"])


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def examples():
    rng = np.random.default_rng(0)

    def spread(scales, rows, columns):
        return scales.astype(np.float64).repeat(rows, -2).repeat(columns, -1)[..., :ROWS, :COLUMNS]

    def floats(*shape, dtype=np.float32):
        return np.asarray(rng.uniform(0.001, 0.01, shape)).astype(dtype)

    def exponents(*shape):
        return rng.integers(115, 130, shape, np.uint8)

    def words(codes, bits):
        shifted = (codes.astype(np.int64) + 2 ** (bits - 1)).reshape(ROWS, -1, 32 // bits) << np.arange(0, 32, bits)
        return shifted.sum(-1).astype(np.uint32).view(np.int32)

    def module(config, values, scheme, **tensors):
        return Example(config, {f"{MODULE}.{leaf}": each for leaf, each in tensors.items()}, values, scheme)

    fp8s = (50 * rng.standard_normal((3, ROWS, COLUMNS))).astype(E4M3)
    nibbles = rng.integers(0, 16, (3, ROWS, COLUMNS), np.uint8)
    pairs = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    fp8, fp4, int8 = fp8s[0], pairs[0], rng.integers(-128, 128, (ROWS, COLUMNS), np.int8)
    f8, f4, int4 = fp8.astype(np.float64), E2M1[nibbles[0]], int8 >> 4
    one, rows, tiles, groups = floats(), floats(ROWS, 1, dtype=BF16), floats(2, 2), floats(ROWS, 3, dtype=np.float16)
    powers, tile_powers, small = exponents(3, ROWS, 6), exponents(2, 2), rng.uniform(1, 448, (ROWS, 12)).astype(E4M3)
    mx, per_expert, shape = spread(2.0 ** (powers - 127.0), 1, 32), floats(3, 1, 1), np.array([ROWS, COLUMNS])
    by_rows, by_tiles, nv = rows.astype(np.float64), spread(tiles, 128, 128), f4 * spread(small, 1, 16)
    e5m2 = fp8.astype(np.float32).astype(ml_dtypes.float8_e5m2)
    blocks, factor = pairs.reshape(3, ROWS, 6, 16), np.float32([2000])

    deepseek = method("fp8", weight_block_size=[128, 128], activation_scheme="dynamic")
    v4 = {**method("fp8", weight_block_size=[128, 128], scale_fmt="ue8m0"), "expert_dtype": "fp4"}
    static = method("fp8", weight_block_size=None, activation_scheme="static")
    stacked = {EXPERTS: fp8s, f"{EXPERTS}_scale_inv": per_expert, f"{EXPERTS}_activation_scale": floats(3)}
    original = "block.0.mlp.mlp2_weight"

    def modelopt(algorithm, **settings):
        return method("modelopt", quant_algo=algorithm, ignore=["lm_head"], **settings)

    return {
        "DeepSeek V3": module(deepseek, f8 * by_tiles, "e4m3", weight=fp8, weight_scale_inv=tiles),
        "DeepSeek V4": module(
            v4, f8 * spread(2.0 ** (tile_powers - 127.0), 128, 128), "e4m3", weight=fp8, scale=tile_powers.view(E8M0)
        ),
        "DeepSeek V4 expert": module(v4, f4 * mx[0], "mxfp4", weight=fp4.view(np.int8), scale=powers[0].view(E8M0)),
        "fp8 tensor": module(static, f8 * one, "e4m3", weight=fp8, weight_scale_inv=one, activation_scale=floats()),
        "fp8 tensor, AutoFP8": module(static, f8 * one, "e4m3", weight=fp8, weight_scale=one, input_scale=floats()),
        "fp8 tensor, Mistral": module(static, f8 * one, "e4m3", weight=fp8, qscale_weight=one, qscale_act=floats()),
        "fp8 e5m2": module(static, e5m2.astype(np.float64) * by_rows, "e5m2", weight=e5m2, weight_scale_inv=rows),
        "fp8 rows": module(method("fbgemm_fp8"), f8 * by_rows, "e4m3", weight=fp8, weight_scale=rows),
        "fp8 experts": Example(static, stacked, fp8s.astype(np.float64) * per_expert, "e4m3", EXPERTS),
        "mxfp8": module(
            method("mxfp8", weight_block_size=[1, 32]), f8 * mx[0], "mxfp8", weight=fp8, weight_scale_inv=powers[0]
        ),
        "gpt-oss": Example(
            method("mxfp4"),
            {f"{EXPERTS}_blocks": blocks, f"{EXPERTS}_scales": powers},
            (E2M1[nibbles] * mx).swapaxes(1, 2),
            "mxfp4",
            EXPERTS,
        ),
        "gpt-oss original": Example(
            {}, {f"{original}.blocks": blocks, f"{original}.scales": powers}, E2M1[nibbles] * mx, "mxfp4", original
        ),
        "CT fp8 tensor": module(
            compressed("float-quantized", 8, "float", "tensor"),
            f8 * one,
            "e4m3",
            weight=fp8,
            weight_scale=one.reshape(1),
            input_scale=floats(1),
        ),
        "CT fp8 blocks": module(
            compressed("float-quantized", 8, "float", "block", block_structure=[128, 128]),
            f8 * by_tiles,
            "e4m3",
            weight=fp8,
            weight_scale=tiles,
        ),
        "CT int8": module(
            compressed("int-quantized", 8, "int", "channel"), int8 * by_rows, "int8", weight=int8, weight_scale=rows
        ),
        "CT int8 words": module(
            compressed("pack-quantized", 8, "int", "channel"),
            int8 * by_rows,
            "int8",
            weight_packed=words(int8, 8),
            weight_scale=rows,
            weight_shape=shape,
        ),
        "CT int4": module(
            compressed("pack-quantized", 4, "int", "group", group_size=64),
            int4 * spread(groups, 1, 64),
            "int4",
            weight_packed=words(int4, 4),
            weight_scale=groups,
            weight_shape=shape,
        ),
        "CT nvfp4": module(
            compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
            nv / 2000,
            "nvfp4",
            weight_packed=fp4,
            weight_scale=small,
            weight_global_scale=factor,
            input_global_scale=factor,
        ),
        "CT mxfp4": module(
            compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32),
            f4 * mx[0],
            "mxfp4",
            weight_packed=fp4,
            weight_scale=powers[0],
        ),
        "ModelOpt fp8": module(modelopt("FP8"), f8 * one, "e4m3", weight=fp8, weight_scale=one, input_scale=floats()),
        "ModelOpt fp8 blocks": module(
            modelopt("FP8_PB_WO"), f8 * by_tiles, "e4m3", weight=fp8, weight_scale=tiles.reshape(2, 1, 2, 1)
        ),
        "ModelOpt nvfp4": module(
            modelopt("NVFP4", group_size=16), nv * one, "nvfp4", weight=fp4, weight_scale=small, weight_scale_2=one
        ),
    }
