"""Groups calls into phases: those that can run side by side, with no barrier between them."""

from collections.abc import Sequence

from llathe.backends.cpu.calls import Argument, CacheLayer, Call, StateLayer

LOOK_BACK = 8
"""The most phases that a call moves up: enough for a shared expert to run beside the routing. Its
result takes memory from then on."""


def in_phases(calls: Sequence[Call]) -> list[list[Call]]:
    """Each call in the first phase after those of the calls that it must follow."""
    phases: list[list[Call]] = []
    last_written: dict[Argument, int] = {}
    last_used: dict[Argument, int] = {}
    for call in calls:
        after = [last_written.get(buffer, -1) for buffer in call.buffers]
        after += [last_used.get(buffer, -1) for buffer in call.written]
        # Buffers do not show the order in which sequences' state is read and written.
        stateful = any(isinstance(x, CacheLayer | StateLayer) for x in call.arguments.values())
        index = max(0, max(after) + 1, len(phases) - (1 if stateful else LOOK_BACK))
        if index == len(phases):
            phases.append([])
        phases[index].append(call)
        last_written |= dict.fromkeys(call.written, index)
        last_used |= {buffer: max(index, last_used.get(buffer, 0)) for buffer in call.buffers}
    return phases
