"""The stage of a traced function that runs in NumPy. Running it needs no JAX."""

import dataclasses
from typing import TypeAlias

import numpy as np

from jaxrl.accel.in_numpy.operations import Operation

Leaves: TypeAlias = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Program:
    """Its values are numbered: the fixed ones, the drawn ones, the inputs, and each operation's.

    Attributes:
        results: What is needed at once.
        notes: What the part that can wait reads.
        is_row_wise: Every input, result and note has the same rows, and none depends on any other row.
        rows: Those that it is given and gives, if not all. It computes all even so, and thus rounds alike.
        filling: For every row, the given one that stands in it.
    """

    operations: list[tuple[Operation, tuple[int, ...]]]
    results: list[int]
    notes: list[int]
    is_row_wise: bool
    rows: slice | None = None
    filling: np.ndarray | None = None

    def on_rows(self, rows: slice, size: int) -> "Program":
        """The same for some of the `size` rows. It must be row-wise."""
        filling = np.arange(size).clip(rows.start, rows.stop - 1) - rows.start
        return dataclasses.replace(self, rows=rows, filling=filling)

    @np.errstate(all="ignore")
    def __call__(self, ahead: Leaves, inputs: Leaves) -> tuple[Leaves, Leaves]:
        """From the fixed and the drawn values and a step's inputs, the results and the notes."""
        values = ahead + (inputs if self.filling is None else [each.take(self.filling, 0) for each in inputs])
        read, append = values.__getitem__, values.append
        for operation, places in self.operations:
            append(operation(*map(read, places)))
        if self.rows is None:
            return [*map(read, self.results)], [*map(read, self.notes)]
        return [read(i)[self.rows] for i in self.results], [read(i)[self.rows] for i in self.notes]
