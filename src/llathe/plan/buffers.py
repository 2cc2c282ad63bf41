"""A step's intermediate activations, and the reuse of their memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from llathe.frozen import Frozen
from llathe.graph import Rows


class Buffer(Frozen, eq=False):
    """float32 [rows, width]. It is symbolic until a back end gives it memory."""

    rows: Rows
    width: int


def share_buffers(
    uses: Sequence[Iterable[Buffer]], key: Callable[[Buffer], Hashable]
) -> dict[Buffer, Buffer]:
    """Map each buffer to the first one whose memory it reuses, by liveness.

    `uses` lists the buffers that are touched at each moment of a step. A new buffer takes over the
    one of the same `key` that died last, which is the likeliest to be in a cache.
    """
    last_use = {buffer: moment for moment, buffers in enumerate(uses) for buffer in buffers}
    owners: dict[Buffer, Buffer] = {}
    free: dict[Hashable, list[Buffer]] = defaultdict(list)
    for moment, buffers in enumerate(map(dict.fromkeys, uses)):
        for buffer in buffers:
            if buffer not in owners:
                spare = free[key(buffer)]
                owners[buffer] = spare.pop() if spare else buffer
        for buffer in buffers:
            if last_use[buffer] == moment:
                free[key(buffer)].append(owners[buffer])
    return owners
