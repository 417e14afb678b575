"""Checkpoints as files: damage, interrupted saves, permissions and memory."""

import ctypes
import errno
import json
import os
import pickle
import re
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save_file

import mixprec as mxp
from mixprec._checkpoint.tensor_file import open_tensor_files
from support.checks import E4M3
from support.cli_tools import error_of, snapshot, write_model

MIB = 2**20


@pytest.fixture
def path(tmp_path):
    """A good file, alone in its folder."""
    path = tmp_path / "state.safetensors"
    mxp.save(path, {"x": np.arange(4.0), "step": 1})
    return path


def refused(path, cause):
    return pytest.raises(ValueError, match=f"^load: {re.escape(str(path))}.*{cause}")


def python(program, *arguments):
    return [sys.executable, "-c", f"import sys, numpy as np, mixprec as mxp\n{program}", *arguments]


def test_a_file_truncated_anywhere(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with refused(path, f"is truncated.* {size} bytes"):
            mxp.load(path, names=["step"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><html>Sign in</html>", "it starts with b'<!DOCTYPE"),
        (pickle.dumps({"x": [1.0]}), "it starts with"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "zip archive, as torch.save"),
        (b"GGUF\x03" + bytes(40), "GGUF"),
    ],
    ids=["html", "pickle", "lfs", "zip", "gguf"],
)
def test_a_foreign_file(path, content, cause):
    path.write_bytes(content)
    with refused(path, f"is not a safetensors file.*{cause}"):
        mxp.load(path)


def test_a_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with refused(pipe, "is not a regular file"):
        mxp.load(pipe)
    with pytest.raises(ValueError, match="special file"):
        mxp.save(pipe, {})
    assert pipe.is_fifo()


def tensor(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "size", "is_sound"),
    [
        ({"b": tensor(4, 8), "none": tensor(4, 4, [0, 3]), "a": tensor(0, 4, [])}, 8, True),
        ({"__metadata__": None, "a": {**tensor(0, 4), "note": 1}}, 4, True),
        ({"a": tensor(0, 4)}, 5, False),
        ({"a": tensor(4, 8)}, 8, False),
        ({"a": tensor(0, 4), "b": tensor(0, 4)}, 4, False),
        ({"a": tensor(0, 8, [2]), "b": tensor(4, 8)}, 8, False),
        ({"a": tensor(0, 8)}, 8, False),
        ({"a": tensor(0, 4, [-1, -1])}, 4, False),
        ({"a": tensor(0, 4, [True])}, 4, False),
        ({"a": tensor(0, 4.0)}, 4, False),
        ({"a": tensor(0, 4, [2**40, 2**40])}, 4, False),
        ({"a": tensor(0, 4, dtype=["F32"])}, 4, False),
        ({"a": {"dtype": "F32", "shape": [1]}}, 4, False),
        ({"a": 1}, 0, False),
        ({"\ud800": tensor(0, 4)}, 4, False),
        ({"__metadata__": {"step": 1}}, 0, False),
        ({"__metadata__": ["step"]}, 0, False),
        ([], 0, False),
    ],
)
def test_a_header_is_judged_as_safetensors_judges_it(path, header, size, is_sound):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(size)))
    if is_sound:
        theirs = {name: bytes(each["data"]) for name, each in deserialize(path.read_bytes())}
        assert {name: array.tobytes() for name, array in mxp.load(path).items()} == theirs
        return
    with pytest.raises(SafetensorError):
        deserialize(path.read_bytes())
    with refused(path, "(damaged|not a safetensors file)"):
        mxp.load(path)


@pytest.mark.counts_memory
def test_a_few_bytes_of_a_file_larger_than_the_address_space(path):
    text = json.dumps({"large": tensor(0, 2**34, [2**32]), "small": tensor(2**34, 2**34 + 16, [4])}).encode()
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.seek(2**34, os.SEEK_CUR)
        stream.write(np.float32([1, 2, 3, 4]).tobytes())
    program = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
print(mxp.load(sys.argv[1], names=["small"])["small"])
"""
    assert subprocess.check_output(python(program, path), text=True) == "[1. 2. 3. 4.]\n"
    path.unlink()


def test_more_shards_than_may_be_open(tmp_path):
    pytest.importorskip("typer")
    model = write_model(tmp_path / "model", [{f"w{i}": np.float32([i])} for i in range(1100)])
    program = """
import resource
from mixprec._cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
assert mxp.load(sys.argv[1]) == {f"w{i}": i for i in range(1100)}
sys.exit(main(["inspect", sys.argv[1], "--json"]))
"""
    facts = json.loads(subprocess.check_output(python(program, model)))
    assert {each["name"]: each["amax"] for each in facts["tensors"]} == {f"w{i}": i for i in range(1100)}


def test_a_shard_that_changes_while_it_is_closed_is_refused(tmp_path):
    paths = sorted(write_model(tmp_path / "model", [{f"w{i}": np.ones(1)} for i in range(40)]).glob("*.safetensors"))
    os.utime(paths[-1], (0, 0))
    with open_tensor_files(paths) as files:
        assert files[-1].read("w39") == 1
        save_file({"w39": np.zeros(1)}, paths[-1], {"format": "pt"})
        with refused(paths[-1], "changed while"):
            files[-1].read("w39")


def test_a_type_that_numpy_lacks(path):
    entries = {"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}
    header = json.dumps({**entries, "x": {"dtype": "U8", "shape": [], "data_offsets": [1, 2]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\x00\x07")
    with refused(path, "'w' has the type F4"):
        mxp.load(path)
    assert mxp.load(path, names=["x"]) == {"x": 7}


def test_a_newer_format_version(path):
    save_file({}, path, {"mixprec_version": "3"})
    with refused(path, "format version 3, newer than the 2 that this mixprec reads; upgrade"):
        mxp.load(path)


def tree_of(node):
    return json.dumps({"dict": [["a", node]]})


@pytest.mark.parametrize(
    ("version", "tree", "cause"),
    [
        ("one", tree_of(1), "mixprec_version is 'one'"),
        ("1", "{", "Expecting property name"),
        ("1", "[]", "holds no dict"),
        ("1", "[" * 100_000, "(recursion|Stack overflow)"),
        ("1", '{"dict": [[[], 1]]}', "no key with a value"),
        ("1", tree_of({"set": []}), "stands for no value"),
        ("1", tree_of({"float": "00"}), "stands for no value"),
        ("1", tree_of({"quantized": "w", "block": [0, 0]}), "stands for no value"),
        ("1", tree_of({"array": "gone"}), "names the tensor 'gone'"),
        ("1", tree_of({"quantized": "w", "block": None}), "names the tensor 'w_scale_inv'"),
    ],
    ids=lambda value: value[:40],
)
def test_damaged_metadata(path, version, tree, cause):
    save_file({"w": np.ones(2, E4M3)}, path, {"mixprec_version": version, "mixprec_tree": tree})
    with refused(path, f"metadata is damaged.*{cause}"):
        mxp.load(path)


def test_a_tensor_that_another_tool_added_is_loaded(path):
    save_file({"added": np.array(2.0)}, path, {"mixprec_version": "1", "mixprec_tree": tree_of(1)})
    assert mxp.load(path) == {"a": 1, "added": 2}


def test_a_reader_keeps_its_file_while_a_save_replaces_it(path):
    mxp.save(path, {"x": np.ones(MIB)})
    with open_tensor_files([path]) as (file,):
        mxp.save(path, {"x": np.zeros(MIB)})
        assert file.read("x").all()
    with open_tensor_files([path]) as (file,):
        os.truncate(path, MIB)
        with refused(path, "truncated while 'x' was being read"):
            file.read("x")


def test_a_killed_save_leaves_the_old_file_whole(path):
    def has_begun_to_write():
        return any(file.stat().st_blocks * 512 > MIB for file in path.parent.rglob("*"))

    before = path.read_bytes()
    program = "x = np.ones(2**20); mxp.save(sys.argv[1], {index: x for index in range(256)})"
    with subprocess.Popen(python(program, path)) as child:
        while child.poll() is None and not has_begun_to_write():
            time.sleep(0.001)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    assert path.read_bytes() == before
    mxp.save(path, {"step": 2})
    assert mxp.load(path.parent) == {"step": 2}


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    program = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
try:
    mxp.save(sys.argv[1], {"x": np.ones(2**20)})
except OSError as error:
    print(error.errno, error.filename, end="")
"""
    assert subprocess.check_output(python(program, path), text=True) == f"{errno.EFBIG} {path}"
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_an_interrupt_before_the_data_is_on_disk_leaves_the_old_file(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        mxp.save(path, {"step": 2})
    assert (mxp.load(path)["step"], list(path.parent.iterdir())) == (1, [path])


def test_new_files_follow_the_umask_and_old_ones_keep_their_permissions(path):
    path.chmod(0o604)
    new, before = path.with_name("n" * 255), os.umask(0o027)
    try:
        mxp.save(path, {})
        mxp.save(new, {})
    finally:
        os.umask(before)
    assert {file: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {path: 0o604, new: 0o640}


@contextmanager
def heeding_permissions():
    """Root may write anything, so this thread sets its capabilities aside for a while."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable, in two halves.
    assert libc.capget(header, sets) == 0
    assert libc.capset(header, (ctypes.c_uint32 * 6)(0, *sets[1:3], 0, *sets[4:])) == 0
    try:
        yield
    finally:
        assert libc.capset(header, sets) == 0


@pytest.mark.parametrize("protected", ["the file", "what a link leads to", "the folder"])
def test_write_protection_is_heeded(path, protected):
    (link := path.with_name("latest")).symlink_to(path.name)
    target, before = link if "link" in protected else path, snapshot(path.parent)
    (path.parent if protected == "the folder" else path).chmod(0o555)
    with heeding_permissions(), pytest.raises(PermissionError) as refusal:
        mxp.save(target, {"step": 2})
    assert (refusal.value.filename, snapshot(path.parent)) == (str(target), before)
    path.parent.chmod(0o700)


def test_the_commands_heed_write_protection(path):
    pytest.importorskip("matplotlib")
    picture, run = path.with_name("picture.png"), path.with_name("run.json")
    for file in (picture, run):
        file.write_text("precious")
        file.chmod(0o444)
    before = snapshot(path.parent)
    with heeding_permissions():
        assert f"{picture}: Permission denied" in error_of("inspect", path, "--plot", picture)
        assert f"{picture}: Permission denied" in error_of("bench", "--tiny", "--plot", picture)
        assert f"{run}: Permission denied" in error_of("bench", "--tiny", "--save", run)
    assert snapshot(path.parent) == before


def test_the_hugging_face_cache_is_not_written_through_its_links(path):
    blob, link = path.parent / "blobs" / ("5e" * 32), path.parent / "snapshots" / "main" / "model.safetensors"
    blob.parent.mkdir(), link.parent.mkdir(parents=True)
    link.symlink_to(path.rename(blob))
    with pytest.raises(ValueError, match="Hugging Face cache"):
        mxp.save(link, {"step": 2})
    assert mxp.load(link)["step"] == 1


def test_a_link_is_followed(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    mxp.save(link, {"step": 2})
    assert (link.is_symlink(), mxp.load(path)) == (True, {"step": 2})


def peak_growth(setup, statement, path):
    """Bytes by which a statement raises a new process's peak resident memory, mapped files included."""
    program = f"""
from pathlib import Path
def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
{setup}
before = peak()
{statement}
print(peak() - before)
"""
    return int(subprocess.check_output(python(program, path)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_copies_nothing_and_loading_takes_only_what_is_named(path):
    setup = "import ml_dtypes; codes = np.ones((4096, 8192), ml_dtypes.float8_e4m3fn)\n"
    setup += "w = mxp.Quantized(codes, np.ones((32, 64), np.float32), (128, 128))"
    assert peak_growth(setup, "mxp.save(sys.argv[1], {'layers': [w] * 8})", path) < 8 * MIB
    assert path.stat().st_size > 256 * MIB
    assert 30 * MIB < peak_growth("", "w = mxp.load(sys.argv[1], names=['layers.5'])", path) < 40 * MIB


def test_imports_are_late_and_numpy_is_not_patched(path):
    program = """
assert not {"safetensors", "difflib"} & set(sys.modules)
mxp.save(sys.argv[1], {"w": mxp.quantize([1.0, 2.0])})
print(mxp.load(sys.argv[1])["w"].dequantize(), "torch" in sys.modules, hasattr(np, "float8_e4m3fn"))
"""
    assert subprocess.check_output(python(program, path), text=True) == "[1. 2.] False False\n"
