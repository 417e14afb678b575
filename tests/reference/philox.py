"""Philox4x32, and the random bits that each element takes from it."""

import math

import numpy as np

WORD = 0xFFFFFFFF


def philox(counter, key, rounds=7):
    c0, c1, c2, c3 = (np.asarray(word, np.uint64) for word in counter)
    k0, k1 = key
    for _ in range(rounds):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & WORD, (first >> 32) ^ c3 ^ k1, first & WORD
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return c0, c1, c2, c3


def random_bits(shape, seed, subsequence=0, call=0, first=0):
    """16 bits for each element of an array whose first has the C-order position `first`."""
    position = np.arange(first, first + math.prod(shape), dtype=np.uint64)
    block, draw = position // 8, subsequence << 40 | call
    words = philox((block & WORD, block >> 32, draw & WORD, draw >> 32), (seed & WORD, seed >> 32))
    word = np.choose((position % 8 // 2).astype(int), words)
    return np.where(position % 2, word >> 16, word & 0xFFFF).reshape(shape)
