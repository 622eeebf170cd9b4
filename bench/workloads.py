"""What each workload computes, in terms that every peer can be given its own best query from."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workload:
    """A window query over `events`. Its SQL is in workloads/<name>.sql."""

    name: str
    # Enough for a gigabyte of the columns that the query reads.
    rows: int
    columns: str
    slide: int
    size: int
    # Each key's name, and its column with what that is divided by.
    keys: dict[str, tuple[str, int]]
    # Each result's name, and whether it is the count, sum or avg of `value`.
    results: dict[str, str]
    value: str | None = None
    equals: dict[str, str | int] = field(default_factory=dict)
    exceeds: dict[str, float] = field(default_factory=dict)
    mean_below: float | None = None
    looks_up_ads: bool = False

    def tables(self) -> dict[str, str]:
        """The tables to hold in memory, with their columns."""
        return {"events": self.columns} | ({"ads": "*"} if self.looks_up_ads else {})


def plain(*columns: str) -> dict[str, tuple[str, int]]:
    return {column: (column, 1) for column in columns}


SEGMENT = plain("highway", "direction") | {"segment": ("position", 5280)}

WORKLOADS = [
    Workload(
        "ysb",
        54_000_000,
        "ts, ad_id, event_type",
        10,
        10,
        plain("campaign_id"),
        {"views": "count"},
        equals={"event_type": "view"},
        looks_up_ads=True,
    ),
    Workload(
        "nyt",
        45_000_000,
        "*",
        2,
        2,
        plain("region"),
        {"trips": "count", "miles": "avg"},
        "distance",
        equals={"vendor": "VTS"},
        exceeds={"distance": 5},
    ),
    Workload("cm1", 54_000_000, "*", 1, 60, plain("category"), {"cpu": "sum"}, "cpu"),
    Workload("cm2", 40_000_000, "*", 1, 60, plain("job"), {"cpu": "avg"}, "cpu", equals={"event_type": 3}),
    Workload("sg1", 68_000_000, "*", 1, 3600, {}, {"load": "avg"}, "load"),
    Workload("sg2", 40_000_000, "*", 1, 128, plain("plug", "household", "house"), {"load": "avg"}, "load"),
    Workload("lrb1", 45_000_000, "*", 1, 300, SEGMENT, {"speed": "avg"}, "speed", mean_below=40),
    Workload("lrb2", 40_000_000, "*", 1, 30, plain("vehicle") | SEGMENT, {"reports": "count"}),
]
