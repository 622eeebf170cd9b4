"""Keeps the shortest drive from a depot to each town up to date, and prints what changes as roads open and close.

Run it from the repository's root, with the Python package installed:

    python examples/routes.py
"""

import tailrace

SCHEMA = """
CREATE TABLE roads (origin TEXT, destination TEXT, km INT, PRIMARY KEY (origin, destination));

INSERT INTO roads VALUES ('Depot', 'Ash', 4), ('Ash', 'Birch', 3), ('Depot', 'Birch', 9), ('Birch', 'Cedar', 5),
  ('Cedar', 'Ash', 2);

CREATE MATERIALIZED VIEW shortest AS
WITH RECURSIVE reached(town, km) AS (
  SELECT town, min(km) FROM (
    SELECT 'Depot' AS town, 0 AS km
    UNION ALL SELECT destination, reached.km + roads.km FROM reached JOIN roads ON origin = town
  ) GROUP BY town
) SELECT * FROM reached;
"""

ROADWORKS = [
    "INSERT INTO roads VALUES ('Cedar', 'Elm', 6)",
    "DELETE FROM roads WHERE origin = 'Ash' AND destination = 'Birch'",
    "DELETE FROM roads WHERE origin = 'Birch' AND destination = 'Cedar'",
]


def show(batch: tailrace.Batch) -> None:
    """Prints the rows that go, marked -, and those that come, marked +, town by town."""
    for op, town, km in sorted(batch, key=lambda row: row[1]):
        print(f"  {op} {town} {km} km")


with tailrace.connect() as db:
    db.execute(SCHEMA)
    with db.subscribe("shortest") as subscription:
        # The first batch has the view's rows. Each write here changes the view, so one more batch follows it.
        batches = iter(subscription)
        print("At first")
        show(next(batches))
        for statement in ROADWORKS:
            print(statement)
            db.execute(statement)
            show(next(batches))
