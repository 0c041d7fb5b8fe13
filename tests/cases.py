"""Small inputs that a user could well give. Each is row 0 of a batch whose row 1 is ordinary."""

from typing import NamedTuple

import numpy as np

ORDINARY = [1, 1, 1, 1, 2, 2, 2, 2]


class Case(NamedTuple):
    name: str
    row: list
    lengths_by_start: dict | None = None
    """The documents of row 0; None if it is a bad row."""
    cause: str = ""
    limit: int | None = 3
    pad_id: int | None = None
    next_row: list = ORDINARY

    @property
    def ids(self):
        return np.array([self.row, self.next_row], np.int32)

    @property
    def options(self):
        return dict(max_segments_per_seq=self.limit, pad_id=self.pad_id)

    @property
    def numbered(self):
        """The stated documents as ids 1, 2, 3. A bad row is all padding."""
        row = np.zeros(8, np.int32)
        for number, (start, length) in enumerate((self.lengths_by_start or {}).items(), 1):
            row[start : start + length] = number
        return np.array([row, ORDINARY], np.int32)


_TWO = {0: 3, 3: 2}
CASES = (
    Case("plain", [1, 1, 1, 2, 2, 0, 0, 0], _TWO),
    Case("padded with -1", [1, 1, 1, 2, 2, -1, -1, -1], _TWO),
    Case("numbered from 0", [0, 0, 0, 1, 1, -1, -1, -1], _TWO, pad_id=-1),
    Case("0 and -1", [0, 0, 0, 1, 1, -1, -1, -1], cause="both 0 and negative ids"),
    Case("counted from 0", [0, 0, 0, 1, 1, 1, 2, 2], cause="it starts with the id 0"),
    Case("said to be padding", [0, 0, 0, 1, 1, 1, 2, 2], {3: 3, 6: 2}, pad_id=0),
    Case("corpus numbers", [7, 7, 7, 900001, 900001, 12, 0, 0], {0: 3, 3: 2, 5: 1}),
    Case("counted across rows", [1, 1, 1, 2, 2, 0, 0, 0], _TWO, next_row=[3] * 4 + [4] * 4),
    Case("descending", [2, 2, 2, 1, 1, 0, 0, 0], _TWO),
    Case("id used twice", [1, 1, 2, 2, 2, 1, 0, 0], {0: 2, 2: 3, 5: 1}),
    Case("left padding", [0, 0, 0, 1, 1, 1, 1, 1], {3: 5}),
    Case("padding between", [1, 1, 0, 2, 2, 0, 3, 3], {0: 2, 3: 2, 6: 2}),
    Case("empty row", [0] * 8, {}),
    Case("one-token documents", [1, 2, 3, 0, 0, 0, 0, 0], {0: 1, 1: 1, 2: 1}),
    Case("too many documents", [1, 1, 2, 2, 3, 3, 4, 0], cause="4 documents, limit 3"),
    Case("no limit", [1, 2, 3, 4, 5, 6, 7, 8], dict.fromkeys(range(8), 1), limit=None),
)
GOOD = [case for case in CASES if not case.cause]
BAD = [case for case in CASES if case.cause]


def named(case):
    return case.name.replace(" ", "-")
