"""The tables of the graph and datalog workloads, at a share of their usual rows."""

import math
import random

import polars as pl
from data import numbers, sequence

Tables = dict[str, pl.DataFrame]


def pairs(first: pl.Series, second: pl.Series) -> pl.DataFrame:
    return pl.DataFrame({"first": first, "second": second}).unique(maintain_order=True)


def random_pairs(count: int, nodes: int, seed: int = 0) -> pl.DataFrame:
    generator = random.Random(seed)
    return pairs(numbers(generator, count, nodes), numbers(generator, count, nodes))


def social(scale: float) -> Tables:
    nodes = max(10_000, round(1_000_000 * scale))
    return {
        "nodes": pairs(sequence(nodes), numbers(random.Random(1), nodes, 1 << 62)),
        "edges": random_pairs(round(6.4 * nodes), nodes),
        "questions": random_pairs(nodes // 100, nodes, seed=2),
    }


def tree(nodes: float) -> Tables:
    """A binary tree with edges away from its top. Questions are about its last leaf."""
    children = sequence(round(nodes))[1:]
    return {"edges": pairs((children - 1) // 2, children), "roots": children[-1:].to_frame()}


def grid(nodes: float) -> Tables:
    """A square, with edges to the right and down."""
    side = round(math.sqrt(nodes))
    every = sequence(side * side)
    lefts, tops = every.filter(every % side < side - 1), every[:-side]
    return {"edges": pl.concat([pairs(lefts, lefts + 1), pairs(tops, tops + side)])}


def uniform(nodes: float, degree: int) -> Tables:
    """Edges between random nodes. Questions are about the first ten."""
    return {"edges": random_pairs(round(nodes * degree), round(nodes)), "roots": sequence(10).to_frame()}


def program(variables: float) -> Tables:
    """Random statements, each about two variables of one function."""
    generator, per_function = random.Random(0), 32

    def statements(share: float) -> pl.DataFrame:
        first = numbers(generator, round(variables * share), round(variables))
        return pairs(first, first - first % per_function + numbers(generator, first.len(), per_function))

    return {
        "addresses": statements(0.4),
        "copies": statements(0.6),
        "loads": statements(0.2),
        "stores": statements(0.2),
    }
