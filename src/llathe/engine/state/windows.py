"""The pages of sliding-window layers, which a sequence gives back as its window moves on.

A page of the prefix tree may also have a window page, for the same positions. A sequence holds
those that its window covers. Any other is only cached, and a prefix can be resumed only where the
window before it is still there.
"""

from collections import Counter

from llathe.engine.state.pages import Page, PagePool, PageTable

MARGIN_PAGES = 2
"""Held before the window too, so that an edit near a sequence's end finds its own window."""
PASSED_SHARE = 4
"""One in this many of the budget's pages may be ones that a window has left behind."""


class WindowedPagePool(PagePool):
    """A pool for a model whose windows are up to `window` positions long.

    There are as many window pages as pages, so that one is always to be had. As with those, only
    the ones that are touched cost memory. Cached ones are of two kinds, each in LRU order. An
    ending lies where a prompt or a sequence ended, which is where a next turn will resume. A passed
    page lies anywhere else, and goes first.
    """

    def __init__(self, pages: int, page_size: int, budget: int, window: int) -> None:
        super().__init__(pages, page_size, budget)
        self._window = window
        self._numbers: dict[Page, int] = {}
        self._holders: Counter[Page] = Counter()
        self._endings: dict[Page, None] = {}
        self._passed: dict[Page, None] = {}
        self._freed_numbers: list[int] = []

    def window_numbers(self, table: PageTable) -> list[int]:
        """Page 0 stands for those that have been given back, which no query reads."""
        return [0] * table.passed + [self._numbers[page] for page in table[table.passed :]]

    def match(self, tokens: list[int]) -> tuple[list[Page], int]:
        """As far back as it takes to find a whole window."""
        path, length = super().match(tokens)
        for index in reversed(range(len(path))):
            if index < self._first_visible(length):
                break
            if path[index] not in self._numbers:
                path, length = path[:index], index * self.page_size
        return path, length

    def record(self, table: PageTable, tokens: list[int], start: int, stop: int) -> None:
        """Also give back the pages that the window has left."""
        super().record(table, tokens, start, stop)
        prompt_start = self._first_visible(table.prompt) - MARGIN_PAGES
        while table.passed < self._first_visible(stop) - MARGIN_PAGES:
            ends_prompt = prompt_start <= table.passed <= table.prompt // self.page_size
            self._drop(table[table.passed], self._endings if ends_prompt else self._passed)
            table.passed += 1

    def release(self, table: PageTable) -> None:
        for page in reversed(table[table.passed :]):
            self._drop(page, self._endings)
        table.passed = 0
        super().release(table)

    def clear_cache(self) -> None:
        super().clear_cache()
        self._freed_numbers.sort(reverse=True)

    def _attach(self, table: PageTable, path: list[Page], length: int) -> None:
        super()._attach(table, path, length)
        first = self._first_visible(length)
        table.passed = first
        while (
            table.passed > max(0, first - MARGIN_PAGES) and path[table.passed - 1] in self._numbers
        ):
            table.passed -= 1
        for page in path[table.passed :]:
            self._hold(page)
        # The conversation has moved on from its earlier endings.
        for page in path[: table.passed]:
            if page in self._endings:
                self._passed[page] = self._endings.pop(page)

    def _append_copy(self, table: PageTable, source: Page) -> None:
        number = self._numbers[source]
        super()._append_copy(table, source)
        self.window_copies.append((number, self._numbers[table[-1]]))

    def _merge(self, page: Page, duplicate: Page) -> None:
        if duplicate not in self._numbers:
            self._numbers[duplicate] = self._numbers.pop(page)
        self._hold(duplicate)
        super()._merge(page, duplicate)

    def _allocate(self) -> Page:
        page = super()._allocate()
        if not self._freed_numbers:
            full = len(self._passed) + len(self._endings) >= self._budget
            if self._passed and (full or len(self._passed) * PASSED_SHARE >= self._budget):
                self._forget(next(iter(self._passed)))
            elif self._endings and full:
                self._forget(next(iter(self._endings)))
        self._numbers[page] = (
            self._freed_numbers.pop() if self._freed_numbers else len(self._numbers)
        )
        self._hold(page)
        return page

    def _free(self, page: Page) -> None:
        super()._free(page)
        self._forget(page)

    def _first_visible(self, position: int) -> int:
        """The first page that a query sees from anywhere on the page of `position`."""
        return max(0, position - position % self.page_size + 1 - self._window) // self.page_size

    def _hold(self, page: Page) -> None:
        self._holders[page] += 1
        self._endings.pop(page, None)
        self._passed.pop(page, None)

    def _drop(self, page: Page, cached: dict[Page, None]) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            cached[page] = None

    def _forget(self, page: Page) -> None:
        """Free a page's window page, if it has one."""
        for pages in (self._holders, self._endings, self._passed):
            pages.pop(page, None)
        if page in self._numbers:
            self._freed_numbers.append(self._numbers.pop(page))
