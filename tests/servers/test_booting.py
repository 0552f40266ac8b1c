"""Slow boots, boots that hang, and boots that the machine has no memory for."""

import sys
from contextlib import closing
from dataclasses import replace

import pytest

from tests.servers.test_pool import CONTROL, SCRIPT, TESTED, room_for, survivors
from tqconf.machine import host_memory
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.servers import pool
from tqconf.servers.booting import BootWatch, TimeLimits
from tqconf.servers.pool import DoesNotBoot, ServerPool
from tqconf.servers.process import Command, WorkDone

QUICK = TimeLimits(silence=0.15)  # so a boot may be idle for 1.5 s
HANG = "sleep 600"


def servers(folder, tested="", control="", limits=QUICK, say=lambda line: None, capacity=1, **command):
    """Each server first runs its lines of shell."""

    class Wrapped:
        boots_side_by_side = True

        def command(self, recipe, port):
            first = tested if recipe.settings.cache else control
            return Command(["sh", "-c", f"echo pids $$\n{first}\nexec {sys.executable} {SCRIPT} {port} ok"], **command)

    return closing(ServerPool(Wrapped(), room_for(capacity), [TESTED, CONTROL], folder, limits, say))


def boots(folder):
    return [log.stem.partition("-")[2] for log in sorted(folder.glob("*.log"))]


def test_boot_that_makes_progress_is_not_hung_and_shows_it(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "PROGRESS_SECONDS", 1)
    bar = r"for share in 1 2 3 4 5 6 7 8; do printf '\rfetching %s0%%' $share; sleep 0.5; done"
    lines = []

    with servers(tmp_path, tested=bar, say=lines.append) as running:
        running.get(TESTED)

    assert boots(tmp_path) == ["4bit_nc"]
    assert any("is booting" in line and "of CPU time" in line and ": fetching" in line for line in lines)


class Working:
    """A process that does the same in each second."""

    age = 0

    def __init__(self, **each_second):
        self._each_second = each_second

    def work(self):
        return WorkDone(**{name: amount * self.age for name, amount in self._each_second.items()})


@pytest.mark.parametrize(
    ("each_second", "minutes", "limit"),
    [
        ({"cpu_seconds": 0.001}, 51, "no progress"),
        ({"cpu_seconds": 1}, 61, "--tq-boot-timeout"),
        ({"moved_bytes": 10**8}, 61, "--tq-boot-timeout"),
        ({"lines": 1}, 61, "--tq-boot-timeout"),
        ({"stored_bytes": 10**6}, None, None),
    ],
    ids=["waits", "compiles", "loads", "talks", "downloads"],
)
def test_how_long_a_boot_may_take_by_default(each_second, minutes, limit):
    process = Working(**each_second)
    watch = BootWatch(process, TimeLimits(pool.DEFAULT_SECONDS))

    for minute in range(1, 600):
        process.age = 60 * minute
        if overdue := watch.overdue():
            break

    assert (minute == minutes and limit in overdue) if limit else overdue is None


def test_boot_that_paid_for_cold_caches_gets_a_second_try(tmp_path):
    with servers(tmp_path, tested=f"test -e warm || {HANG}", control="touch warm") as running:
        running.get(TESTED)

    assert boots(tmp_path) == ["4bit_nc", "4bit_nc-control", "4bit_nc"]


def test_boot_that_runs_out_of_time_twice_beside_a_control_is_the_builds_fault(tmp_path):
    with servers(tmp_path, tested=HANG) as running:
        for _ in range(2):
            with pytest.raises(Violation, match=r"no progress for 1\.5 s.*warm caches"):
                running.get(TESTED)

    assert boots(tmp_path) == ["4bit_nc", "4bit_nc-control", "4bit_nc"]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("spec", [TESTED, replace(TESTED, control=None, explains_failures=False)])
def test_boot_that_runs_out_of_time_convicts_nobody_unless_a_control_boots(tmp_path, spec):
    with servers(tmp_path, HANG, HANG, capacity=2) as running:
        for _ in range(2):
            with pytest.raises(DoesNotBoot, match="try a longer --tq-boot-timeout"):
                running.get(spec)

    assert len(boots(tmp_path)) == 2


def test_boot_that_the_guard_stopped_is_not_repeated(tmp_path):
    with servers(tmp_path, HANG, spare_bytes=2**60) as running:
        for _ in range(3):
            with pytest.raises(HarnessError, match="memory ran low"):
                running.get(TESTED)

    assert boots(tmp_path) == ["4bit_nc"]


def test_boot_that_the_kernel_killed_for_memory_is_not_the_builds_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "oom_kills", lambda: len(list(tmp_path.glob("killed"))))

    with servers(tmp_path, tested="touch killed; kill -9 $$") as running:
        for _ in range(2):
            with pytest.raises(HarnessError, match="ran out of memory"):
                running.get(TESTED)

    assert boots(tmp_path) == ["4bit_nc"]


def test_server_that_ran_out_of_memory_while_serving_stays_down(tmp_path, monkeypatch):
    with servers(tmp_path, limits=TimeLimits(30)) as running:
        server = running.get(TESTED)
        kills = host_memory.oom_kills()
        monkeypatch.setattr(host_memory, "oom_kills", lambda: kills + 1)
        with pytest.raises(HarnessError, match="ran out of memory"):
            server.generate([666], 1)
        with pytest.raises(HarnessError, match="ran out of memory"):
            running.get(TESTED)

    assert boots(tmp_path) == ["4bit_nc"]


def test_server_without_room_is_named_up_front_and_never_started(tmp_path):
    lines = []

    with servers(tmp_path, say=lines.append, capacity=0) as running:
        assert lines == ["no room for a server: no more"] * 2
        with pytest.raises(DoesNotBoot, match="no room"):
            running.get(TESTED)

    assert boots(tmp_path) == []
