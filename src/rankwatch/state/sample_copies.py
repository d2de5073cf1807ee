"""Finds ranks, and loader workers, that train on each other's samples.

Both are "readers", which should divide a pass over the data between them. A sample that comes twice proves nothing: the
data may hold copies, be drawn with replacement, or have begun its next epoch. But in all those cases a reader repeats
its own samples about as often as any one other reader's. Only readers that divide the data wrongly repeat each other
and never themselves.
"""

from collections import Counter
from dataclasses import dataclass

from rankwatch.schema.checks import LISTED_BATCHES, LISTING_RANKS, UNKNOWN_WORKER, Listing, Order, unpack_hashes
from rankwatch.schema.report import Check

# Copies are counted as pairs of batches, since the samples of a batch often come together. By chance, one pair in as
# many as there are readers is within one reader. The verdict waits until chance would have given this many, and
# then allows this share of them. So chance passes about once in 60,000 tries.
EXPECTED_OWN_PAIRS, OWN_SHARE = 16, 1 / 8
MAX_NEEDED_PAIRS = 256  # With many readers, more would never be listed.
MIN_BATCHES = 4  # For each reader. A shorter pass is a look at the data, or one random draw.
# The least share of samples that are copies. A sampler that isn't random is meant to give none. Its share grows through
# the epoch, of which only the start is seen.
MIN_SHARES = {Order.STREAM: 0.05, Order.RANDOM_EPOCHS: 0.05, Order.EPOCHS: 0.005}
GUESSED_SHARE = 0.3  # The same, where it isn't known which worker made a batch.
# In a stream, readers may swap shards for the next epoch. They then all read only copies, and one that has at most this
# share of copies shows that the first epoch isn't over.
STILL_NEW_SHARE = 0.6
INVOLVED_SHARE = 0.1  # A reader is named if it has this share of the copies of the reader that has most.
MAX_WORKERS = 256
IDLE_STEPS = 64  # After this many steps with no listed batch, the hashes are dropped.


@dataclass(frozen=True)
class Copied:
    first_step: int
    readers: tuple[int, ...]
    share: float  # Of the listed samples. Copies of samples that weren't listed are not in it.


@dataclass
class _Counts:
    samples: int = 0
    copies: int = 0
    pairs: int = 0
    own_pairs: int = 0


class Readers:
    """Counts the samples that readers take from each other within each pass over the data."""

    def __init__(self) -> None:
        self._earlier, self._counts = _Counts(), _Counts()  # Of the passes that have ended, and of this one.
        self._involved: Counter[int] = Counter()
        self._first_step = self._pass_step = 0
        self._holders: dict[int, int] = {}  # By hash: a bit for each reader that has had it in this pass.
        self._last_batch: dict[int, int] = {}  # By hash: the last batch that had it.
        self._batches: list[tuple[int, int, int]] = []  # The reader, samples and copies of each batch of this pass.
        self._readers: Counter[int] = Counter()  # Their batches in this pass.

    def add(self, check: Check, reader: int, hashes: list[int], *, guessed_workers: int = 0) -> Copied | None:
        """Add a batch. Returns what is copied, if that is now beyond doubt."""
        if (pass_step := int(check.values[Listing.PASS_STEP])) > self._pass_step:
            self._begin_pass(pass_step)
        if pass_step < self._pass_step or not hashes or len(self._batches) >= LISTED_BATCHES * LISTING_RANKS:
            return None
        number, bit, counts = len(self._batches), 1 << reader, self._counts
        own, others, copies = set(), set(), 0
        for sample in hashes:
            holders = self._holders.get(sample, 0)
            if holders & bit:
                own.add(self._last_batch[sample])
            elif holders:
                others.add(self._last_batch[sample])
                copies += 1
            self._holders[sample], self._last_batch[sample] = holders | bit, number
        self._batches.append((reader, len(hashes), copies))
        self._readers[reader] += 1
        counts.samples, counts.copies = counts.samples + len(hashes), counts.copies + copies
        counts.pairs, counts.own_pairs = counts.pairs + len(others), counts.own_pairs + len(own)
        if not copies:
            return None
        self._first_step = self._first_step or check.step
        for other in others:
            self._involved.update((reader, self._batches[other][0]))
        return self._verdict(Order(int(check.values[Listing.ORDER])), check.values[Listing.SHARE], guessed_workers)

    def _begin_pass(self, step: int) -> None:
        self._earlier = self._totals()
        self._pass_step, self._counts = step, _Counts()
        self._holders, self._last_batch, self._batches, self._readers = {}, {}, [], Counter()

    def _totals(self) -> _Counts:
        """The counts with those of this pass, less the few copies by which a sampler makes shards equally long."""
        earlier, counts, padding = self._earlier, self._counts, len(self._readers) - 1
        if not self._batches or len(self._batches) < MIN_BATCHES * len(self._readers):
            return earlier
        return _Counts(
            earlier.samples + counts.samples,
            earlier.copies + max(counts.copies - padding, 0),
            earlier.pairs + max(counts.pairs - 2 * padding, 0),  # A batch of padding may straddle two others.
            earlier.own_pairs + counts.own_pairs,
        )

    def _verdict(self, order: Order, listed_share: float, guessed_workers: int) -> Copied | None:
        totals, readers = self._totals(), len(self._readers)
        if totals.pairs < min(EXPECTED_OWN_PAIRS * readers, MAX_NEEDED_PAIRS):
            return None
        if totals.own_pairs > OWN_SHARE * totals.pairs / readers:
            return None
        share = totals.copies / totals.samples
        if share < (GUESSED_SHARE if guessed_workers else MIN_SHARES[order] * listed_share):
            return None
        if guessed_workers and 2 * self._readers[guessed_workers - 1] < self._readers[0]:  # Not all of them repeat it.
            return None
        if order is Order.STREAM and not self._has_new_samples(STILL_NEW_SHARE * listed_share**2):
            return None
        least = INVOLVED_SHARE * max(self._involved.values())
        return Copied(self._first_step, tuple(sorted(r for r, n in self._involved.items() if n >= least)), share)

    def _has_new_samples(self, most_copies: float) -> bool:
        """Whether some reader had mostly new samples while the later half of the copies came."""
        samples: Counter[int] = Counter()
        copies: Counter[int] = Counter()
        left = self._counts.copies / 2
        for reader, listed, copied in reversed(self._batches):
            samples[reader] += listed
            copies[reader] += copied
            if (left := left - copied) <= 0:
                break
        return any(copies[reader] <= most_copies * listed for reader, listed in samples.items())


class _Workers:
    """One rank's loader workers. Their samples and their labels are compared apart, since augmentation changes one."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._samples, self._labels = Readers(), Readers()
        self._times: Counter[str] = Counter()

    def add(self, check: Check, labels: int, hashes: list[int]) -> Copied | None:
        worker, guessed = int(check.values[Listing.WORKER]), 0
        if worker == UNKNOWN_WORKER:  # If each worker makes every batch, the second to bring one is another worker.
            worker, guessed = self._times[check.name] % self.count, self.count
            self._times[check.name] += 1
        worker %= self.count
        by_samples = self._samples.add(check, worker, hashes, guessed_workers=guessed)
        return by_samples or self._labels.add(check, worker, [labels] * bool(labels))


class SampleCopies:
    """Compares the samples of ranks and of their workers. Only the first batches are listed, so results are kept."""

    def __init__(self) -> None:
        self.between_workers: dict[int, tuple[int, Copied]] = {}  # By rank, with its number of workers.
        self.between_ranks: dict[tuple[int, str], Copied] = {}  # By data-parallel group and role.
        self.saw_start = False  # False in a hub that was restarted after the first batch.
        self._taken: dict[int, int] = {}  # By rank, the number of its last listing.
        self._workers: dict[int, _Workers] = {}
        self._groups: dict[tuple[int, str], Readers] = {}
        self._waiting: list[tuple[int, int, Check]] = []  # The step and the rank of each.
        self._last_step = 0

    def add(self, rank: int, check: Check) -> None:
        if rank >= LISTING_RANKS or check.key <= self._taken.get(rank, 0):  # A report whose reply was lost comes again.
            return
        self._taken[rank], self._last_step = check.key, max(self._last_step, check.step)
        self.saw_start |= check.key == 1
        if len(self._waiting) < LISTED_BATCHES * LISTING_RANKS:
            self._waiting.append((check.step, rank, check))
        if not 1 < (count := int(check.values[Listing.WORKERS])) <= MAX_WORKERS or rank in self.between_workers:
            return
        if rank not in self._workers or self._workers[rank].count != count:
            self._workers[rank] = _Workers(count)
        labels, *hashes = unpack_hashes(check.name)
        if copied := self._workers[rank].add(check, labels, hashes):
            self.between_workers[rank] = count, copied
            del self._workers[rank]

    def complete(self, step: int, roles: dict[int, str]) -> None:
        """Compare the ranks up to this step, which all have reported. `roles` is by rank."""
        ready = sorted((each for each in self._waiting if each[0] <= step), key=lambda each: each[:2])
        self._waiting = [each for each in self._waiting if each[0] > step]
        seen = set()
        for at, rank, check in ready:
            key = check.group, roles.get(rank, "")
            # Whole batches that are equal in one step are `same_batches`, or are shared on purpose.
            if (key, at, check.name) in seen:
                continue
            seen.add((key, at, check.name))
            readers = self._groups.get(key) or self._groups.setdefault(key, Readers())
            if copied := readers.add(check, rank, unpack_hashes(check.name)[1:]):
                self.between_ranks[key] = copied
        if step - self._last_step > IDLE_STEPS:
            self._workers, self._groups = {}, {}
