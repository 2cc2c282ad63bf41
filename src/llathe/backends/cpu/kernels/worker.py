"""The worker threads' scheduling loop, compiled like any kernel so that a step needs no GIL.

A step is a table of calls. Calls that do not depend on each other form a phase. Every item of
every phase that the pool ever runs has a ticket number, and threads claim runs of tickets by
compare-and-swap. Whoever finishes a phase's last item opens the next. Nobody waits for a thread
that holds no tickets, and such a thread reads nothing but the control block, so a slow or
descheduled one cannot stall a step or trip over the next.
"""

from enum import IntEnum

from llathe.jit import (
    Atomic,
    Index,
    Pointer,
    Value,
    Variable,
    Work,
    call,
    clamp,
    clock,
    i64,
    kernel,
    loop,
    maximum,
    minimum,
    pause,
    repeat,
    select,
    when,
)


class Column(IntEnum):
    """A call is a row of i64, which is as long as the table's widest kernel needs."""

    KERNEL = 0
    ITEMS = 1
    LARGEST_CLAIM = 2
    ENDS_PHASE = 3
    ENDED_AT = 4
    """The clock when this call's phase was done, if the step is timed."""
    COUNT_ADDRESS = 5
    """Zero, or the address of an i64 that an earlier phase writes."""
    ITEMS_PER_COUNT = 6
    """ITEMS is then cut down to this many times that count."""
    ARGUMENTS = 7


SPINS_IN_STEP = 2048
"""About 0.1 ms. A longer wait for another thread's items may mean that it has lost its core to
another process. Sleeping frees a core that the system can move it to."""


class Slot(IntEnum):
    """The control block, as i64. What different threads write is two cache lines apart."""

    TABLE = 0
    ROWS = 1
    THREADS = 2
    SPINS = 3
    TIMED = 4
    SLEEP = 5
    """The address of `sleep(lock, 1)`, which blocks until `wake(lock)`."""
    WAKE = 6
    ABORT = 7
    CLOSED = 8
    FINISHED = 9
    STARTED_AT = 10
    TABLE_WIDTH = 11
    NEXT_TICKET = 16
    TICKET_LIMIT = 17
    LARGEST_CLAIM = 18
    FIRST_TICKET = 19
    FIRST_ROW = 20
    ROW_LIMIT = 21
    DONE = 32
    SLEEPERS = 48
    """For each thread, whether it sleeps, and its lock."""


class _Control:
    """The pool's shared control block, as kernels access it."""

    def __init__(self, block: Pointer) -> None:
        self._slots = block.view(i64)

    def __getitem__(self, slot: Slot) -> Atomic:
        return Atomic(self._slots[int(slot)])

    def plain(self, slot: Slot) -> Pointer:
        """For what is written only while no other thread holds a ticket."""
        return self._slots[int(slot)]

    def cell(self, row: Value, column: Column) -> Pointer:
        table, width = (self.plain(slot).load() for slot in (Slot.TABLE, Slot.TABLE_WIDTH))
        return Pointer.at(table).view(i64, width)[row, int(column)]

    def sleeper(self, thread: Index) -> tuple[Atomic, Pointer]:
        pair = self.plain(Slot.SLEEPERS).view(i64, 2)[thread]
        return Atomic(pair), Pointer.at(pair[1].load())

    def wake(self, threads: Index) -> None:
        """Wake those of the first `threads` that sleep."""
        for thread in loop(minimum(threads, self.plain(Slot.THREADS).load())):
            asleep, lock = self.sleeper(thread)
            with when(asleep.load() != 0), when(asleep.replace(1, 0)):
                call(self.plain(Slot.WAKE).load(), lock)

    def open_next_phase(self) -> None:
        """Publish the next phase's items or, at the end or after an abort, finish the step."""
        first = self.plain(Slot.ROW_LIMIT).load()
        with when(self.plain(Slot.TIMED).load() != 0):
            places = self.plain(Slot.STARTED_AT), self.cell(first - 1, Column.ENDED_AT)
            Pointer.either(first == 0, *places).store(clock())
        next_row, items, largest = Variable(first), Variable(0), Variable(0)
        with repeat() as go_on_while:
            go_on_while(next_row.value < self.plain(Slot.ROWS).load())
            go_on_while(self[Slot.ABORT].load() == 0)
            row = next_row.value
            planned, count = (
                self.cell(row, Column.ITEMS),
                self.cell(row, Column.COUNT_ADDRESS).load(),
            )
            with when(count != 0):
                factor = self.cell(row, Column.ITEMS_PER_COUNT).load()
                planned.store(clamp(Pointer.at(count).view(i64).load() * factor, 0, planned.load()))
            items.value += planned.load()
            largest.value = maximum(largest.value, self.cell(row, Column.LARGEST_CLAIM).load())
            next_row.value += 1
            go_on_while((self.cell(row, Column.ENDS_PHASE).load() == 0) | (items.value == 0))
        with when(items.value > 0):
            ticket = self[Slot.TICKET_LIMIT].load()
            self.plain(Slot.FIRST_TICKET).store(ticket)
            self.plain(Slot.FIRST_ROW).store(first)
            self.plain(Slot.ROW_LIMIT).store(next_row.value)
            self.plain(Slot.LARGEST_CLAIM).store(largest.value)
            self[Slot.TICKET_LIMIT].store(ticket + items.value)
            self.wake(items.value)
        with when(items.value == 0):
            self[Slot.FINISHED].store(1)
            self.wake(1)

    def run(self, ticket: Value, count: Value, scratch: Pointer) -> None:
        """Do the items of `count` tickets, which may reach over several calls of the phase."""
        first = Variable(ticket - self.plain(Slot.FIRST_TICKET).load())
        for row in loop(self.plain(Slot.FIRST_ROW).load(), self.plain(Slot.ROW_LIMIT).load()):
            items = self.cell(row, Column.ITEMS).load()
            start, stop = maximum(first.value, 0), minimum(first.value + count, items)
            with when((start < stop) & (self[Slot.ABORT].load() == 0)):
                function = self.cell(row, Column.KERNEL).load()
                call(function, self.cell(row, Column.ARGUMENTS), start, stop, scratch)
            first.value -= items


@kernel
def serve(work: Work, block: Pointer, thread: Value, scratch: Pointer) -> None:
    """The worker loop. Thread 0 runs one step and returns; the others run until the pool closes."""
    control = _Control(block)
    threads = control.plain(Slot.THREADS).load()
    leave = Atomic(block.view(i64)[select(thread == 0, Slot.FINISHED, Slot.CLOSED)])
    with when(thread == 0):
        control.open_next_phase()
    spins = Variable(0)
    with repeat() as go_on_while:
        go_on_while(leave.load() == 0)
        ticket, limit = control[Slot.NEXT_TICKET].load(), control[Slot.TICKET_LIMIT].load()
        with when(ticket < limit):
            # Long runs stream well, and short ones at the end let all threads finish together.
            share = (limit - ticket + 2 * threads - 1) // (2 * threads)
            count = clamp(share, 1, control[Slot.LARGEST_CLAIM].load())
            with when(control[Slot.NEXT_TICKET].replace(ticket, ticket + count)):
                control.run(ticket, count, scratch)
                with when(control[Slot.DONE].add(count) == limit):
                    control.open_next_phase()
            spins.value = 0
        with when(ticket >= limit):
            pause()
            spins.value += 1
            spun_out = Variable(spins.value > control.plain(Slot.SPINS).load())
            with when(spins.value % SPINS_IN_STEP == 0):
                spun_out.value |= control[Slot.DONE].load() < limit
            with when(spun_out.value):
                _sleep(control, thread, leave)
                spins.value = 0


def _sleep(control: _Control, thread: Value, leave: Atomic) -> None:
    """Block until woken. It sets its flag and then checks for work again, so no wake-up is lost."""
    asleep, lock = control.sleeper(thread)
    asleep.store(1)
    idle = control[Slot.NEXT_TICKET].load() >= control[Slot.TICKET_LIMIT].load()
    must_wait = Variable(idle & (leave.load() == 0))
    with when(~must_wait.value):
        # If a waker cleared the flag already, its wake-up is on the way and must be consumed.
        must_wait.value = ~asleep.replace(1, 0)
    with when(must_wait.value):
        call(control.plain(Slot.SLEEP).load(), lock, 1)


@kernel
def shut_down(work: Work, block: Pointer) -> None:
    """Mark the pool closed, and wake every worker so that it returns."""
    control = _Control(block)
    control[Slot.CLOSED].store(1)
    control.wake(control.plain(Slot.THREADS).load())
