"""The process around the library: its exit, its forks, its threads' stacks and its environment."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mixprec as mxp
from support import child_environment


def output_of(program, *arguments, **environment):
    start = "import os, sys, threading, numpy as np, mixprec as mxp\n"
    command = [sys.executable, "-W", "ignore", "-c", start + program, *map(str, arguments)]
    env = child_environment(Path(__file__).parent, **environment)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    "call",
    [
        "mxp.cast(x, 'fp16')",
        "mxp.matmul(a := np.broadcast_to(half, (960, half.size)), a.T, emulate='h100')",
        "mxp.matmul(slow, slow)",  # The extension calls an adapter in Python for each array.
        pytest.param("mxp.cast(on_gpu, 'fp16')", marks=pytest.mark.gpu),
    ],
    ids=["short kernels", "one long kernel", "a callback", "on a GPU"],
)
def test_the_process_exits_while_a_daemon_thread_is_in_a_call(call):
    program = f"""
import time
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # The daemon thread comes back for the GIL while the interpreter is shutting down.
class Fragile:
    def __del__(self):  # Without the GIL, this would crash.
        pass
def describe(_):
    time.sleep(0.01)
    return mxp._core.arrays.NUMPY, Fragile(), x.ctypes.data, (1,), (4,), x.dtype, -1, True, False
mxp._core.arrays._adapters[Slow] = describe
x, half, started = np.ones(2**20, np.float32), np.ones(2**20, np.float16), threading.Event()
on_gpu = {"on_gpu" in call} and mxp.to_device(x[:64])
slow = Slow()
def work():
    while True:
        started.set()
        {call}
threading.Thread(target=work, daemon=True).start()
started.wait()
time.sleep(0.1)
sys.last = Slow()
print("done")
"""
    assert output_of(program, OMP_NUM_THREADS="2") == "done\n"


def test_no_lock_survives_a_fork():
    program = """
import faulthandler, time, warnings
generator, scaling, inside = mxp.Generator(1), mxp.DelayedScaling(), threading.Event()
def hold(lock, release):
    with lock:
        inside.set()
        release()
# A fork waits for the last two, and not for the others.
locks = [generator._lock, scaling._state, mxp.default_generator()._lock, mxp._core.locks.importing]
for place, lock in enumerate(locks):
    forked = threading.Event()
    inside.clear()
    threading.Thread(target=hold, args=(lock, forked.wait if place < 2 else lambda: time.sleep(0.1))).start()
    inside.wait()
    if not os.fork():
        faulthandler.dump_traceback_later(60, exit=True)
        def use():
            scaling.quantize(np.ones(3), rounding="stochastic", rng=generator)
            mxp.cast(range(3), "bf16", rounding="stochastic")
            print(generator.state_dict()["call"], end="", flush=True)
        use()  # A new thread may get the identity of the one that held the lock.
        os._exit(0)
    forked.set()
    os.wait()
"""
    assert output_of(program) == "1111"


def test_a_signal_handler_can_save_a_generator_that_is_drawing():
    program = """
import signal
generator = mxp.Generator(1)
signal.signal(signal.SIGUSR1, lambda *_: print(generator.state_dict()["call"]))
take = mxp._core.random._Count.take_on_host
mxp._core.random._Count.take_on_host = lambda *arguments: signal.raise_signal(signal.SIGUSR1) or take(*arguments)
mxp.cast(1.0, "bf16", rounding="stochastic", rng=generator)
"""
    assert output_of(program) == "0\n"


def test_threads_take_turns_with_an_optimiser():
    def steps(threads):
        weights, gradient = np.ones(2**18, np.float32), np.ones(2**18, np.float32)
        optimizer = mxp.AdamW([weights], weight_decay=0.5)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: optimizer.step([gradient]), range(200)))
        return weights.tobytes(), optimizer.state_dict()["step"]

    assert steps(4) == steps(1)


def test_an_optimisers_state_is_not_read_amid_another_threads_step(monkeypatch):
    optimizer, seen, adamw = mxp.AdamW([np.ones(1, np.float32)], betas=(0.5, 0.5)), [], mxp._native.adamw
    reader = threading.Thread(target=lambda: seen.append(optimizer.state_dict()))
    monkeypatch.setattr(mxp._native, "adamw", lambda *op: (reader.start(), reader.join(0.1), adamw(*op)))
    optimizer.step([np.float32([4])])
    reader.join()
    assert (seen[0]["step"], seen[0]["state"][0]["exp_avg"]) == (1, 2)


def test_a_history_is_not_read_while_another_thread_casts(monkeypatch):
    scaling, seen, quantize = mxp.DelayedScaling(), [], mxp._native.quantize
    reader = threading.Thread(target=lambda: seen.append(scaling.state_dict()["amax"]))
    monkeypatch.setattr(mxp._native, "quantize", lambda *op: (reader.start(), reader.join(0.1), quantize(*op))[-1])
    scaling.quantize(np.float32([3]))
    reader.join()
    assert seen == [3]


@pytest.mark.counts_memory
def test_every_function_runs_on_a_small_stack(tmp_path):
    program = """
import test_junk
from test_rough_use import digest
os.chdir(sys.argv[1])
mxp.save("saved", {})
x = np.random.default_rng(0).standard_normal((300, 1100), np.float32)
def calls():
    for name in test_junk.NAMES:
        test_junk.attempt(name, {})
    found = digest(x) + digest(x.reshape(10, -1))
    for each in (x.astype(np.float64), x, mxp.cast(x, "bf16"), mxp.cast(x, "e4m3")):
        found += [mxp.analyze(each, "fp16").subnormal, mxp.cumsum(each, 0, accumulator="bf16").tobytes()]
        for block in (None, (1, 128), (128, 128), (1, -1)):
            found.append(mxp.quantize_with_transpose(each, block=block)[1].data.tobytes())
    return found + [mxp.matmul(x[:9], x[:9].T, compute="bf16", split_k=2, emulate="h100").tobytes()]
expected = calls()
threading.stack_size(128 * 1024)
for isa in mxp._native.cpu_isas():
    mxp._native.set_cpu_isa(isa)
    thread = threading.Thread(target=lambda: print(calls() == expected))
    thread.start()
    thread.join()
"""
    assert output_of(program, tmp_path, OMP_NUM_THREADS="1") == "True\n" * len(mxp._native.cpu_isas())


@pytest.mark.parametrize(("setting", "threads"), [("1", 1), ("3,2", 3), ("", None), ("0", None), ("many", None)])
def test_omp_num_threads_is_the_size_of_the_pool(setting, threads):
    program = """
before = len(os.listdir("/proc/self/task"))
mxp.amax(np.zeros(2**26, np.float16))
print(mxp.get_num_threads(), len(os.listdir("/proc/self/task")) - before + 1)
"""
    threads = threads or len(os.sched_getaffinity(0))
    assert output_of(program, OMP_NUM_THREADS=setting) == f"{threads} {threads}\n"
