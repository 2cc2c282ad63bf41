"""The pages of sliding-window layers, which a sequence gives back as its window moves on.

Each page of the prefix tree may have a window page, for the same positions. A running sequence
references the window pages that it can still see. Any other is only cached, and a prefix can be
resumed only where the whole window before it is still there.
"""

from collections import Counter

from llathe.engine.state.pages import Page, PagePool, PageTable, pages_for

MARGIN_PAGES = 2
"""Kept before the window too, so that an edit near a sequence's end finds its own window."""
OUT_OF_WINDOW_FRACTION = 0.25
"""Of the budget, for the window pages that are at no resume point."""
SPARE_WINDOWS = 4
"""The most whole windows that the cache keeps beyond its budget."""


class WindowedPagePool(PagePool):
    """For windows of up to `window` positions. A window page takes `ratio` times a page's memory.

    There are as many window pages as pages, so one is always to be had; only those that are touched
    cost memory. Cached ones are in two LRU lists. Those at a resume point are where a later prompt
    is likely to start: where a prompt or a sequence ended, or where prompts have forked. The rest
    are merely out of a window, and are evicted first.

    A sequence that loses its last pages loses its resume point, and with it all the others. So both
    budgets grow with the longest sequence, each by at most half of the memory that its windows gave
    back. The cache thus never takes more than it would without windows.
    """

    def __init__(self, pages: int, page_size: int, budget: int, window: int, ratio: float) -> None:
        super().__init__(pages, page_size, budget)
        self._window, self._ratio = window, ratio
        self._base_budget = self._window_budget = budget
        self._window_page_of: dict[Page, int] = {}
        self._ref_counts: Counter[Page] = Counter()
        self._at_resume_points: dict[Page, None] = {}
        self._out_of_window: dict[Page, None] = {}
        self._at_forks: dict[Page, None] = {}
        self._freed_window_pages: list[int] = []

    def window_table(self, table: PageTable) -> list[int]:
        """Page 0 stands for those that have been given back, which no query reads."""
        first = table.first_window_page
        return [0] * first + [self._window_page_of[page] for page in table[first:]]

    def match(self, tokens: list[int]) -> tuple[list[Page], int]:
        """The longest cached prefix whose last window is cached too."""
        path, length = super().match(tokens)
        for index in reversed(range(len(path))):
            if index < self._first_visible(length):
                break
            if path[index] not in self._window_page_of:
                path, length = path[:index], index * self.page_size
        return path, length

    def record(self, table: PageTable, tokens: list[int], start: int, stop: int) -> None:
        """Also give back the pages that the window has left."""
        super().record(table, tokens, start, stop)
        while (index := table.first_window_page) < self._first_visible(stop) - MARGIN_PAGES:
            self._unref(table, index, self._serves(index, table.prompt_length))
            table.first_window_page += 1
            self._grow_budgets(table.first_window_page)

    def abandon(self, table: PageTable) -> None:
        for index in reversed(range(table.first_window_page, len(table))):
            self._unref(table, index, at_resume_point=True)
        table.first_window_page = 0
        super().abandon(table)

    def clear_cache(self) -> None:
        super().clear_cache()
        self._freed_window_pages.sort(reverse=True)

    def _attach(self, table: PageTable, path: list[Page], length: int) -> None:
        super()._attach(table, path, length)
        first = self._first_visible(length)
        earliest = max(0, first - MARGIN_PAGES)
        while first > earliest and path[first - 1] in self._window_page_of:
            first -= 1
        table.first_window_page = first
        for page in path[first:]:
            self._ref(page)
        # The conversation has moved on from where its earlier turns ended.
        for page in path[:first]:
            if page in self._at_resume_points and page not in self._at_forks:
                self._out_of_window[page] = self._at_resume_points.pop(page)

    def _append_copy(self, table: PageTable, source: Page) -> None:
        number = self._window_page_of[source]
        super()._append_copy(table, source)
        self.window_copies.append((number, self._window_page_of[table[-1]]))

    def _merge(self, page: Page, duplicate: Page) -> None:
        if duplicate not in self._window_page_of:
            self._window_page_of[duplicate] = self._window_page_of.pop(page)
        self._ref(duplicate)
        super()._merge(page, duplicate)

    def _allocate(self) -> Page:
        page, freed = super()._allocate(), self._freed_window_pages
        if not freed:
            self._evict_window_page()
        self._window_page_of[page] = freed.pop() if freed else len(self._window_page_of)
        self._ref(page)
        return page

    def _free(self, page: Page) -> None:
        super()._free(page)
        self._free_window_page(page)

    def _evict_window_page(self) -> None:
        """The oldest that is at no resume point, if those have their share or the budget is spent.
        Failing that, the oldest at a resume point, if the budget is spent.
        """
        idle = len(self._out_of_window)
        spent = idle + len(self._at_resume_points) >= self._window_budget
        if idle and (spent or idle >= OUT_OF_WINDOW_FRACTION * self._base_budget):
            self._free_window_page(next(iter(self._out_of_window)))
        elif self._at_resume_points and spent:
            self._free_window_page(next(iter(self._at_resume_points)))

    def _grow_budgets(self, given_back: int) -> None:
        if base := self._base_budget:
            most = SPARE_WINDOWS * (pages_for(self._window, self.page_size) + MARGIN_PAGES + 1)
            self._window_budget = max(self._window_budget, base + min(given_back // 2, most))
            self._budget = max(self._budget, base + int(given_back * self._ratio / 2))

    def _first_visible(self, position: int) -> int:
        """The first page that a query sees from anywhere on the page of `position`."""
        return max(0, position - position % self.page_size + 1 - self._window) // self.page_size

    def _serves(self, index: int, position: int) -> bool:
        """Whether a table's entry is needed to resume at `position`, or a little before it."""
        return self._first_visible(position) - MARGIN_PAGES <= index <= position // self.page_size

    def _ref(self, page: Page) -> None:
        self._ref_counts[page] += 1
        self._at_resume_points.pop(page, None)
        self._out_of_window.pop(page, None)

    def _unref(self, table: PageTable, index: int, at_resume_point: bool) -> None:
        page = table[index]
        if table.fork and self._serves(index, table.fork):
            self._at_forks[page] = None
        self._ref_counts[page] -= 1
        if not self._ref_counts[page]:
            del self._ref_counts[page]
            wanted = at_resume_point or page in self._at_forks
            (self._at_resume_points if wanted else self._out_of_window)[page] = None

    def _free_window_page(self, page: Page) -> None:
        for pages in (
            self._ref_counts,
            self._at_resume_points,
            self._out_of_window,
            self._at_forks,
        ):
            pages.pop(page, None)
        if page in self._window_page_of:
            self._freed_window_pages.append(self._window_page_of.pop(page))
