"""The worker threads' scheduling loop, compiled like any kernel so that a step needs no GIL.

A step is a table of calls. Calls that do not depend on each other form a phase. Every item of
every phase that the pool ever runs has a ticket number. A phase's tickets are cut into equal
shares, one for each thread, so a thread reads the same weights in every step and claims them from
a counter in its own cache. When its share is done, it steals from the others'.

Whoever finishes a phase's last item opens the next, and does a phase of one item itself. Nobody
waits for a thread that holds no tickets, and such a thread reads nothing that ends with a step, so
a slow or descheduled one cannot stall a step or trip over the next.

A thread with nothing to do prefetches the start of its share of the next matmul's weights. With
many threads a share fits the L2 cache, so memory stays busy through the small phases between them.
"""

from enum import IntEnum

from llathe.jit import (
    Atomic,
    Index,
    Number,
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
    """ITEMS is then set to this many times that count, up to MOST_ITEMS."""
    UPCOMING = 7
    """Zero, or the address of what to prefetch in this phase: [threads, STREAMS, (start, stop)].
    It must last as long as the pool, since an idle thread may read it at any time."""
    MOST_ITEMS = 8
    ARGUMENTS = 9


STREAMS = 2
PREFETCH_RUN = 512
"""Bytes of each stream, between two looks for work."""
ROWS_AHEAD, ROW_BYTES = 2, 192
"""A table that is run again has left the caches, so its rows are prefetched."""
TEAM = 8
"""Finished items are counted for this many shares together, and then for the phase, so that no
counter has more than a few threads queueing for it."""
WAKES = 4
"""Sleepers that one thread wakes. Each of those wakes as many, as a wake-up takes microseconds."""


class Slot(IntEnum):
    """The control block, as i64. What different threads write is two cache lines apart."""

    TABLE = 0
    ROWS = 1
    THREADS = 2
    SPINS = 3
    """Before an idle thread sleeps."""
    SPINS_IN_STEP = 4
    """The same, while another thread still has items."""
    TIMED = 5
    SLEEP = 6
    """The address of `sleep(lock, 1)`, which blocks until `wake(lock)`."""
    WAKE = 7
    ABORT = 8
    CLOSED = 9
    FINISHED = 10
    STARTED_AT = 11
    TABLE_WIDTH = 12
    SLEEPERS = 13
    TICKET_LIMIT = 16
    FIRST_TICKET = 17
    LARGEST_CLAIM = 18
    FIRST_ROW = 19
    ROW_LIMIT = 20
    UPCOMING = 21
    DONE = 32
    THREAD_BLOCKS = 48


class Own(IntEnum):
    """A thread's part of the control block."""

    NEXT_TICKET = 0
    """Of its share. One that is left from an earlier phase means that none has been claimed."""
    ASLEEP = 1
    LOCK = 2
    TEAM_DONE = 16
    """Used in the first thread of each team."""
    SIZE = 32


def share_start(thread: Number, items: Number, threads: Number) -> Number:
    """The first of a phase's items that are in `thread`'s share."""
    return (thread * items + threads - 1) // threads


class _Control:
    """The pool's shared control block, as one thread's kernel accesses it."""

    def __init__(self, block: Pointer, thread: Index) -> None:
        self._slots, self.thread = block.view(i64), thread
        self.threads = self.plain(Slot.THREADS).load()

    def __getitem__(self, slot: Slot) -> Atomic:
        return Atomic(self._slots[int(slot)])

    def plain(self, slot: Slot) -> Pointer:
        """For what is written only while no other thread holds a ticket."""
        return self._slots[int(slot)]

    def own(self, thread: Index, slot: Own) -> Atomic:
        blocks = self.plain(Slot.THREAD_BLOCKS).view(i64, int(Own.SIZE))
        return Atomic(blocks[thread, int(slot)])

    def cell(self, row: Value, column: Column) -> Pointer:
        table, width = (self.plain(slot).load() for slot in (Slot.TABLE, Slot.TABLE_WIDTH))
        return Pointer.at(table).view(i64, width)[row, int(column)]

    def wake(self, thread: Index) -> Value:
        """Wake `thread` if it sleeps, and return whether it did."""
        asleep, woken = self.own(thread, Own.ASLEEP), Variable(0)
        with when(asleep.load() != 0), when(asleep.replace(1, 0)):
            call(self.plain(Slot.WAKE).load(), Pointer.at(self.own(thread, Own.LOCK).load()))
            woken.value = 1
        return woken.value

    def wake_some(self, count: Index) -> None:
        left = Variable(count)
        with when(self[Slot.SLEEPERS].load() > 0):
            for distance in loop(1, self.threads):
                with when(left.value > 0):
                    left.value -= self.wake((self.thread + distance) % self.threads)

    def sleep(self, limit: Value, leave: Atomic) -> None:
        """Block until woken, unless a phase has opened since the one that ends at `limit`.

        It sets its flag and then looks for that phase, so no wake-up is lost.
        """
        asleep = self.own(self.thread, Own.ASLEEP)
        asleep.store(1)
        self[Slot.SLEEPERS].add(1)
        must_wait = Variable((self[Slot.TICKET_LIMIT].load() == limit) & (leave.load() == 0))
        with when(~must_wait.value):
            # If a waker cleared the flag already, its wake-up is on the way and must be consumed.
            must_wait.value = ~asleep.replace(1, 0)
        with when(must_wait.value):
            lock = Pointer.at(self.own(self.thread, Own.LOCK).load())
            call(self.plain(Slot.SLEEP).load(), lock, 1)
        self[Slot.SLEEPERS].add(-1)
        with when(self[Slot.TICKET_LIMIT].load() - self[Slot.DONE].load() > WAKES):
            self.wake_some(WAKES)

    def work_on(self, owner: Value, first: Value, limit: Value, scratch: Pointer) -> Value:
        """Do what is left of `owner`'s share of a phase. Returns whether that ended the phase."""

        def start_of(thread: Value) -> Value:
            return first + share_start(minimum(thread, self.threads), limit - first, self.threads)

        counter, start, stop = (
            self.own(owner, Own.NEXT_TICKET),
            start_of(owner),
            start_of(owner + 1),
        )
        done, ended = Variable(0), Variable(first == limit)
        with when(start < stop), repeat() as go_on_while:
            ticket = maximum(found := counter.load(), start)
            go_on_while(ticket < stop)
            # Long runs stream well, and short ones at the end let all threads finish together.
            count = minimum((stop - ticket + 1) // 2, self[Slot.LARGEST_CLAIM].load())
            with when(counter.replace(found, ticket + count)):
                rows = (self.plain(slot).load() for slot in (Slot.FIRST_ROW, Slot.ROW_LIMIT))
                self._run(*rows, item=ticket - first, count=count, scratch=scratch)
                done.value += count
        with when(done.value > 0):
            leader = owner // TEAM * TEAM
            team, items = (
                self.own(leader, Own.TEAM_DONE),
                start_of(leader + TEAM) - start_of(leader),
            )
            with when(team.add(done.value) == items):
                team.store(0)
                ended.value = self[Slot.DONE].add(items) == limit
        return ended.value

    def open_next_phase(self, scratch: Pointer) -> None:
        """Publish the next phase's items or, at the end or after an abort, finish the step."""
        first = Variable(self.plain(Slot.ROW_LIMIT).load())
        with repeat() as go_on_while:
            with when(self.plain(Slot.TIMED).load() != 0):
                places = self.plain(Slot.STARTED_AT), self.cell(first.value - 1, Column.ENDED_AT)
                Pointer.either(first.value == 0, *places).store(clock())
            stop, items, largest = self._phase_from(first.value)
            with when(items > 0):
                upcoming = self.cell(stop - 1, Column.UPCOMING).load()
                with when(upcoming != self[Slot.UPCOMING].load()):
                    self[Slot.UPCOMING].store(upcoming)
            go_on_while(items == 1)
            self._run(first.value, stop, item=0, count=1, scratch=scratch)
            first.value = stop
        with when(items > 0):
            ticket = self[Slot.TICKET_LIMIT].load()
            self.plain(Slot.FIRST_ROW).store(first.value)
            self.plain(Slot.ROW_LIMIT).store(stop)
            self.plain(Slot.LARGEST_CLAIM).store(largest)
            self[Slot.FIRST_TICKET].store(ticket)
            self[Slot.TICKET_LIMIT].store(ticket + items)
            self.wake_some(minimum(items - 1, WAKES))
        with when(items == 0):
            self[Slot.FINISHED].store(1)
            self.wake(0)

    def _phase_from(self, first: Value) -> tuple[Value, Value, Value]:
        """Of the next phase with any items: the row after it, its items and its largest claim."""
        next_row, items, largest = Variable(first), Variable(0), Variable(1)
        with repeat() as go_on_while:
            go_on_while(next_row.value < self.plain(Slot.ROWS).load())
            go_on_while(self[Slot.ABORT].load() == 0)
            row = next_row.value
            self.cell(row + ROWS_AHEAD, Column.KERNEL).prefetch(ROW_BYTES)
            planned = self.cell(row, Column.ITEMS)
            count = self.cell(row, Column.COUNT_ADDRESS).load()
            with when(count != 0):
                factor = self.cell(row, Column.ITEMS_PER_COUNT).load()
                most = self.cell(row, Column.MOST_ITEMS).load()
                planned.store(clamp(Pointer.at(count).view(i64).load() * factor, 0, most))
            items.value += planned.load()
            largest.value = maximum(largest.value, self.cell(row, Column.LARGEST_CLAIM).load())
            next_row.value += 1
            go_on_while((self.cell(row, Column.ENDS_PHASE).load() == 0) | (items.value == 0))
        return next_row.value, items.value, largest.value

    def _run(self, *rows: Value, item: Index, count: Index, scratch: Pointer) -> None:
        """Do `count` items from the phase's `item`th on, which may reach over several `rows`."""
        first = Variable(item)
        for row in loop(*rows):
            items = self.cell(row, Column.ITEMS).load()
            start, stop = maximum(first.value, 0), minimum(first.value + count, items)
            with when((start < stop) & (self[Slot.ABORT].load() == 0)):
                function = self.cell(row, Column.KERNEL).load()
                call(function, self.cell(row, Column.ARGUMENTS), start, stop, scratch)
            first.value -= items


class _Prefetcher:
    """One thread's progress through the weights that it will read next."""

    def __init__(self, control: _Control) -> None:
        self._control, self._known = control, Variable(0)
        self._streams = [(Variable(0), Variable(0)) for _ in range(STREAMS)]

    def advance(self) -> None:
        upcoming = self._control[Slot.UPCOMING].load()
        with when((upcoming != self._known.value) & (upcoming != 0)):
            own = Pointer.at(upcoming).view(i64, STREAMS, 2)[self._control.thread]
            for index, (start, stop) in enumerate(self._streams):
                start.value, stop.value = own[index, 0].load(), own[index, 1].load()
        self._known.value = upcoming
        for start, stop in self._streams:
            with when(start.value < stop.value):
                Pointer.at(start.value).prefetch(PREFETCH_RUN)
                start.value += PREFETCH_RUN


@kernel
def serve(work: Work, block: Pointer, thread: Value, scratch: Pointer) -> None:
    """The worker loop. Thread 0 runs one step and returns; the others run until the pool closes."""
    control = _Control(block, thread)
    leave = Atomic(block.view(i64)[select(thread == 0, Slot.FINISHED, Slot.CLOSED)])
    opens, known_limit = Variable(thread == 0), Variable(0)
    visited, spins, prefetcher = Variable(0), Variable(0), _Prefetcher(control)
    with repeat() as go_on_while:
        with when(opens.value):
            control.open_next_phase(scratch)
            opens.value = False
        go_on_while(leave.load() == 0)
        # In this order, the two are either one phase's or an empty range.
        limit, first = control[Slot.TICKET_LIMIT].load(), control[Slot.FIRST_TICKET].load()
        with when(limit != known_limit.value):
            known_limit.value, visited.value, spins.value = limit, 0, 0
        unclaimed = (first < limit) & (visited.value < control.threads)
        with when(~unclaimed | (visited.value > 0)):
            prefetcher.advance()
        with when(unclaimed):
            owner = (thread + visited.value) % control.threads
            opens.value = control.work_on(owner, first, limit, scratch)
            visited.value += 1
        with when(~unclaimed):
            pause()
            spins.value += 1
            spun_out = Variable(spins.value > control.plain(Slot.SPINS).load())
            with when(spins.value == control.plain(Slot.SPINS_IN_STEP).load()):
                spun_out.value |= control[Slot.DONE].load() < limit
            with when(spun_out.value):
                control.sleep(limit, leave)
                spins.value = 0


@kernel
def shut_down(work: Work, block: Pointer) -> None:
    """Mark the pool closed, and wake every worker so that it returns."""
    control = _Control(block, 0)
    control[Slot.CLOSED].store(1)
    for thread in loop(control.threads):
        control.wake(thread)
