"""Works out which checkpoint of an earlier attempt a new attempt went on from.

The evidence is tried from the strongest down: the same weights, the very file that was saved, the optimizer's own
count of steps, and a file of the same name or size.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rankwatch.schema.checkpoints import Checkpoint, FileMark, Start, TrainingState
from rankwatch.schema.history import AttemptCheckpoints, AttemptRecord, Origin

Earlier = tuple[AttemptRecord, AttemptCheckpoints]


@dataclass(frozen=True, kw_only=True)
class Resumption:
    """What `resume_mismatch` compares."""

    start: Start  # Of this attempt.
    checkpoint: Checkpoint
    beginning: Start  # Of the attempt with which that checkpoint's training began.
    attempt_number: int  # Of the attempt that saved it.
    has_same_size: bool = True  # Whether that attempt had as many ranks.
    losses_before: tuple[float, ...] = ()
    losses_after: tuple[float, ...] = ()


def find_origin(start: Start, earlier: Sequence[Earlier]) -> tuple[Origin | None, Checkpoint | None]:
    """Where an attempt went on from, and the checkpoint there if its save was seen. `earlier` is oldest first."""
    if not earlier:
        return None, None
    beginning = beginning_of(earlier)
    saved = [(each, checkpoint) for each in reversed(earlier) for checkpoint in reversed(each[1].checkpoints)]
    saved_names = {file.name for _, checkpoint in saved for file in checkpoint.files}
    # What the first attempt loaded too is a pretrained model or data, unless the run has overwritten it since.
    given = {file.name for file in beginning.files} - saved_names
    files = [file for file in start.files if file.name not in given and file not in beginning.files]
    count, is_initial = optimizer_steps(start), bool(set(start.weights) & set(beginning.weights))

    def has_file(key: Callable[[FileMark], object]) -> Callable[[Checkpoint], bool]:
        loaded = set(map(key, files))
        return lambda checkpoint: not loaded.isdisjoint(map(key, checkpoint.files))

    has_name = has_file(lambda file: file.name)

    def best(*tests: Callable[[Checkpoint], bool]) -> tuple[Origin, Checkpoint] | None:
        """The checkpoint that passes the strongest test, or None.

        Ties go by the later tests, then by the file's name, then to the newest. Files saved within one tick of the
        file system's clock have the same time, and on some file systems a tick is a second.
        """
        passing = [(each, checkpoint) for each, checkpoint in saved if any(test(checkpoint) for test in tests)]
        if not passing:
            return None
        each, checkpoint = max(passing, key=lambda entry: [test(entry[1]) for test in (*tests, has_name)])
        return _at_checkpoint(each, checkpoint), checkpoint

    found = best(
        lambda checkpoint: not is_initial and not set(start.weights).isdisjoint(checkpoint.weights),
        has_file(lambda file: (file.size_bytes, file.modified_ns)),
        lambda checkpoint: bool(count) and optimizer_steps(checkpoint) == count,
    )
    if found is None and (origin := next(_by_count(count, earlier), None)):
        return origin, None
    # A pretrained model of the same architecture has the same size. It gives other weights, and no optimizer state.
    may_be_pretrained = bool(start.weights) and _is_as_empty(start, beginning)
    by_size = [] if may_be_pretrained else [has_file(lambda file: file.size_bytes)]
    if found := found or best(has_name, *by_size):
        return found
    loaded_nothing_new = len(files) == 0 and start.model_loads <= beginning.model_loads
    is_fresh = not count and (is_initial or (loaded_nothing_new and _is_as_empty(start, beginning)))
    return Origin() if is_fresh else None, None


def beginning_of(earlier: Sequence[Earlier]) -> Start:
    """The start of the last of these attempts that trained from the beginning, or else of the first."""
    fresh = (saves for record, saves in reversed(earlier) if record.origin and record.origin.attempt is None)
    return next(fresh, earlier[0][1]).start


def optimizer_steps(state: TrainingState) -> int | None:
    """The step count of the first optimizer that keeps one."""
    return next((each.steps for each in state.optimizers if each.steps is not None), None)


def _is_as_empty(start: Start, beginning: Start) -> bool:
    return sum(each.has_state for each in start.optimizers) <= sum(each.has_state for each in beginning.optimizers)


def _at_checkpoint(earlier: Earlier, checkpoint: Checkpoint) -> Origin:
    record, saves = earlier
    return Origin(
        attempt=record.id,
        step=checkpoint.step,
        at=saves.process_started_at + checkpoint.age_seconds,
        later_checkpoint_seconds=sum(each.seconds for each in saves.checkpoints if each.step >= checkpoint.step),
    )


def _by_count(count: int | None, earlier: Sequence[Earlier]) -> Iterator[Origin]:
    """The attempts that got as far as this count of optimizer steps, newest first."""
    for record, saves in reversed(earlier):
        made = (count or 0) - (optimizer_steps(saves.start) or 0)
        # An attempt that was killed with its monitor made a few more steps than were recorded.
        if made > 0 and (saves.start.step + made <= record.steps or not record.has_ended):
            yield Origin(attempt=record.id, step=saves.start.step + made)
