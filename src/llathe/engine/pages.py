"""The pages of the KV cache: who uses each, which tokens it holds, and which to give up next.

Pages that hold tokens form a tree, in which a path from the root spells a sequence. A slot that
has been recorded is never written again, so a full page can be shared and any page can be copied.
"""

from dataclasses import dataclass, field


def pages_for(positions: int, page_size: int) -> int:
    return -(-positions // page_size)


@dataclass(eq=False)
class Page:
    number: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)
    siblings: list["Page"] = field(default_factory=list, repr=False)
    """Its parent's children, itself among them, once it holds tokens."""
    children: list["Page"] = field(default_factory=list, repr=False)


Table = list[Page]


class PagePool:
    """Pages that nobody uses stay in the tree, as the prefix cache.

    A page costs memory from when it is first touched, whatever becomes of it. So none is evicted
    until one is needed, and an untouched one is taken only while fewer than `budget` are cached.
    `copies` are the (from, to) pairs that the next step must make, in order, before anything else.
    """

    def __init__(self, pages: int, page_size: int, budget: int) -> None:
        self.size, self.page_size, self._budget = pages, page_size, budget
        self.copies: list[tuple[int, int]] = []
        self._roots: list[Page] = []
        self._cached: dict[Page, None] = {}  # The least recently used first, which is a leaf.
        self._freed: list[int] = []
        self._touched = 0

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._freed) + len(self._cached) + self.size - self._touched

    def grow(self, table: Table, positions: int) -> bool:
        """Extend a table to hold `positions`, or take nothing and return False."""
        missing = pages_for(positions, self.page_size) - len(table)
        if missing > 0:
            if missing > self.available:
                return False
            table += [self._allocate() for _ in range(missing)]
        return True

    def match(self, tokens: list[int]) -> tuple[Table, int]:
        """The pages that hold the longest known start of `tokens`, and its length."""
        path, length, candidates = [], 0, self._roots
        while candidates and length % self.page_size == 0:
            wanted = tokens[length : length + self.page_size]
            counts = [_common_length(page.tokens, wanted) for page in candidates]
            if not (count := max(counts)):
                break
            path.append(candidates[counts.index(count)])
            length, candidates = length + count, path[-1].children
        return path, length

    def reuse(self, table: Table, tokens: list[int], computed: int) -> int:
        """Replace a table of `computed` positions if more of `tokens` are known. Say how many."""
        path, length = self.match(tokens)
        if length <= computed:
            return computed
        last, part = path[-1], length % self.page_size
        # A page that is not full has one writer, who may only add to it.
        if copied := part and (last.users or len(last.tokens) > part):
            path.pop()
        for page in path:
            page.users += 1
            self._cached.pop(page, None)
        self.release(table)
        table += path
        if copied:
            if not self.grow(table, length):
                return length - part
            # `last` may just have been evicted, but nothing overwrites it before this copy.
            self.copies.append((last.number, table[-1].number))
            self.record(table, tokens, length - part, length)
        return length

    def record(self, table: Table, tokens: list[int], start: int, stop: int) -> None:
        """Note that `tokens[start:stop]` are now in their pages, for anyone to reuse."""
        size = self.page_size
        for index in range(start // size, pages_for(stop, size)):
            page = table[index]
            if not page.tokens:
                page.siblings = table[index - 1].children if index else self._roots
                page.siblings.append(page)
            page.tokens += tokens[index * size + len(page.tokens) : min(stop, (index + 1) * size)]
            # With twins, a match would have to search below both.
            if len(page.tokens) == size and (twin := _covering(page)):
                table[index] = twin
                twin.users += 1
                self._cached.pop(twin, None)
                self._free(page)

    def release(self, table: Table) -> None:
        """Empty a table, from its end, so that no page is evicted before its children."""
        while table:
            page = table.pop()
            page.users -= 1
            if page.users:
                continue
            if self._budget and page.tokens and not _covering(page):
                self._cached[page] = None
            else:
                self._free(page)

    def forget(self) -> None:
        """Evict every cached page. The lowest go out first: the highest may have had no memory."""
        while self._cached:
            self._evict()
        self._freed.sort(reverse=True)

    def _allocate(self) -> Page:
        spent = len(self._cached) >= self._budget or self._touched == self.size
        if spent and self._cached and not self._freed:
            self._evict()
        if self._freed:
            return Page(self._freed.pop())
        self._touched += 1
        return Page(self._touched - 1)

    def _evict(self) -> None:
        del self._cached[page := next(iter(self._cached))]
        self._free(page)

    def _free(self, page: Page) -> None:
        if page.tokens:
            page.siblings.remove(page)
        self._freed.append(page.number)


def _covering(page: Page) -> Page | None:
    """Another page that holds all that this one does."""
    count = len(page.tokens)
    others = (other for other in page.siblings if other is not page)
    return next((other for other in others if other.tokens[:count] == page.tokens), None)


def _common_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
