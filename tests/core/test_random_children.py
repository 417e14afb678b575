"""The default generator in child processes."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

from reference import philox

DRAW = """
import json, os, sys
import numpy as np

def draw(*_):
    import mixprec as mxp
    noisy = mxp.cast(np.full(64, 1 + 2**-8, np.float32), "bf16", rounding="stochastic")
    return np.packbits(noisy > 1).tobytes().hex()

def report(pipe):
    pipe.send(draw())

def child(method, daemon=True, target=report):
    import multiprocessing
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    context.Process(target=target, args=(theirs,), daemon=daemon).start()
    theirs.close()
    return ours.recv()

def seed(seed, subsequence=0):
    mxp.default_generator().load_state_dict({"seed": seed, "subsequence": subsequence, "call": 0})
"""


def run(tmp_path, body, start="import mixprec as mxp"):
    """Run `body` and return its variable `found`. The program is a file, so that spawned children can import it."""
    indented = body.replace("\n", "\n    ")
    script = tmp_path / "script.py"
    script.write_text(f"{DRAW}\n{start}\nif __name__ == '__main__':{indented}\n    print(json.dumps(found))")
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", script], timeout=250))


def first_draw():
    """The first draw of Generator(0). A value halfway between two neighbours rounds up if its top random bit is set."""
    return np.packbits(philox.random_bits((64,), 0) >= 2**15).tobytes().hex()


def are_distinct(draws):
    """Of 64 fair bits, fewer than 8 differ once in 10^10 pairs."""
    return all((int(a, 16) ^ int(b, 16)).bit_count() >= 8 for a, b in itertools.combinations(draws, 2))


def test_data_loader_workers_draw_their_own_noise_in_each_epoch(tmp_path):
    pytest.importorskip("torch")
    body = """
import torch
loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=draw, multiprocessing_context="fork")
found = [*loader, *loader, draw()]
"""
    found = run(tmp_path, body)
    assert are_distinct(found)
    assert found[-1] == first_draw()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_follow_their_parents_seed_and_its_saved_state(tmp_path, method):
    body = f"""
found = []
for arguments in [(7,), (8,), (7, 1), (7,)]:
    seed(*arguments)
    found.append(child({method!r}))
saved = mxp.default_generator().state_dict()
found.append(child({method!r}))
seed(9)
mxp.default_generator().load_state_dict(saved)
found.append(child({method!r}))
"""
    first, other_seed, other_subsequence, first_again, second, resumed = run(tmp_path, body)
    assert are_distinct([first, other_seed, other_subsequence, second])
    assert (first_again, resumed) == (first, second)


@pytest.mark.parametrize("start", ["import mixprec", ""], ids=["imported by the parent", "only by the workers"])
def test_workers_differ_without_a_seed(tmp_path, start):
    body = "\nfound = [child(method) for method in ('fork', 'spawn', 'forkserver') * 2]"
    assert are_distinct([*run(tmp_path, body, start), first_draw()])


def test_spawned_ranks_start_afresh_and_their_workers_do_not(tmp_path):
    start = """
import mixprec as mxp
def rank(pipe):
    pipe.send([child("spawn"), child("spawn"), draw()])
"""
    ranks = run(tmp_path, "\nseed(7)\nfound = [child('spawn', False, rank) for _ in range(2)]", start)
    assert [draws.pop() for draws in ranks] == [first_draw()] * 2
    assert are_distinct([*ranks[0], *ranks[1], first_draw()])


def test_plain_forks_and_their_own_forks_differ_and_repeat_in_the_next_run(tmp_path):
    body = """
reader, writer = os.pipe()
root = os.getpid()
for _ in range(3):
    if pid := os.fork():
        os.waitpid(pid, 0)
os.write(writer, draw().encode() + b" ")
if os.getpid() != root:
    os._exit(0)
found = os.read(reader, 1000).decode().split()
"""
    found = run(tmp_path, body)
    assert len(found) == 8
    assert are_distinct(found)
    assert run(tmp_path, body) == found
