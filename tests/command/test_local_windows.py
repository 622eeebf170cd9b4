"""Windows around the changes of some zones' clocks, against a model that takes each row's local time."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

# Each zone with a day on which its clock is put forward, and one on which it is set back.
CHANGES = {
    "America/Los_Angeles": ["2021-03-14", "2021-11-07"],
    "America/Sao_Paulo": ["2017-10-15", "2018-02-18"],
    "Australia/Adelaide": ["2026-10-04", "2026-04-05"],
    "Australia/Lord_Howe": ["2026-10-04", "2026-04-05"],
    "Asia/Pyongyang": ["2018-05-05", "2015-08-15"],
}
# The function, and its slide and size in minutes.
WINDOWS = [("TUMBLE", size, size) for size in [10, 45, 60, 120, 480, 1440]] + [
    ("HOP", 120, 360),
    ("HOP", 180, 60),
    ("CUMULATE", 180, 720),
]


def bounds(function, slide, size, local):
    """The windows that hold a local time, in minutes."""
    if function == "CUMULATE":
        start = local - local % size
        return [(start, end) for end in range(start + slide, start + size + 1, slide) if end > local]
    return [(start, start + size) for start in range(local - local % slide, local - size, -slide)]


@pytest.mark.parametrize("name", CHANGES)
def test_rows_fall_in_the_windows_of_their_local_time(tailrace, write, name):
    zone, rng = ZoneInfo(name), random.Random(1)
    days = [datetime.fromisoformat(day).replace(tzinfo=zone).astimezone(UTC) for day in CHANGES[name]]
    times = [(day + timedelta(minutes=rng.randrange(-600, 900))).astimezone(zone) for day in days for _ in range(300)]
    # The second pass of a repeated time has rules of its own, which local_windows.slt shows.
    times = [time for time in times if not time.fold]
    write("t.csv", "ts\n" + "".join(f"{time.isoformat()}\n" for time in times))
    for function, slide, size in WINDOWS:
        minutes = (int(time.replace(tzinfo=UTC).timestamp()) // 60 for time in times)
        counts = Counter(window for local in minutes for window in bounds(function, slide, size, local))
        lengths = ", ".join(f"INTERVAL '{length} minutes'" for length in dict.fromkeys([slide, size]))
        query = f"""SET time_zone = '{name}';
            SELECT count(*), count(*) FILTER (WHERE ts >= window_start AND ts < window_end)
            FROM {function}('t.csv', ts, {lengths}) GROUP BY window_start, window_end ORDER BY window_end"""
        assert tailrace.lines(query) == [f"{count},{count}" for _, count in sorted(counts.items())], query
        in_panes = query.replace("FILTER (WHERE ts >= window_start AND ts < window_end)", "")
        assert tailrace.lines(in_panes) == tailrace.lines(query), query
