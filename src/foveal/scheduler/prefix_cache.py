"""The pages of the KV cache, and the prefix tree over the full ones."""

from collections import OrderedDict
from collections.abc import Iterable


class PrefixCache:
    """A page's digest covers its parent's, so the map from digests is a radix tree with a page a node.

    Whoever holds a page holds its ancestors, and lets go leaf first. Evicting the page that has been
    idle longest therefore always takes a leaf.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # pages from here on have never been used, and occupy no memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, and held by no one
        self._holders: dict[int, int] = {}
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - self.held

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in digests:
            if digest not in self._by_digest:
                break
            pages.append(self._by_digest[digest])
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        elif self._untouched < self.size:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page = next(iter(self._idle))
            del self._by_digest[self._digest_of.pop(page)]
        self.hold(page)
        return page

    def extend(self, pages: list[int], length: int) -> bool:
        """Allocates all that `pages` lacks of that length, or nothing."""
        missing = length - len(pages)
        if missing > self.available:
            return False
        pages.extend(self.allocate() for _ in range(missing))
        return True

    def publish(self, page: int, digest: bytes) -> int:
        """Caches a page that has just filled. If the tree has its twin, trades it for that one."""
        cached = self._by_digest.setdefault(digest, page)
        if cached == page:
            self._digest_of[page] = digest
        else:
            self.hold(cached)
            self.release([page])
        return cached

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def withdraw(self, digest: bytes) -> None:
        """Takes one page out of the tree, if it is still there."""
        if (page := self._by_digest.pop(digest, None)) is not None:
            del self._digest_of[page]
            if page in self._idle:
                del self._idle[page]
                self._empty.append(page)

    def forget(self) -> None:
        """Empties the tree. Pages that are held stay with their holders."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._by_digest.clear()
        self._digest_of.clear()
