"""Seeded random tables, queries and writes, on whose results SQL leaves an engine no choice.

Values come from small sets, so that joins match and groups repeat, and about one in six is NULL. Every DOUBLE is a
multiple of a quarter, so its sums are exact in any order. `LIMIT` and `ROWS` frames get an order with no ties.

Where PostgreSQL needs other words than Tailrace, the text has both (see `either`), and `spell` picks one.
"""

import datetime
import random
import re
from dataclasses import dataclass, field
from decimal import Decimal

VALUES = {
    "int": list(range(-1, 7)),
    "decimal": [Decimal(text) for text in ["-1.50", "0.00", "0.25", "1.00", "2.00", "3.10", "4.00"]],
    "double": [-2.0, 0.0, 0.25, 1.0, 1.5, 3.0],
    "text": ["a", "ab", "b", "B", "ba", "c d", "é"],
    "date": [datetime.date(2026, 2, 26) + datetime.timedelta(days) for days in range(6)],
}
SQL_TYPES = {"int": "INT", "decimal": "DECIMAL(9, 2)", "double": "DOUBLE PRECISION", "text": "TEXT", "date": "DATE"}
# Each column of every table, with its kind and its type.
COLUMNS = [
    ("id", "int", "BIGINT"),
    ("a", "int", "INT"),
    ("b", "int", "INT"),
    ("c", "int", "BIGINT"),
    ("m", "decimal", SQL_TYPES["decimal"]),
    ("f", "double", SQL_TYPES["double"]),
    ("s", "text", "TEXT"),
    ("d", "date", "DATE"),
]
KINDS = ["int"] * 6 + ["text", "text", "decimal", "double", "date"]
COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]


def either(ours, theirs):
    """Returns text that is `ours` for Tailrace and `theirs` for PostgreSQL."""
    return f"«{ours}¦{theirs}»"


def spell(sql, for_postgres):
    count = 1
    while count:
        sql, count = re.subn("«([^«¦»]*)¦([^«¦»]*)»", r"\2" if for_postgres else r"\1", sql)
    return sql


def literal(value, kind):
    if value is None or kind == "double":
        return f"CAST({'NULL' if value is None else value} AS {SQL_TYPES[kind]})"
    return {"text": f"'{value}'", "date": f"DATE '{value}'"}.get(kind, f"({value})" if str(value) < "0" else str(value))


def row_literal(row):
    return f"({', '.join(literal(value, kind) for value, (_, kind, _) in zip(row, COLUMNS, strict=True))})"


@dataclass
class Table:
    name: str
    has_key: bool
    rows: list = field(default_factory=list)

    def declaration(self, with_key):
        columns = [f"{name} {sql_type}" for name, _, sql_type in COLUMNS]
        return f"CREATE TABLE {self.name} ({', '.join(columns + ['PRIMARY KEY (id)'] * (with_key and self.has_key))})"


@dataclass(frozen=True)
class Value:
    """A column or an expression that a query may use."""

    sql: str
    kind: str
    # Rows that agree in all such columns agree in all the others too.
    identifies: bool = True


@dataclass
class Scope:
    """What an expression may name: its own query's values, and those of the queries around it."""

    local: list
    outer: list = field(default_factory=list)
    # How many more levels of subqueries it may have.
    depth: int = 0

    def flat(self):
        return Scope(self.local, self.outer)


class Generator(random.Random):
    def __init__(self, seed, tables=()):
        super().__init__(seed)
        self.tables = list(tables)
        self.ctes = []
        self.aliases = 0

    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        """Calls one of some functions, each of which comes after its weight."""
        return self.choices(options[1::2], options[::2])[0]()

    def some(self, least, most, make):
        return [make() for _ in range(self.randint(least, most))]

    def alias(self):
        self.aliases += 1
        return f"r{self.aliases}"

    # Data

    def make_tables(self):
        """Returns five tables whose sizes differ enough to decide the order of joins. One may be empty."""
        sizes = [self.choice([0, 1, 2]), 5, 8, 14, 30]
        self.shuffle(sizes)
        tables = [Table(f"t{number}", has_key=number < 3) for number in range(5)]
        for table, size in zip(tables, sizes, strict=True):
            table.rows = [self.row(key) for key in self.sample(range(size + 3), size)]
            if not table.has_key:
                table.rows += table.rows[: size // 4]
        return tables

    def row(self, key):
        return (key, *(None if self.chance(0.16) else self.choice(VALUES[kind]) for _, kind, _ in COLUMNS[1:]))

    # Expressions

    def constant(self, kind):
        return literal(None if self.chance(0.04) else self.choice(VALUES[kind]), kind)

    def column(self, values, kind):
        found = [value.sql for value in values if value.kind == kind]
        return self.choice(found) if found else f"CAST({self.constant(kind)} AS {SQL_TYPES[kind]})"

    def operand(self, scope, kind):
        return self.column(scope.outer if scope.outer and self.chance(0.12) else scope.local, kind)

    def expr(self, scope, kind, size=2):
        if size == 0 or self.chance(0.55):
            return self.operand(scope, kind)

        def part(kind=kind):
            return self.constant(kind) if self.chance(0.3) else self.expr(scope, kind, size - 1)

        return self.pick(
            *(4, lambda: self.computation(scope, kind, part)),
            *(1, lambda: f"coalesce({self.operand(scope, kind)}, {part()})"),
            *(0.5, lambda: f"nullif({self.operand(scope, kind)}, {part()})"),
            *(0.5, lambda: f"{self.choice(['greatest', 'least'])}({self.operand(scope, kind)}, {part()})"),
            *(1, lambda: f"CASE WHEN {self.condition(scope, size - 1)} THEN {part()} ELSE {part()} END"),
            *(2 * bool(scope.depth), lambda: self.scalar_subquery(scope, kind)),
        )

    def computation(self, scope, kind, part):
        first = self.operand(scope, kind)
        if kind == "text":
            return self.choice([f"({first} || {part()})", f"upper(substr({first}, 2))", f"substr({first}, 1, 1)"])
        if kind == "date":
            return f"({first} + {self.randint(1, 3)})"
        if kind != "int":
            return self.choice([f"({first} + {part()})", f"({first} - {part('int')})", f"({first} * 2)"])
        divisor = self.operand(scope, "int")
        guarded = f"CASE WHEN {divisor} <> 0 THEN {first} / {divisor} END"
        return self.pick(
            *(4, lambda: f"({first} {self.choice('+-')} {part()})"),
            *(1, lambda: f"({first} {self.choice('*%/')} {self.randint(2, 3)})"),
            *(1, lambda: self.choice([f"abs({first})", f"(- {first})", f"length({self.operand(scope, 'text')})"])),
            *(1, lambda: either(guarded, f"({first} / nullif({divisor}, 0))")),
        )

    def condition(self, scope, size=2):
        kind = self.choice(KINDS)
        negation = self.choice(["", "NOT "])

        def value():
            return self.expr(scope, kind, min(size, 1))

        def other():
            return self.constant(kind) if self.chance(0.6) else value()

        def part():
            return self.condition(scope, size - 1)

        return self.pick(
            *(6, lambda: f"{value()} {self.choice(COMPARISONS)} {other()}"),
            *(1.5, lambda: f"{value()} IS {negation}NULL"),
            *(1, lambda: f"{value()} IS {negation}DISTINCT FROM ({other()})"),
            *(1, lambda: f"{value()} {negation}BETWEEN {other()} AND {other()}"),
            *(1, lambda: f"{value()} {negation}IN ({', '.join(self.some(1, 4, other))})"),
            *(0.5, lambda: f"{self.operand(scope, 'text')} {negation}LIKE '{self.choice(['a%', '%a', '_', '%b%'])}'"),
            *(0.5, lambda: self.guarded_condition(scope)),
            *(3 * bool(size), lambda: f"{negation}(({part()}) {self.choice(['AND', 'OR', 'OR'])} ({part()}))"),
            *(0.5 * bool(size), lambda: f"({part()}) IS {negation}{self.choice(['TRUE', 'FALSE'])}"),
            *(6 * bool(scope.depth), lambda: self.subquery_test(scope)),
        ).join("()")

    def guarded_condition(self, scope):
        """A division after the test that protects it. PostgreSQL does not promise to keep that order."""
        divisor, dividend = self.operand(scope, "int"), self.operand(scope, "int")
        return f"{divisor} <> 0 AND {dividend} / {either(divisor, f'nullif({divisor}, 0)')} < 2"

    def link(self, left, right, may_be_loose=True):
        """A condition between two sets of values. A loose one, such as `<`, may match many rows."""
        shared = [kind for kind in KINDS if all(any(value.kind == kind for value in side) for side in (left, right))]
        kind = self.choice(shared or ["int"])
        # An integer is sometimes compared with a number of another type.
        kinds = [kind, self.choice(["decimal", "double"]) if kind == "int" and self.chance(0.06) else kind]
        x, y = (self.expr(Scope(side), kind, self.chance(0.3)) for side, kind in zip((left, right), kinds, strict=True))
        if self.chance(0.5):
            x, y = y, x
        return self.pick(
            *(10, lambda: f"{x} = {y}"),
            *(2, lambda: f"{x} IS NOT DISTINCT FROM ({y})"),
            *(1.5 * (kind != "text"), lambda: f"{x} BETWEEN {y} AND {y} + {self.randint(0, 1)}"),
            *(2 * may_be_loose, lambda: f"{x} {self.choice(COMPARISONS[1:])} {y}"),
            *(may_be_loose, lambda: f"({x} = {y} OR {self.link(left, right, False)})"),
        )

    def aggregate(self, scope, kind):
        """An aggregate of the scope's own rows. Its argument names one of their columns, whatever else it names."""
        columns = [value for value in scope.local if value.kind == kind]
        argument = self.expr(Scope(columns), kind, 1) if columns else None
        distinct = "DISTINCT " * self.chance(0.2)
        only = f" FILTER (WHERE {self.condition(Scope(scope.local), 0)})" * self.chance(0.15)
        if kind == "int" and (not columns or self.chance(0.4)):
            return self.choice([f"count(*){only}", f"count({distinct}{self.choice(scope.local).sql}){only}"])
        if not columns:
            return f"CASE WHEN count(*) > 1 THEN {self.constant(kind)} END"
        if kind in ("text", "date") or self.chance(0.5):
            return f"{self.choice(['min', 'max'])}({argument}){only}"
        total = f"sum({distinct}{argument}){only}"
        return either(total, f"CAST({total} AS BIGINT)") if kind == "int" else total

    def window_call(self, scope, kind, total_order):
        """A call with OVER. All of a query's calls that can tell peers apart share `total_order`."""
        argument, key = self.column(scope.local, kind), self.choice(scope.local)
        function = self.choice(["min", "max"] + ["sum"] * (kind not in ("text", "date")) + ["count"] * (kind == "int"))
        partition = f"PARTITION BY {self.choice(scope.local).sql} " * self.chance(0.6)
        order = f"{partition}ORDER BY {self.direction(key.sql)}"
        positional = [f"{name}({argument})" for name in ("lag", "lead")] + ["row_number()"] * (kind == "int")
        framed = self.choice([function, function, "first_value", "last_value"])
        call = self.pick(
            *(1, lambda: f"{function}({argument}) OVER ({partition})"),
            *(1, lambda: f"{function}({argument}) OVER ({order})"),
            *(2 * (key.kind == "int"), lambda: f"{function}({argument}) OVER ({order} RANGE {self.frame()})"),
            *(2, lambda: f"{framed}({argument}) OVER ({total_order} ROWS {self.frame()})"),
            *(2, lambda: f"{self.choice(positional)} OVER ({total_order})"),
            *(kind == "int", lambda: f"{self.choice(['rank', 'dense_rank'])}() OVER ({order})"),
        )
        return either(call, f"CAST({call} AS BIGINT)") if kind == "int" else call

    def frame(self):
        bounds = ["UNBOUNDED PRECEDING", "2 PRECEDING", "1 PRECEDING", "CURRENT ROW", "1 FOLLOWING", "3 FOLLOWING"]
        start = self.randrange(len(bounds))
        return f"BETWEEN {bounds[start]} AND {self.choice([*bounds[max(start, 1) :], 'UNBOUNDED FOLLOWING'])}"

    def direction(self, term):
        return term + self.choice(["", "", " DESC"]) + self.choice(["", "", " NULLS FIRST", " NULLS LAST"])

    # Subqueries

    def visible(self, scope):
        """The values that a subquery may name. One subquery in four names none."""
        return scope.local + scope.outer if self.chance(0.75) else []

    def scalar_subquery(self, scope, kind):
        outer = self.visible(scope)
        if self.chance(0.25):
            return f"({self.select([kind], outer, scope.depth - 1)} ORDER BY {self.direction('1')} LIMIT 1)"
        source, inner = self.filtered(outer, scope.depth - 1, 2)
        return f"(SELECT {self.aggregate(inner, kind)} {source})"

    def subquery_test(self, scope):
        kind, negation = self.choice(KINDS), self.choice(["", "NOT "])
        value, rows = self.expr(scope.flat(), kind, 1), self.query([kind], self.visible(scope), scope.depth - 1)
        return self.pick(
            *(3, lambda: f"{negation}EXISTS ({rows})"),
            *(4, lambda: f"{value} {negation}IN ({rows})"),
            *(1, lambda: f"{value} {self.choice(COMPARISONS)} {self.choice(['ANY', 'ALL'])} ({rows})"),
        )

    def row_test(self, scope):
        kinds = self.choices(KINDS, k=2)
        values = ", ".join(self.operand(scope, kind) for kind in kinds)
        return f"({values}) {self.choice(['', 'NOT '])}IN ({self.query(kinds, self.visible(scope), scope.depth - 1)})"

    # FROM

    def table_values(self, table, alias):
        return [Value(f"{alias}.{name}", kind, name == "id" or not table.has_key) for name, kind, _ in COLUMNS]

    def source(self, outer, depth):
        """Returns a table, a WITH query or a subquery under a new alias, and its columns."""
        alias = self.alias()
        if self.ctes and self.chance(0.4):
            text, kinds = self.choice(self.ctes)
        elif depth and self.chance(0.2):
            kinds = ["int", *self.some(1, 2, lambda: self.choice(KINDS))]
            text = f"({self.query(kinds, outer if self.chance(0.3) else [], depth - 1)})"
        else:
            table = self.choice(self.tables)
            return f"{table.name} {alias}", self.table_values(table, alias)
        return f"{text} {alias}", [Value(f"{alias}.x{index}", kind) for index, kind in enumerate(kinds)]

    def joins(self, count, outer, depth, may_be_loose):
        """Returns a tree of explicit joins over `count` sources, and its columns."""
        if count == 1:
            return self.source(outer, depth)
        right_count = self.randint(1, count - 1) if self.chance(0.25) else 1
        left_text, left = self.joins(count - right_count, outer, depth, may_be_loose and self.chance(0.5))
        if right_count == 1 and depth and self.chance(0.08):
            alias, kinds = self.alias(), ["int", self.choice(KINDS)]
            lateral = f"{self.choice(['', 'LEFT '])}JOIN LATERAL ({self.query(kinds, left, 0)}) {alias} ON true"
            return f"{left_text} {lateral}", left + [Value(f"{alias}.x{at}", kind) for at, kind in enumerate(kinds)]
        right_text, right = self.joins(right_count, outer, depth, False)
        right_text = f"({right_text})" if right_count > 1 else right_text
        kind = self.choice(["", "", "", "", "LEFT", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
        terms = [self.link(left, right, may_be_loose), *(self.link(left, right) for _ in range(self.chance(0.2)))]
        if self.chance(0.3):
            # A subquery in the condition of a RIGHT or FULL join may name only one side.
            sides = self.choice([left, right] + [left + right] * (kind not in ("RIGHT", "FULL")))
            terms.append(self.condition(Scope(sides, [], depth and self.chance(0.4)), 1))
        self.shuffle(terms)
        on = " AND ".join(terms)
        if kind in ("SEMI", "ANTI"):
            test = f"{'NOT ' * (kind == 'ANTI')}EXISTS (SELECT FROM {right_text} WHERE {on})"
            theirs = f"JOIN LATERAL (SELECT WHERE {test}) {self.alias()} ON true"
            return f"{left_text} {either(f'{kind} JOIN {right_text} ON {on}', theirs)}", left
        if kind == "FULL":
            # PostgreSQL needs an equality between the sides, so it gets one that always holds.
            always = (f"pg_catalog.num_nulls({side[0].sql}) * 0" for side in (left, right))
            on += either("", " AND " + " = ".join(always))
        return f"{left_text} {kind} JOIN {right_text} ON {on}", left + right

    def filtered(self, outer, depth, most_tables):
        """Returns FROM and WHERE, and the scope of the clauses after them."""
        count = min(self.choice([1, 1, 1, 2, 2, 2, 3, 3, 4, 5]), most_tables)
        if self.chance(0.3):
            # Each source is linked with an earlier one. They are then shuffled, so that neighbours may have no link.
            sources = [self.source(outer, depth) for _ in range(count)]
            terms = [self.link(self.choice(sources[:at])[1], sources[at][1], at == 1) for at in range(1, count)]
            self.shuffle(sources)
            text, local = ", ".join(text for text, _ in sources), [value for _, part in sources for value in part]
        else:
            (text, local), terms = self.joins(count, outer, depth, True), []
        scope = Scope(local, outer, depth)
        terms += [self.link(local, outer) for _ in range(self.choice([1, 1, 1, 2]) if outer else 0)]
        terms += [self.condition(scope) for _ in range(self.choice([0, 0, 1] if outer else [0, 0, 1, 1, 1, 2]))]
        terms += [self.row_test(scope) for _ in range(depth and self.chance(0.04))]
        self.shuffle(terms)
        return f"FROM {text}" + f" WHERE {' AND '.join(terms)}" * bool(terms), scope

    # Queries

    def select(self, kinds, outer, depth, most_tables=2):
        """One SELECT, whose results are x0, x1 and so on."""
        source, scope = self.filtered(outer, depth, most_tables)
        if self.chance(0.3):
            keys = self.sample(scope.local, min(self.choice([0, 1, 1, 1, 2]), len(scope.local)))
            calls = [Value(self.aggregate(scope, kind), kind) for kind in [*kinds, "int"]]
            source += f" GROUP BY {', '.join(key.sql for key in keys)}" * bool(keys)
            groups = Scope([Value(key.sql, key.kind) for key in keys] + calls)
            # PostgreSQL makes one group if there is HAVING, even if no result is an aggregate.
            if self.chance(0.25) or not keys:
                source += f" HAVING {self.condition(groups, 1) if self.chance(0.5) else 'count(*) >= 0'}"
            scope = groups
        results = [self.expr(scope, kind) for kind in kinds]
        if self.chance(0.15):
            terms = [self.choice(scope.local), *(value for value in scope.local if value.identifies)]
            partition = f"PARTITION BY {self.choice(scope.local).sql} " * self.chance(0.6)
            order = f"{partition}ORDER BY {', '.join(self.direction(term.sql) for term in terms)}"
            for at in self.sample(range(len(kinds)), min(len(kinds), 2)):
                results[at] = self.window_call(scope, kinds[at], order)
        results = ", ".join(f"{result} AS x{at}" for at, result in enumerate(results))
        return f"SELECT {'DISTINCT ' * self.chance(0.12)}{results} {source}"

    def total_order(self, kinds):
        positions = self.sample(range(1, len(kinds) + 1), len(kinds))
        return f" ORDER BY {', '.join(self.direction(str(position)) for position in positions)}"

    def query(self, kinds, outer, depth, most_tables=2, may_limit=True):
        text = self.select(kinds, outer, depth, most_tables)
        while self.chance(0.13):
            operator = self.choice(["UNION", "UNION", "EXCEPT", "INTERSECT"]) + self.choice(["", " ALL"])
            text += f" {operator} {self.select(kinds, outer, 0)}"
        if may_limit and self.chance(0.1):
            text += self.total_order(kinds) + self.limit()
        return text

    def limit(self):
        return f" LIMIT {self.choice([0, 1, 2, 3, 5, 10])}" + " OFFSET 1" * self.chance(0.25)

    def statement(self):
        """Returns a whole query, and whether the order of its rows is fixed."""
        definitions = []
        for _ in range(self.choice([0, 0, 0, 0, 1, 2])):
            name, kinds = self.alias(), ["int", *self.some(1, 3, lambda: self.choice(KINDS))]
            definitions.append(f"{name} AS ({self.query(kinds, [], 1)})")
            self.ctes.append((name, kinds))
        kinds = self.some(1, 4, lambda: self.choice(KINDS))
        text = self.query(kinds, [], self.choice([0, 1, 1, 1, 2]), 5, may_limit=False)
        is_ordered = self.chance(0.25)
        text += (self.total_order(kinds) + self.limit() * self.chance(0.6)) * is_ordered
        return f"WITH {', '.join(definitions)} " * bool(definitions) + text, is_ordered

    # Writes

    def new_value(self, scope, kind):
        """A value that stays small however often it is computed from earlier ones."""
        value = self.expr(scope, kind)
        bounded = {"int": f"{value} % 7", "text": f"substr({value}, 1, 2)", "date": value}
        return bounded.get(kind, f"least(greatest({value}, -2), 4)")

    def assignments(self, scope):
        columns = self.sample(COLUMNS[1:], self.randint(1, 3))
        return ", ".join(f"{name} = {self.new_value(scope, kind)}" for name, kind, _ in columns)

    def write(self):
        """Returns an INSERT, an UPDATE or a DELETE that cannot fail."""
        table = self.choice(self.tables)
        scope = Scope(self.table_values(table, table.name), [], self.chance(0.4))
        return self.pick(
            *(4, lambda: self.insert(table, scope)),
            *(4, lambda: f"UPDATE {table.name} SET {self.assignments(scope)} WHERE {self.condition(scope)}"),
            *(2, lambda: f"DELETE FROM {table.name} WHERE {self.condition(scope)} AND id % 3 = {self.randrange(3)}"),
            *(0.2, lambda: f"DELETE FROM {table.name}"),
        )

    def insert(self, table, scope):
        if self.chance(0.75):
            keys = self.sample(range(16), self.randint(1, 5))
            rows = "VALUES " + ", ".join(row_literal(self.row(key)) for key in keys)
        else:
            origin = self.choice([other for other in self.tables if other.has_key])
            inner = Scope(self.table_values(origin, "origin"), [], scope.depth)
            values = ", ".join(self.new_value(inner, kind) for _, kind, _ in COLUMNS[1:])
            rows = f"SELECT id, {values} FROM {origin.name} origin WHERE id < 8 AND {self.condition(inner)}"
        both = Scope(scope.local + self.table_values(table, "excluded"))
        update = f"DO UPDATE SET {self.assignments(both)}" + f" WHERE {self.condition(both)}" * self.chance(0.3)
        conflict = f" ON CONFLICT (id) {self.choice(['DO NOTHING', update, update])}" * table.has_key
        return f"INSERT INTO {table.name} {rows}{conflict}"
