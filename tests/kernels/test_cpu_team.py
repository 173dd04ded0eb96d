"""The threads behind the CPU kernels, and how workers divide a machine's cores."""

import gc
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from kvferry_kernels.cpu import CpuKernels
from kvferry_kernels.cpu.compiler import Floats, Longs, Routine
from kvferry_kernels.cpu.cores import SLOTS, CoreTable, share, usable_cores
from kvferry_kernels.cpu.intrinsics import address, atomic_increment, atomic_load, now_ns, sleep_us
from kvferry_kernels.cpu.tape import Tape
from kvferry_kernels.cpu.team import Team


@Routine
def count_finished(task: int, workspace: Floats, finished: Longs, seen: Longs) -> None:
    seen[task] = atomic_increment(finished, 0)


@Routine
def note_thread(task: int, workspace: Floats, threads: Longs) -> None:
    threads[task] = address(workspace, 0)
    sleep_us(1000)


@Routine
def meet(task: int, workspace: Floats, arrived: Longs, expected: int, met: Longs) -> None:
    """Wait, for up to a minute, until `expected` parties have arrived."""
    atomic_increment(arrived, 0)
    deadline = now_ns() + 60 * 10**9
    while atomic_load(arrived, 0) < expected and now_ns() < deadline:
        sleep_us(100)
    met[task] = now_ns() < deadline


@Routine
def ask_share(task: int, workspace: Floats, answer: Longs, stamps: Longs, slot: int, cores: int) -> None:
    answer[0] = share(stamps, slot, cores, now_ns())


@pytest.fixture(autouse=True, scope="module")
def compiled(tmp_path_factory):
    """The cache is keyed by the package's source, not by this file's, so these routines must stay out of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for routine in (count_finished, note_thread, meet, ask_share):
            routine.address(torch.float32)


def longs(count):
    return torch.zeros(count, dtype=torch.int64)


def call(team, routine, tasks, *arguments):
    tape = Tape(torch.float32, 1)
    tape.add(routine, tasks, *arguments)
    team.run(tape)


def all_threads_work(team, threads):
    met = longs(threads)
    call(team, meet, threads, longs(1), threads, met)
    return met.all()


def share_of(table, cores):
    answer = longs(1)
    call(Team(1, CoreTable(None)), ask_share, 1, answer, torch.from_numpy(table.stamps), table.slot, cores)
    return answer.item()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_task_runs_once_and_after_all_of_the_call_before(threads):
    team, finished, tape = Team(threads, CoreTable(None)), longs(1), Tape(torch.float32, threads)
    calls = [longs(1 + index * 7 % 23) for index in range(300)]
    for seen in calls:
        tape.add(count_finished, len(seen), finished, seen)
    for _ in range(50):
        finished.zero_()
        team.run(tape)
        order = torch.cat([seen.sort().values for seen in calls])
        assert torch.equal(order, torch.arange(1, len(order) + 1))


def test_a_lone_busy_worker_uses_every_thread(tmp_path):
    idle, table = CoreTable(tmp_path / "cores"), CoreTable(tmp_path / "cores")
    with idle.claim():
        pass
    with table.claim():
        assert all_threads_work(Team(4, table), 4)


def test_python_runs_while_a_tape_does():
    arrived, met = longs(1), longs(1)
    running = threading.Thread(target=call, args=(Team(1, CoreTable(None)), meet, 1, arrived, 2, met))
    running.start()
    wait_until(arrived.item)
    arrived += 1
    running.join()
    assert met.all()


def test_an_idle_team_is_never_scheduled_and_ends_with_its_owner():
    before = set(threading.enumerate())
    team = Team(3, CoreTable(None))
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2 and all_threads_work(team, 3)

    def stays_asleep():
        def activity():
            return [psutil.Process(helper.native_id).num_ctx_switches() for helper in helpers]

        first = activity()
        time.sleep(0.2)
        return activity() == first and all(psutil.Process(h.native_id).status() == "sleeping" for h in helpers)

    if sys.platform == "linux":  # elsewhere, psutil cannot look at one thread
        wait_until(stays_asleep)
    del team
    gc.collect()
    wait_until(lambda: not any(helper.is_alive() for helper in helpers))


@pytest.fixture
def tables(tmp_path):
    return [CoreTable(tmp_path / "cores") for _ in range(3)]


@pytest.mark.parametrize(("cores", "expected"), [(8, [2, 3, 3]), (6, [2, 2, 2]), (2, [1, 1, 1])])
def test_busy_workers_divide_the_cores(tables, cores, expected):
    def shares():
        with tables[0].claim(), tables[1].claim(), tables[2].claim():
            return sorted(share_of(table, cores) for table in tables)

    wait_until(lambda: shares() == expected)  # A stall can let the claims expire.


def test_a_team_gives_up_threads_to_a_busy_worker_and_takes_them_back(tables):
    mine, other, _ = tables
    team, threads = Team(2, mine), longs(30)
    assert all_threads_work(team, 2)

    def runs_alone():
        with mine.claim(), other.claim():
            call(team, note_thread, len(threads), threads)
        return len(threads.unique()) == 1

    wait_until(runs_alone)
    with mine.claim(), other.claim():  # The other never renews its claim, so this one tape sees it expire.
        assert all_threads_work(team, 2)


def test_a_long_step_keeps_its_claim(tables):
    table, tasks = tables[0], 20
    with table.claim():
        first = table.stamps[table.slot].item()
        call(Team(1, table), note_thread, tasks, longs(tasks))
        assert table.stamps[table.slot] - first >= (tasks - 1) * 10**6
    assert not table.stamps.any()


def test_the_claim_of_a_killed_worker_expires(tmp_path):
    script = """if True:
        import os, sys
        from kvferry_kernels.cpu.cores import CoreTable
        with CoreTable(sys.argv[1]).claim():
            os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "cores"]).returncode == -9
    table = CoreTable(tmp_path / "cores")
    assert (table.stamps != 0).sum() == 1
    wait_until(lambda: share_of(table, 8) == 8)


def test_stamps_from_before_a_reboot_hold_nothing(tmp_path):
    (tmp_path / "cores").write_bytes((2**62).to_bytes(8, sys.byteorder) * SLOTS)
    assert share_of(CoreTable(tmp_path / "cores"), 8) == 8


def test_busy_shows_in_the_shared_file_even_if_the_step_fails(tmp_path):
    kernels = CpuKernels(torch.device("cpu"), torch.float32, str(tmp_path / "cores"))
    with pytest.raises(RuntimeError), kernels.busy():
        assert any((tmp_path / "cores").read_bytes())
        raise RuntimeError
    assert not any((tmp_path / "cores").read_bytes())


V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/box\n", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "400000 100000\n"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/unmounted\n", {"cpu/cpu.cfs_quota_us": "200000\n", **V1_PERIOD}, 2),
        ("1:cpu:/\n0::/\n", {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 16),
    ],
)
def test_cores_are_the_lesser_of_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected
