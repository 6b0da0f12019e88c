"""The slots of recurrent states, and the snapshots among them from which a prefix hit can go on."""

from foveal.core.step import PAGE_TOKENS, StateSlots
from foveal.scheduler.prefix_cache import PrefixCache
from foveal.scheduler.sequence import Sequence

_INTERVAL_PAGES = 64  # between snapshots, where nothing else calls for one


class StateCache:
    """A state cannot be rewound, so a prefix is reused only as far as its last snapshot.

    A snapshot is the state at the end of a page, under that page's digest. It is taken at each of a
    sequence's `branches`, at intervals, and at its latest page, where it is replaced as the sequence grows.
    That one serves pre-emption, and the next turn of a chat.

    Two slots are set aside for each sequence that may run: one to read and one to write. Further writes,
    for snapshots and drafts, are left out if the other slots are all being written.
    """

    def __init__(self, size: int, keeps_snapshots: bool = True) -> None:
        self.slots = PrefixCache(size)
        self.most_sequences = size * 3 // 8
        self.spare = size - 2 * self.most_sequences
        self._keeps_snapshots = keeps_snapshots
        self._replaceable: set[bytes] = set()  # latest pages' snapshots that no one else has used

    def last_snapshot(self, sequence: Sequence, pages: int) -> int:
        """The most of its first `pages` that end in one."""
        ends = range(pages, 0, -1)
        return next((end for end in ends if self.slots.find([sequence.page_digest(end - 1)])), 0)

    def resume(self, sequence: Sequence) -> None:
        if sequence.computed:
            digest = sequence.page_digest(sequence.computed // PAGE_TOKENS - 1)
            [sequence.state] = self.slots.find([digest])
            self.slots.hold(sequence.state)
            self._replaceable.discard(digest)

    def plan(self, sequence: Sequence, end: int) -> StateSlots:
        """For a chunk from `computed` to `end`."""
        self._drop_saves(sequence)  # of a step that was never committed
        sequence.saves[end] = self.slots.allocate()
        inside = range((end - 1) // PAGE_TOKENS, sequence.computed // PAGE_TOKENS, -1)
        branches = [page for page in inside if self._keeps_snapshots and page in sequence.branches]
        kept = [page for page in inside if self._is_kept(sequence, page)]
        latest = inside[:1] if end % PAGE_TOKENS else ()
        pages = list(dict.fromkeys([*branches, *latest, *kept]))[: self.spare]
        return self.save_also(sequence, [page * PAGE_TOKENS for page in pages])

    def save_also(self, sequence: Sequence, positions: list[int]) -> StateSlots:
        """No more of them than `spare`."""
        self.spare -= len(positions)
        sequence.saves |= {position: self.slots.allocate() for position in positions}
        return StateSlots(-1 if sequence.state is None else sequence.state, sorted(sequence.saves.items()))

    def commit(self, sequence: Sequence) -> None:
        """Once `computed` has moved on. States beyond it are those of wrong drafts."""
        for position in sorted(sequence.saves):
            if position <= min(sequence.computed, sequence.prompt.reusable) and position % PAGE_TOKENS == 0:
                self._publish(sequence, position)
        earlier, sequence.state = sequence.state, sequence.saves[sequence.computed]
        self.slots.hold(sequence.state)
        self.slots.release([] if earlier is None else [earlier])
        self._drop_saves(sequence)

    def release(self, sequence: Sequence) -> None:
        self.slots.release([] if sequence.state is None else [sequence.state])
        self._drop_saves(sequence)
        self._replaceable.discard(sequence.latest_snapshot)
        sequence.state, sequence.latest_snapshot = None, b""

    def _is_kept(self, sequence: Sequence, page: int) -> bool:
        return self._keeps_snapshots and (page in sequence.branches or page % _INTERVAL_PAGES == 0)

    def _publish(self, sequence: Sequence, position: int) -> None:
        if sequence.latest_snapshot in self._replaceable:
            self._replaceable.remove(sequence.latest_snapshot)
            self.slots.withdraw(sequence.latest_snapshot)
        page, own = position // PAGE_TOKENS, sequence.saves[position]
        digest = sequence.latest_snapshot = sequence.page_digest(page - 1)
        sequence.saves[position] = self.slots.publish(own, digest)
        if self._is_kept(sequence, page):
            self._replaceable.discard(digest)
        elif sequence.saves[position] == own:
            self._replaceable.add(digest)

    def _drop_saves(self, sequence: Sequence) -> None:
        self.spare += max(0, len(sequence.saves) - 1)
        self.slots.release(list(sequence.saves.values()))
        sequence.saves = {}
