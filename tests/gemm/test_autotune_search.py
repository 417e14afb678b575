"""The tuner's decisions and its tables, under a planted timer. None of this needs a GPU."""

import collections
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import ship_plans

import mixprec as mxp
from mixprec import _native
from mixprec._core import plan_tables
from support import child_environment, planted_timer
from support.planted_timer import CARD, GEMM, call, chosen, favouring, listed, noisy, restart, untimed

pytestmark = pytest.mark.skipif(not _native.HAS_CUDA, reason="needs the cost model")


@pytest.fixture(autouse=True)
def _made_up_card(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXPREC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(plan_tables, "SHIPPED_FOLDER", tmp_path / "shipped")
    monkeypatch.setattr(_native, "device_info", planted_timer.device_info)
    _native.clear_tuned_plans()
    yield
    _native.clear_tuned_plans()


def tune(timer, calls=2, **options):
    with mxp.autotune():
        for _ in range(calls):
            call(timer, **options)


def same_tile(plan, other):
    return all(plan[key] == other[key] for key in ("kernel", "cluster", "balanced"))


# The search.


@pytest.mark.parametrize("rank", range(1, 6))
def test_the_planted_tile_and_its_planted_setting_are_found_among_noise(rank):
    tile = listed()[rank]
    width = 2 if tile["raster_width"] != 2 else 4

    def timer(plan):
        return 1 if not same_tile(plan, tile) else 0.90 if plan["raster_width"] == width else 0.95

    for seed in range(10):
        _native.clear_tuned_plans()
        tune(noisy(timer, seed))
        assert chosen() == tile | {"raster_width": width}


@pytest.mark.parametrize("others", [1, 0.995])
def test_the_models_plan_stays_in_a_tie(others):
    model = listed()[0]
    for seed in range(25):
        _native.clear_tuned_plans()
        tune(noisy(lambda plan: 1 if plan == model else others, seed))
        assert chosen() == model


@pytest.mark.parametrize(("speedup", "rank"), [(1.019, 0), (1.021, 3)])
def test_a_plan_must_win_by_two_percent(speedup, rank):
    rival = listed()[3]
    tune(lambda plan: 1 / speedup if plan == rival else 1)
    assert chosen() == listed()[rank]


def test_two_gains_that_are_each_too_small_add_up():
    tile = listed()[2]
    tune(lambda plan: 1 if not same_tile(plan, tile) else 0.985 if plan == tile else 0.97)
    assert same_tile(chosen(), tile) and chosen() != tile


def test_a_plan_that_was_lucky_at_first_fails_the_fresh_rounds():
    lucky, samples = listed()[1], collections.Counter()

    def timer(plan):
        samples[str(plan)] += 1
        return 0.5 if plan == lucky and samples[str(plan)] <= 7 else 1

    tune(timer, calls=1)
    assert (chosen(), set(samples.values())) == (listed()[0], {14})


def test_each_round_has_every_candidate_and_the_order_changes():
    order = []
    tune(lambda plan: order.append(str(plan)) or 1, calls=1)
    count = len(set(order))
    rounds = [tuple(order[start : start + count]) for start in range(0, len(order), count)]
    assert set(map(str, listed()[:6])) <= set(order)
    assert {frozenset(each) for each in rounds} == {frozenset(order)}
    assert len(set(rounds)) > len(rounds) / 2


def test_a_plan_whose_bits_differ_is_dropped_and_reported():
    wrong, right = listed()[1:3]
    with pytest.warns(RuntimeWarning, match="4096x4096x4096 bf16.* gave other bits.*mixprec check") as caught:
        tune(lambda plan: 0.5 if plan == wrong else 0.9 if plan == right else 1, checksum=lambda plan: plan == wrong)
    assert [(str(wrong) in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    assert chosen() == right
    restart()
    assert chosen() == right


@pytest.mark.parametrize("between", [lambda: None, restart], ids=["same process", "new process"])
def test_one_call_gives_a_result_and_the_next_region_finishes_the_search(between):
    tile = listed()[2]
    tune(favouring(tile), calls=1)
    between()
    assert chosen() == tile
    tune(lambda plan: 1 if not same_tile(plan, tile) else 0.9 if plan == tile else 0.8, calls=1)
    between()
    assert same_tile(chosen(), tile) and chosen() != tile
    tune(untimed)


def test_a_failure_in_the_trials_reaches_the_caller_and_the_next_call_starts_again():
    with mxp.autotune():
        with pytest.raises(AssertionError, match="was tried"):
            call(untimed)
        call(favouring(listed()[1]))
    assert chosen() == listed()[1]


def test_a_thread_that_has_cached_the_models_plan_gets_the_winner():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(chosen).result() == listed()[0]
        tune(favouring(listed()[4]))
        assert thread.submit(chosen).result() == listed()[4]


def test_a_winner_serves_its_own_device_and_problem_and_nearly_equal_rows():
    winner = next(plan for plan in listed() if plan["kernel"] != listed()[0]["kernel"] and not plan["balanced"])
    tune(favouring(winner))
    assert chosen() == chosen(GEMM._replace(m=4000)) == winner
    assert chosen(device=1) == listed()[0]
    changes = [{"m": 4097}, {"n": 4104}, {"k": 4104}, {"batch": 2}, {"groups": 2}, {"split_k": 2}]
    for change in [*changes, *({"kind": kind} for kind in ("fp16", "bf16 x@w", "bf16 x.T@w.T", "e4m3 unpromoted"))]:
        assert chosen(GEMM._replace(**change)) == listed(GEMM._replace(**change))[0]


def test_a_forced_plan_wins_over_a_tuned_one():
    tune(favouring(listed()[1]))
    kernel = next(each for each in _native.gemm_kernels() if each["name"] == listed()[-1]["kernel"])
    _native.force_gemm_plan(kernel["kernel"])
    try:
        assert chosen()["kernel"] == kernel["name"] != listed()[1]["kernel"]
    finally:
        _native.force_gemm_plan(None)


# The user's table.


def saved_table():
    tune(favouring(listed()[1]))
    restart()
    assert chosen() == listed()[1]
    return plan_tables.own_table(0).path


def assert_untuned_and_tunable():
    restart()
    assert chosen() == listed()[0]
    tune(favouring(listed()[2]))
    restart()
    assert chosen() == listed()[2]


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[:-20],
    "not text": lambda text: bytes(range(255, 0, -1)),
    "a list": lambda text: b"[1]",
    "nested": lambda text: b"[" * 100_000,
    "no plans": lambda text: json.dumps(json.loads(text) | {"plans": [3]}).encode(),
    "another GPU": lambda text: text.replace(b"A card", b"B card"),
    "another build": lambda text: text.replace(b'"extension_bytes": ', b'"extension_bytes": 1'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_foreign_table_counts_as_empty(damage):
    path = saved_table()
    path.write_bytes(damage(path.read_bytes()))
    assert_untuned_and_tunable()


@pytest.mark.parametrize(
    "change",
    [
        *({"kernel": kernel} for kernel in ("sm90-chained-9x9", "sm90-promoted-128x128", "\ud800", 3, None)),
        *({"stages": stages} for stages in (99, -1, 1, 2**80, 3.5)),
        *({"cluster": cluster} for cluster in ([4, 4], [0, 0], [1], "ab")),
        {"raster_width": -2},
        {"device": 1},
        {"colour": "red"},
    ],
    ids=ascii,
)
def test_a_bad_entry_is_ignored_and_its_neighbour_is_not(change):
    other = GEMM._replace(n=8192)
    tune(favouring(listed(other)[1]), gemm=other)
    path = saved_table()
    table = json.loads(path.read_text())
    next(plan for problem, plan in table["plans"].items() if "x4096x" in problem).update(change)
    table["plans"]["junk"] = 7
    path.write_text(json.dumps(table))
    assert_untuned_and_tunable()
    assert chosen(other) == listed(other)[1]


def test_another_driver_has_a_table_of_its_own(monkeypatch):
    saved_table()
    with monkeypatch.context() as patch:
        patch.setattr(_native, "driver_version", lambda: 99_000)
        assert_untuned_and_tunable()
    restart()
    assert chosen() == listed()[1]


def test_a_folder_that_cannot_be_made_gives_a_warning_and_the_winner_is_still_used(tmp_path):
    (tmp_path / "cache").write_text("a file")
    restart()
    with pytest.warns(RuntimeWarning, match="only in this process.*MIXPREC_CACHE_DIR"):
        tune(favouring(listed()[1]))
    assert (chosen(), (tmp_path / "cache").read_text()) == (listed()[1], "a file")


def test_a_read_only_table_is_used_and_left_alone(monkeypatch):
    path, other = saved_table(), GEMM._replace(n=8192)
    before, real_open = path.read_bytes(), os.open

    def open_as_a_user(file, flags, *arguments, **options):  # The permissions of a file do not stop root.
        if file == path and flags & os.O_WRONLY:
            raise PermissionError(13, "Permission denied")
        return real_open(file, flags, *arguments, **options)

    path.chmod(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "open", open_as_a_user)
    restart()
    tune(untimed)
    with pytest.warns(RuntimeWarning, match="Permission denied"):
        tune(favouring(listed(other)[1]), gemm=other)
    assert (chosen(), chosen(other), path.read_bytes()) == (listed()[1], listed(other)[1], before)


def test_the_cache_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("MIXPREC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert saved_table().parent == tmp_path / "xdg/mixprec"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    restart()
    assert saved_table().parent == tmp_path / ".cache/mixprec"


TUNE_MANY = """
import sys
import mixprec as mxp
from support.planted_timer import GEMM, call, device_info, favouring, listed
mxp._native.device_info = device_info
print(flush=True)
input()
for k in range(int(sys.argv[1]), 80, 2):
    gemm = GEMM._replace(k=4096 + 64 * k)
    with mxp.autotune():
        call(favouring(listed(gemm)[1]), gemm)
"""


def test_two_processes_that_tune_at_once_keep_each_others_winners():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": child_environment()}
    processes = [subprocess.Popen([sys.executable, "-c", TUNE_MANY, first], **pipes) for first in "01"]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    restart()
    products = [GEMM._replace(k=4096 + 64 * k) for k in range(80)]
    assert list(map(chosen, products)) == [listed(gemm)[1] for gemm in products]


# The shipped table.


def ship(folder, timer, gemm=GEMM, tiny=False):
    _native.begin_tuning(18, 7)
    call(timer, gemm), call(timer, gemm)
    results = [{"phases": _native.end_tuning()}, {"failed": "it crashed"}]
    (folder / "run").write_text(
        json.dumps({"tiny": tiny, "machine": {"gpu": CARD[0], "sms": CARD[2]}, "results": results})
    )
    ship_plans.ship(folder / "run")
    restart()


def test_a_shipped_plan_serves_any_driver_and_only_its_own_gpu(tmp_path, monkeypatch):
    other = GEMM._replace(n=8192)
    ship(tmp_path, favouring(listed()[7]))
    ship(tmp_path, lambda plan: 1, other)
    stored = json.loads((tmp_path / "shipped/A-card-132.json").read_text())["plans"]
    assert [plan["kernel"] for plan in stored.values()] == [listed()[7]["kernel"], listed(other)[0]["kernel"]]
    monkeypatch.setattr(_native, "driver_version", lambda: 99_000)
    restart()
    assert chosen() == listed()[7]
    monkeypatch.setattr(_native, "device_info", lambda device: ("B card", *CARD[1:]))
    restart()
    assert chosen() == listed()[0]


@pytest.mark.parametrize("rank", [0, 1, 7], ids=["the model's", "another", "the shipped one"])
def test_the_users_own_winner_replaces_a_shipped_plan(tmp_path, rank):
    ship(tmp_path, favouring(listed()[7]))
    tune(favouring(listed()[rank]))
    restart()
    assert chosen() == listed()[rank]


def test_a_dry_run_is_not_shipped(tmp_path):
    with pytest.raises(SystemExit, match="without --tiny"):
        ship(tmp_path, lambda plan: 1, tiny=True)
    assert not (tmp_path / "shipped").exists()


def test_the_tables_in_the_package_are_found_and_name_kernels_that_exist(monkeypatch):
    monkeypatch.undo()
    kernels = {each["name"] for each in _native.gemm_kernels()}
    for path in plan_tables.SHIPPED_FOLDER.glob("*.json"):
        table = plan_tables.shipped_table(**json.loads(path.read_text())["made_for"])
        assert table.path == path
        assert {plan["kernel"] for plan in table.read().values()} <= kernels, "tune again, or delete the stale entries"
