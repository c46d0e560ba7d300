"""Which of a batch's arrays hold each column of a schema, and how many buffers each has."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from jaxshard._formats.columnar.nested import child_fields, storage


@dataclasses.dataclass(frozen=True)
class Node:
    """One array of every batch."""

    type: pa.DataType
    number: int  # Among its batch's arrays.
    children: list["Node"]
    dictionary: int | None = None  # The id, if this holds indices.
    values: "Node | None" = None  # Then, the first array of that dictionary's batches.

    def walk(self) -> Iterator["Node"]:
        """It and the arrays inside it, in the batch's order."""
        yield self
        for child in self.children:
            yield from child.walk()

    def with_dictionaries(self) -> Iterator["Node"]:
        for node in self.walk():
            yield node
            yield from node.values.with_dictionaries() if node.values else ()

    @property
    def is_view(self) -> bool:
        """Whether it has further buffers, as many as each batch says."""
        return storage(self.type) in (pa.string_view(), pa.binary_view())

    @property
    def buffers(self) -> int:
        kind = storage(self.type)
        if pa.types.is_null(kind) or pa.types.is_run_end_encoded(kind):
            return 0
        return int(kind.num_buffers - pa.types.is_union(kind))  # A file leaves out a union's unused first one.


def _nodes(types: Iterable[pa.DataType], first: int, ids: Iterator[int]) -> list[Node]:
    nodes = []
    for kind in types:
        if pa.types.is_dictionary(storage(kind)):
            dictionary = next(ids)
            node = Node(kind, first, [], dictionary, *_nodes([storage(kind).value_type], 0, ids))
        else:
            node = Node(kind, first, _nodes([field.type for field in child_fields(kind)], first + 1, ids))
        nodes.append(node)
        first += len(list(node.walk()))
    return nodes


def columns_of(schema: pa.Schema, dictionary_ids: Sequence[int]) -> list[Node]:
    return _nodes(schema.types, 0, iter(dictionary_ids))
