"""Frames and functions give their instants in the session's time zone."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
import tailrace

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "+05:30"])
def test_the_zone_may_be_set_after_a_frame_is_registered(zone):
    frame = pa.table({"ts": pa.array([NOON], pa.timestamp("us", "Asia/Tokyo"))})
    with tailrace.connect() as db:
        db.register("t", frame)
        db.create_function("same", lambda ts: ts, ["TIMESTAMPTZ"], "TIMESTAMPTZ")
        db.sql(f"SET time_zone = '{zone}'")
        [(ts, hour, through_function)] = db.sql("SELECT ts, hour(ts), hour(same(ts)) FROM t").fetchall()
    assert (ts, ts.utcoffset(), hour, through_function) == (NOON, timedelta(hours=5.5), 17, 17)
