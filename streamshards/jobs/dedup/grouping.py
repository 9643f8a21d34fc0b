"""Decides which pictures to keep, in DuckDB and without comparing all pairs.

Equal hashes become one node. Two near nodes agree under at least one of some masks, so only those
that share a masked hash are compared. The nodes that have a near one are then swept from the
largest picture down: each is kept unless a kept one is near.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.errors import import_extra

# A picture's rank has its pixels, counted down, above its number. The lowest rank is the best.
_NUMBER_BITS, _MOST_PIXELS = 36, (1 << 28) - 1
_NUMBER = (1 << _NUMBER_BITS) - 1
_ROWS_AT_ONCE = 1 << 16
# So many nodes with one masked hash are a crowd, which is compared only with its kept ones.
_CROWD = 32
_GROUPS_A_DISTANCE, _COPIES_A_GROUP = 200, 7

_NODES = """
    CREATE TABLE {0}_nodes AS
    SELECT hash, is_blank, min(rank) AS rank, count(*) AS copies FROM {0} GROUP BY ALL
"""
_SHARING = """
    CREATE OR REPLACE TEMPORARY TABLE sharing AS
    SELECT rank, hash, masked, size > $crowd AS is_crowd
    FROM pictures_nodes JOIN (
        SELECT hash & $mask::UBIGINT AS masked, count(*) AS size
        FROM pictures_nodes WHERE NOT is_blank GROUP BY ALL HAVING size > 1
    ) ON hash & $mask::UBIGINT = masked
    WHERE NOT is_blank
"""
_LINKS = """
    INSERT INTO links
    SELECT later.rank, later.hash, false, earlier.rank
    FROM sharing later JOIN sharing earlier USING (masked)
    WHERE NOT later.is_crowd AND NOT earlier.is_crowd AND earlier.rank < later.rank
        AND bit_count(xor(earlier.hash, later.hash)) <= $distance
    UNION ALL SELECT rank, hash, true, $mask::UBIGINT FROM sharing WHERE is_crowd
"""
_MATCHES = f"""
    INSERT INTO matches
    SELECT own.rank, min(
        bit_count(xor(own.hash, other.hash))::UBIGINT << {_NUMBER_BITS} | (other.rank & {_NUMBER})
    )
    FROM pictures_nodes own JOIN reference_nodes other
        ON own.hash & $mask::UBIGINT = other.hash & $mask::UBIGINT AND own.is_blank = other.is_blank
    WHERE bit_count(xor(own.hash, other.hash)) <= if(own.is_blank, 0, $distance)
    GROUP BY own.rank
"""
_FOUND = f"""
    CREATE TABLE found AS
    WITH nearest AS (
        SELECT rank, min(bits_and_number) & {_NUMBER} AS other FROM matches GROUP BY rank
    ), touched AS (
        SELECT hash, is_blank, coalesce(kept, rank) AS kept, other
        FROM pictures_nodes LEFT JOIN duplicates USING (rank) LEFT JOIN nearest USING (rank)
        WHERE copies > 1 OR kept IS NOT NULL OR other IS NOT NULL
    )
    SELECT own.shard, own.key, own.rank, kept.shard AS kept_shard, kept.key AS kept_key,
        kept.rank AS kept, bit_count(xor(own.hash, kept.hash)) AS bits,
        other.shard AS other_shard, other.key AS other_key
    FROM pictures own JOIN touched USING (hash, is_blank)
        LEFT JOIN pictures kept ON kept.rank = nullif(touched.kept, own.rank)
        LEFT JOIN reference other ON other.rank & {_NUMBER} = touched.other
    WHERE touched.kept <> own.rank OR touched.other IS NOT NULL
    ORDER BY own.shard
"""
_EXAMPLES = f"""
    WITH groups AS (
        SELECT kept, max(bits) AS farthest, count(*) AS copies FROM found WHERE kept IS NOT NULL
        GROUP BY kept
        QUALIFY row_number() OVER (PARTITION BY farthest ORDER BY kept & {_NUMBER})
            <= {_GROUPS_A_DISTANCE}
    )
    SELECT kept_shard, kept_key, copies, shard, key, bits FROM found JOIN groups USING (kept)
    QUALIFY row_number() OVER (PARTITION BY kept ORDER BY bits DESC, rank) <= {_COPIES_A_GROUP}
    ORDER BY farthest DESC, kept & {_NUMBER}, bits DESC, rank
"""


class Grouping:
    """Shards are numbers here, and keys are bytes."""

    def __init__(self, database: Any) -> None:
        self._database, self._arrow = database, import_extra("pyarrow", "dedup")
        self.counts = {"pictures": 0, "reference": 0}
        columns = "shard INT, rank UBIGINT, key BLOB, hash UBIGINT, is_blank BOOL"
        for table in self.counts:
            database.execute(f"CREATE TABLE {table} ({columns})")
        database.execute(
            "CREATE TABLE links (rank UBIGINT, hash UBIGINT, is_crowd BOOL, rank_or_mask UBIGINT);"
            "CREATE TABLE duplicates (rank UBIGINT, kept UBIGINT);"
            "CREATE TABLE matches (rank UBIGINT, bits_and_number UBIGINT)"
        )

    def add(self, table: str, shard: int, hashes: Any) -> None:
        """`table` is one of the `counts`, and `hashes` has the columns of a `PictureHash`."""
        first, self.counts[table] = self.counts[table], self.counts[table] + len(hashes)
        smallness = _MOST_PIXELS - hashes["pixels"].to_numpy().clip(max=_MOST_PIXELS)
        ranks = smallness.astype(np.uint64) << _NUMBER_BITS
        ranks |= np.arange(first, self.counts[table], dtype=np.uint64)
        columns = {"shard": np.full(len(hashes), shard), "rank": ranks}
        self._insert(table, columns | {name: hashes[name] for name in ("key", "hash", "is_blank")})

    def resolve(self, distance: int) -> None:
        run, count = self._database.execute, self.counts["pictures"]
        for table in self.counts:
            run(_NODES.format(table))
        for mask in masks_for(distance, count):
            by_chance = count >> mask.bit_count()
            run(_SHARING, {"mask": mask, "crowd": _CROWD + 4 * by_chance})
            run(_LINKS, {"mask": mask, "distance": distance})
            if self.counts["reference"]:
                run(_MATCHES, {"mask": mask, "distance": distance})
        swept = self._swept(distance)
        while some := list(itertools.islice(swept, _ROWS_AT_ONCE)):
            self._insert("duplicates", dict(zip(("rank", "kept"), np.array(some, np.uint64).T)))
        run(_FOUND)

    def found_in(self, shard: int) -> list[tuple[Any, ...]]:
        """Its keys that repeat or match any, each with the shard and key of those two."""
        query = (
            "SELECT key, kept_shard, kept_key, other_shard, other_key FROM found WHERE shard = ?"
        )
        return list(self._database.execute(query, [shard]).fetchall())

    def totals(self) -> tuple[dict[int, int], int]:
        """The duplicates at each distance, and the matches."""
        run = self._database.execute
        query = "SELECT bits, count(*) FROM found WHERE kept IS NOT NULL GROUP BY ALL ORDER BY ALL"
        return dict(run(query).fetchall()), run("SELECT count(other_key) FROM found").fetchone()[0]

    def examples(self) -> list[tuple[Any, ...]]:
        """A kept shard and key, the number of its copies, and the shard, key and bits of one."""
        return list(self._database.execute(_EXAMPLES).fetchall())

    def _insert(self, table: str, columns: dict[str, Any]) -> None:
        self._database.from_arrow(self._arrow.table(columns)).insert_into(table)

    def _swept(self, distance: int) -> Iterator[tuple[int, int]]:
        """The rank of each node that is a duplicate, with that of the best kept one near it."""
        is_duplicate = bytearray(self.counts["pictures"])
        kept_in: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        links = self._database.cursor().sql("SELECT DISTINCT * FROM links ORDER BY rank")
        batches = links.to_arrow_reader(_ROWS_AT_ONCE)
        rows = (zip(*(x.to_numpy(False).tolist() for x in batch.columns)) for batch in batches)
        nodes = itertools.groupby(itertools.chain.from_iterable(rows), operator.itemgetter(0, 1))
        for (rank, hash), own in nodes:
            near, crowds = [], []
            for _, _, is_crowd, other in own:
                if is_crowd:
                    crowds.append(crowd := (other, hash & other))
                    kept = kept_in.get(crowd, ())
                    near += [x for x, its in kept if (hash ^ its).bit_count() <= distance]
                elif not is_duplicate[other & _NUMBER]:
                    near.append(other)
            if near:
                is_duplicate[rank & _NUMBER] = True
                yield rank, min(near)
            for crowd in () if near else crowds:
                kept_in[crowd].append((rank, hash))


def masks_for(distance: int, count: int) -> list[int]:
    """Any `distance` bits all lie outside one of them. It picks the cheapest such set."""

    def cost(masks: list[int]) -> float:
        return sum(20 + (count >> mask.bit_count()) for mask in masks)

    choices = range(distance // 9 + 1, distance // 5 + 2)
    return min((list(_covering(distance // parts, parts)) for parts in choices), key=cost)


def _covering(radius: int, parts: int) -> Iterator[int]:
    """Pagh's covering family ("CoveringLSH", 2016), for each of some parts of the bits.

    One part holds at most `radius` of the differing bits. Each bit has a vector of `radius` + 1
    places, so some vector is orthogonal to all of those, and its mask leaves them out.
    """
    vectors = range(1, 2 << radius)
    for part, chosen in itertools.product(range(parts), vectors):
        bits = zip(range(part, 64, parts), itertools.cycle(vectors))
        yield sum(1 << bit for bit, vector in bits if (vector & chosen).bit_count() % 2)
