"""The cache's policy and statistics in plain Python, as the manual gives them. It shares no code with the routes."""

import itertools
from collections import Counter
from dataclasses import dataclass

import halfwide as hw

MOST_COUNTED = 2**21 - 1
LONGEST_HOLD = 16  # in later batches


def fmix32(word):
    word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
    word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
    return word ^ word >> 16


@dataclass
class Line:
    used: tuple[int, bool]  # its latest batch, and whether it was a hit there
    dirty: bool = False


class CacheModel:
    """A batch is a list of keys: row numbers over all tables."""

    def __init__(self, tables, locations, shape, algorithm):
        self.ways, self.algorithm, self.tables = shape[1], algorithm, len(tables)
        self.sets = [{} for _ in range(shape[0])]
        ends = itertools.accumulate(rows for rows, _ in tables)
        self.cached = {
            table: range(end - rows, end)
            for table, ((rows, _), end, place) in enumerate(zip(tables, ends, locations, strict=True))
            if place == "cached"
        }
        self.counts, self.totals, self.missed_by_table, self.open = Counter(), Counter(), Counter(), set()

    def _table(self, key):
        return next((table for table, keys in self.cached.items() if key in keys), None)

    def _set_number(self, key):
        number, sets = sum(min(max(key - keys.start, 0), len(keys)) for keys in self.cached.values()), len(self.sets)
        return (number % sets + fmix32(number // sets) % sets) % sets

    def _only_cached(self, keys):
        return [key for key in keys if self._table(key) is not None]

    def _line(self, key):
        return self.sets[self._set_number(key)].get(key)

    def _rank(self, key, line, is_new):
        worth = line.used if self.algorithm == "lru" else (min(self.counts[key], MOST_COUNTED), is_new)
        # A batch that is open holds its own lines, and those of every later batch.
        return not is_new and line.used[0] >= min(self.open), worth, key

    def prefetch(self, keys):
        """Returns the batch's number, for `release`."""
        keys, batch = self._only_cached(keys), self.totals["batches"]
        self.open = {number for number in self.open if batch - number <= LONGEST_HOLD} | {batch}
        self.counts.update(keys)
        missing = {key for key in keys if self._line(key) is None}
        for key in set(keys) - missing:
            self._line(key).used = batch, True
        for number, lines in enumerate(self.sets):
            rivals = lines | {key: Line((batch, False)) for key in missing if self._set_number(key) == number}
            ranks = {key: self._rank(key, line, key in missing) for key, line in rivals.items()}
            if self.algorithm == "lfu":  # a quarter of the ways yield to any row: the empty ones, and then the worst
                for key in sorted(lines, key=ranks.get)[: max(0, self.ways // 4 - (self.ways - len(lines)))]:
                    is_held, *worth = ranks[key]
                    ranks[key] = ranks[key] if is_held else (-1, *worth)
            for key in sorted(rivals, key=ranks.get, reverse=True)[self.ways :]:
                self.totals.update(written_rows=rivals.pop(key).dirty, unplaced_rows=key in missing)
            self.sets[number] = rivals
        self.missed_by_table.update(map(self._table, missing))
        self.totals.update(batches=1, lookups=len(keys), rows=len(set(keys)))
        self.totals.update(missed_rows=len(missing), batches_with_misses=bool(missing))
        return batch

    def forward(self, keys):
        self.totals.update(unplaced_lookups=sum(self._line(key) is None for key in self._only_cached(keys)))

    def update(self, keys):
        for line in filter(None, map(self._line, self._only_cached(keys))):
            line.dirty = True

    def release(self, batch):
        self.open.discard(batch)

    def flush(self):
        for lines in self.sets:
            for line in lines.values():
                self.totals.update(written_rows=line.dirty)
                line.dirty = False

    def forget(self):
        self.sets, self.counts, self.open = [{} for _ in self.sets], Counter(), set()

    def lines(self):
        """For each set, whether each key that it holds is dirty."""
        return [{key: line.dirty for key, line in lines.items()} for lines in self.sets]

    def statistics(self):
        by_table = tuple(self.missed_by_table[table] for table in range(self.tables))
        return hw.CacheStatistics(*(self.totals[name] for name in hw.CacheStatistics._fields[:8]), by_table)


def lines_of(bags):
    """As `CacheModel.lines`, of a module."""
    bags.cache_statistics()  # waits
    tensors = bags._cache.tensors
    found = [
        [(key, dirty > 0) for key, dirty in zip(tags, marks, strict=True) if key != -1]
        for tags, marks in zip(tensors.tags.tolist(), tensors.dirty.tolist(), strict=True)
    ]
    keys = [key for lines in found for key, _ in lines]
    assert len(keys) == len(set(keys)), "a row has two lines"
    return [dict(lines) for lines in found]
