"""Pairs the edges that open and fill in a point cloud's loops, without listing its triangles.

Edges are added from the shortest up. The *lune* of a new edge is the set of points that are already joined to
both of its ends, and each of those completes a triangle. An edge with an empty lune joins two components, or
opens a loop. Otherwise, the triangles of two joined points of the lune fill in the same loops, so one point
from each connected part of the lune is enough (Koyama et al., 2023).

Each edge is annotated with the open loops that it stands for, modulo 2 (Dey, Fan and Wang, 2014). If two
triangles give the new edge different annotations, their difference is filled in, and its youngest loop dies.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from toposentry.arrays import Floats, Integers, Mask
from toposentry.compute.compiling import compiled

_ONE = np.uint64(1)
_MAX_TERMS_PER_DISTANCE = 8


class _Annotations(NamedTuple):
    """Each edge's annotation, as a sum of earlier edges. Edges are numbered from the shortest up.

    Attributes:
        starts: Where each edge's terms begin in a shared pool.
        sizes: How many terms each edge has.
        is_open: Whether each edge opened a loop that is still open. Its only term is then itself.
        deaths_seen: How many loops had died when an edge's terms were last all open loops, or -1.
        is_odd: Working memory for adding terms modulo 2. It is all False between uses.
    """

    starts: Integers
    sizes: Integers
    is_open: Mask
    deaths_seen: Integers
    is_odd: Mask


def loop_edges(squared: Floats) -> Integers | None:
    """Return the (loops, 2, 2) ends of each loop's birth and death edges, from (n, n) `squared` distances.

    Return None if the annotations grow too long. That happens in a cloud without structure, such as uniform
    points on a sphere of many dimensions.
    """
    # Once one point is joined to all the others the complex is a cone, and every loop has died.
    rows, columns = np.nonzero(np.tril(squared <= squared.max(axis=1).min(), -1))
    by_length = np.argsort(squared[rows, columns])
    pairs, is_complete = _pair_edges(rows[by_length], columns[by_length], len(squared))
    return np.stack([rows[by_length[pairs]], columns[by_length[pairs]]], axis=-1) if is_complete else None


@compiled()
def _pair_edges(rows: Integers, columns: Integers, count: int) -> tuple[Integers, bool]:
    """Return the (loops, 2) numbers of the edges at which loops are born and die, and whether that is all."""
    # The last entry is no edge. It holds the difference between two triangles.
    pool: Integers = np.empty(1024, np.int32)
    difference, used = len(rows), 0
    size = difference + 1
    known = _Annotations(
        np.zeros(size, np.int64),
        np.zeros(size, np.int32),
        np.zeros(size, np.bool_),
        np.full(size, -1, np.int32),
        np.zeros(size, np.bool_),
    )
    neighbours, numbers = np.zeros((count, (count + 63) // 64), np.uint64), np.empty((count, count), np.int32)
    sets, parts = np.empty((2, neighbours.shape[1]), np.uint64), np.empty(count, np.int64)
    # Numba infers the type of an empty list only from an item.
    components, pairs, open_loops = np.arange(count), [np.int64(0)][:0], 0
    for edge in range(len(rows)):
        if used > _MAX_TERMS_PER_DISTANCE * count * count:
            return np.empty((0, 2), np.int64), False
        first, second = rows[edge], columns[edge]
        found = _lune_parts(neighbours, first, second, sets, parts, open_loops > 0)
        neighbours[first, second >> 6] |= _ONE << np.uint64(second & 63)
        neighbours[second, first >> 6] |= _ONE << np.uint64(first & 63)
        numbers[first, second] = numbers[second, first] = edge
        if found == 0 and components[first] != components[second]:
            components[components == components[first]] = components[second]
        elif found == 0:
            pool, used = _annotate(known, pool, used, edge, (edge,))
            known.is_open[edge] = True
            open_loops += 1
        elif open_loops:
            sides = numbers[first, parts[0]], numbers[second, parts[0]]
            if known.sizes[sides[0]] or known.sizes[sides[1]]:
                pool, used = _annotate(known, pool, used, edge, sides)
            for point in parts[1:found]:
                terms = np.int32(edge), numbers[first, point], numbers[second, point]
                pool, used = _annotate(known, pool, used, difference, terms)
                pool, used = _simplify(known, pool, used, difference, len(pairs))
                if known.sizes[difference]:
                    # The difference is now zero, so its youngest loop equals the sum of the others.
                    loops = pool[known.starts[difference] : used]
                    place = loops.argmax()
                    youngest, loops[place] = loops[place], loops[-1]
                    known.starts[youngest], known.sizes[youngest] = used - len(loops), len(loops) - 1
                    known.is_open[youngest] = False
                    pairs += [np.int64(youngest), np.int64(edge)]
                    open_loops -= 1
    return np.array(pairs).reshape(-1, 2), True


@compiled()
def _lune_parts(neighbours: Any, first: int, second: int, sets: Any, parts: Integers, wants_all: bool) -> int:
    """Write one point of each connected part of an edge's lune to `parts`, and return their number.

    Each row of `neighbours` is a set of points, with a bit for each, and `sets` is working memory for two
    more. Unless `wants_all`, the result says only whether the lune has any point.
    """
    unreached, reached, left, found = sets[0], sets[1], np.uint64(0), 0
    for word in range(len(reached)):
        unreached[word], reached[word] = neighbours[first, word] & neighbours[second, word], np.uint64(0)
        left |= unreached[word]
        if left and not wants_all:
            return 1
    while left:
        point = _pop(reached)
        if point < 0:
            point = _pop(unreached)
            parts[found] = point
            found += 1
        left = np.uint64(0)
        for word in range(len(reached)):
            reached[word] |= unreached[word] & neighbours[point, word]
            unreached[word] &= ~neighbours[point, word]
            left |= unreached[word]
    return found


@compiled()
def _pop(points: Any) -> Any:
    """Remove the first of a set of points, and return it. Return -1 if the set is empty."""
    for word in range(len(points)):
        bits = points[word]
        if bits:
            points[word] = bits & (bits - _ONE)
            return 64 * word + np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
    return -1


@compiled(inline="always")
def _with_room(pool: Integers, size: int) -> Integers:
    return pool if size <= len(pool) else np.concatenate((pool, np.empty(size, np.int32)))


@compiled(inline="always")
def _annotate(known: _Annotations, pool: Integers, used: int, edge: int, terms: Any) -> tuple[Integers, int]:
    """Make `edge` the sum of `terms`. Return the pool, which may have grown, and how much of it is used."""
    pool = _with_room(pool, used + len(terms))
    for place in range(len(terms)):
        pool[used + place] = terms[place]
    known.starts[edge], known.sizes[edge], known.deaths_seen[edge] = used, len(terms), -1
    return pool, used + len(terms)


@compiled()
def _simplify(
    known: _Annotations, pool: Integers, used: int, wanted: int, deaths: int
) -> tuple[Integers, int]:
    """Rewrite the `wanted` edge, and every edge that it depends on, as a sum of open loops alone."""
    starts, sizes, is_open, deaths_seen, is_odd = known
    waiting = [np.int64(wanted)]
    while waiting:
        edge, depth = waiting[-1], len(waiting)
        terms, total, is_simple = pool[starts[edge] : starts[edge] + sizes[edge]], 0, True
        for term in terms:
            total, is_simple = total + sizes[term], is_simple and is_open[term]
            if not is_open[term] and sizes[term] and deaths_seen[term] != deaths:
                waiting.append(np.int64(term))
        if len(waiting) > depth:
            continue
        deaths_seen[waiting.pop()] = deaths
        if is_simple and edge != wanted:
            continue
        pool, end = _with_room(pool, used + total), used
        for term in terms:
            for loop in pool[starts[term] : starts[term] + sizes[term]]:
                is_odd[loop], pool[end], end = not is_odd[loop], loop, end + 1
        starts[edge] = used
        for loop in pool[used:end]:
            if is_odd[loop]:
                is_odd[loop], pool[used], used = False, loop, used + 1
        sizes[edge] = used - starts[edge]
    return pool, used
