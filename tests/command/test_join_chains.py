"""Long chains of joins that read each side more than once. Planning that doubled with each link would never end."""

import pytest

LINKS = range(1, 51)
VALUES = ", ".join(f"t{n}.v AS v{n}" for n in [0, *LINKS])


def chain(link, separator=" "):
    return separator.join(link.format(n=n, before=n - 1) for n in LINKS)


QUERIES = {
    "full": f"SELECT {VALUES} FROM t0 " + chain("FULL JOIN t{n} ON t{before}.k = t{n}.k"),
    "full with a rest": f"SELECT {VALUES} FROM t0 "
    + chain("FULL JOIN t{n} ON t{before}.k = t{n}.k AND t{before}.v < t{n}.v"),
    "full using": f"SELECT k, {VALUES} FROM t0 " + chain("FULL JOIN t{n} USING (k)"),
    "left": f"SELECT {VALUES} FROM t0 " + chain("LEFT JOIN t{n} ON t{before}.k + 0 = t{n}.k"),
    "right using": f"SELECT k, {VALUES} FROM t0 " + chain("RIGHT JOIN t{n} USING (k)"),
    "semi": "SELECT * FROM t0 WHERE " + chain("EXISTS (SELECT 1 FROM t{n} WHERE k = t0.k AND v >= t0.v)", " AND "),
    "anti": "SELECT * FROM t0 WHERE " + chain("NOT EXISTS (SELECT 1 FROM t{n} WHERE k = t0.k + 1)", " AND "),
    "subqueries in WHERE": "SELECT * FROM t0 WHERE "
    + chain("v <= (SELECT count(*) FROM t{n} WHERE k > t0.k)", " AND "),
    "subqueries": "SELECT " + chain("(SELECT sum(v) FROM t{n} WHERE k > t0.k) AS s{n}", ", ") + " FROM t0",
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_view_of_fifty_joins_equals_its_query(tailrace, name):
    query = QUERIES[name]
    table = "CREATE TABLE t{0} (k INT, v INT); INSERT INTO t{0} VALUES ({1}, {0}), (5, {0}), (NULL, 1);"
    setup = "".join(table.format(n, n % 3) for n in [0, *LINKS])
    # The second view is compared with the first, to share its arrangements.
    views = f"CREATE MATERIALIZED VIEW one AS {query}; CREATE MATERIALIZED VIEW two AS {query};"
    changes = "INSERT INTO t1 VALUES (7, 7); DELETE FROM t30 WHERE k = 0;"
    maintained = tailrace.lines(setup + views + changes + "SELECT * FROM two")
    assert maintained
    assert sorted(maintained) == sorted(tailrace.lines(setup + changes + query))
