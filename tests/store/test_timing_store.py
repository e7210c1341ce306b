"""The store never stops a job, and never loses a committed timing."""

import contextlib
import signal
import sqlite3
import subprocess
import sys
import warnings

import pytest
import torch
from support import conv, image
from torch import nn

import torchplan
from torchplan.errors import StoreWarning
from torchplan.native import system
from torchplan.planning import bench
from torchplan.store import timing_store
from torchplan.store.timing_store import Key, TimingStore, default_path

WRITER = """
import itertools, sys
from torchplan.store.timing_store import *
store = TimingStore(default_path())
for number in itertools.islice(itertools.count(), int(sys.argv[2])):
    own = (Key(f"{sys.argv[1]} {number}", "", ""), {"own": 1.0})
    store.add([own, (Key("", "", ""), {sys.argv[1]: 1.0})])
    print(number, flush=True)
"""


def writer(name, count):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER, name, str(count)], stdout=subprocess.PIPE
    )


def stored():
    return dict(TimingStore(default_path()).races())


def tuned(model=None, x=None, **options):
    return torchplan.tune(model or conv().eval(), image() if x is None else x, **options)


def warnings_from_two_tunings():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        tuned(), tuned(x=image(side=9))
    assert all(each.category is StoreWarning for each in seen)
    return [str(each.message) for each in seen]


def test_a_second_tune_times_nothing_and_gives_the_same_plan(monkeypatch):
    def model():
        return nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2), conv(), conv()).eval()

    first = tuned(model())
    assert first.outcome.timed and not first.outcome.remembered
    monkeypatch.setattr(bench.Bench, "time", None)
    second = tuned(model())
    assert second == first and second.outcome.remembered and not second.outcome.timed
    for rule in ({"deterministic": True}, {"max_workspace": "200KiB"}):
        assert not tuned(model(), **rule).outcome.timed


def test_equal_layers_of_another_model_are_not_timed_again():
    tuned()
    assert not tuned(nn.Sequential(nn.Identity(), conv()).eval()).outcome.timed
    assert tuned(x=image(batch=3)).outcome.timed == {"never timed": 1}


def test_a_flag_that_changes_the_answer_is_part_of_the_key():
    tuned()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        (reason,) = tuned().outcome.timed
    assert reason.startswith("timed only with switches")


def test_timings_on_denormal_data_or_a_busy_machine_are_not_stored(monkeypatch):
    assert "denormal" in str(tuned(x=image() * 1e-40).outcome.timed) and not stored()
    monkeypatch.setattr(system, "seconds_waited", lambda: 10 * bench.clock())
    assert tuned().outcome.timed and not stored()


def test_eight_processes_write_at_once():
    writers = [writer(f"p{number}", 15) for number in range(8)]
    assert [each.communicate() and each.returncode for each in writers] == [0] * 8
    races = stored()
    assert len(races) == 8 * 15 + 1 and len(races[Key("", "", "")]) == 8


@pytest.mark.parametrize("lines", [1, 7, 20])
def test_a_kill_in_mid_write_loses_nothing(lines):
    with writer("p", 10**9) as process:
        seen = [process.stdout.readline() for _ in range(lines)]
        process.send_signal(signal.SIGKILL)
        seen += process.stdout.readlines()
    assert all(Key(f"p {int(line)}", "", "") in stored() for line in seen)
    assert warnings_from_two_tunings() == []


@pytest.mark.parametrize("damage", ["all", "tail", "truncated", "foreign"])
def test_a_damaged_file_is_replaced_by_what_can_be_read(damage):
    path = default_path()
    TimingStore(path).add((Key(f"{n:0200}", "", ""), {"a": 1.0}) for n in range(300))
    data = path.read_bytes()
    half = len(data) // 8192 * 4096
    if damage == "foreign":
        path.unlink()
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE other (x)")
    else:
        spoilt = {"all": b"x" * 9999, "tail": data[:half].ljust(len(data), b"x")}
        path.write_bytes(spoilt.get(damage, data[:half]))
    (warning,) = warnings_from_two_tunings()
    assert "new one" in warning and path.with_suffix(".sqlite.damaged").exists()
    assert not tuned().outcome.timed
    assert damage != "tail" or Key(f"{0:0200}", "", "") in stored()


def test_a_newer_format_is_left_as_it_is():
    tuned(x=image(side=5))
    with contextlib.closing(sqlite3.connect(default_path())) as database:
        database.execute("PRAGMA user_version = 99")
    before = default_path().read_bytes()
    (warning,) = warnings_from_two_tunings()
    assert "format version 99" in warning and default_path().read_bytes() == before


@pytest.mark.parametrize("pragma", ["query_only = ON", "max_page_count = 1"])
def test_a_read_only_store_or_a_full_disk_still_serves(pragma, monkeypatch):
    tuned()
    before, connect = stored(), sqlite3.connect

    def restricted(*arguments, **keywords):
        database = connect(*arguments, **keywords)
        database.execute(f"PRAGMA {pragma}")
        return database

    monkeypatch.setattr(sqlite3, "connect", restricted)
    with pytest.warns(StoreWarning, match="Cannot write") as seen:
        for side in range(3, 9):
            tuned(x=image(side=side))
    assert len(seen) == 1 and not tuned().outcome.timed and before.items() <= stored().items()


def test_a_folder_that_cannot_be_made(monkeypatch):
    monkeypatch.setenv("TORCHPLAN_CACHE", f"{__file__}/cache")
    assert len(warnings_from_two_tunings()) == 1


def test_the_size_is_bounded_and_the_newest_stay(monkeypatch):
    monkeypatch.setattr(timing_store, "MOST_BYTES", 200_000)
    keys = [Key(f"{number:0300}", "", "") for number in range(1500)]
    TimingStore(default_path()).add((key, {"a": 1.0}) for key in keys)
    assert default_path().stat().st_size <= 200_000
    assert keys[-1] in stored() and keys[0] not in stored()


def test_a_version_1_store_opens_whole():
    default_path().parent.mkdir()
    with contextlib.closing(sqlite3.connect(default_path())) as database:
        database.executescript("""
            PRAGMA application_id = 1953524846; PRAGMA user_version = 1;
            CREATE TABLE races (problem TEXT NOT NULL, conditions TEXT NOT NULL,
                context TEXT NOT NULL, seconds TEXT NOT NULL, used INTEGER NOT NULL,
                PRIMARY KEY (problem, conditions, context));
            INSERT INTO races
                VALUES ('{"op":"conv2d"}', '{}', '{"threads":2}', '{"torch": 0.5}', 20000);
        """)
    assert stored() == {Key('{"op":"conv2d"}', "{}", '{"threads":2}'): {"torch": 0.5}}
