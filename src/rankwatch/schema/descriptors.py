"""What is reported of a process whose open files keep growing."""

from rankwatch.schema.message import Message


class OpenFiles(Message, frozen=True, kw_only=True):
    pid: int  # The rank's own, or that of one of its children.
    count: int
    limit: int  # The soft RLIMIT_NOFILE.
    per_second: float
    seconds: float  # How long they have grown for.
    first_step: int
    kind: str | None = None  # What most of the new ones are, such as "sockets".
    example: str | None = None  # The path of one of those, if they have paths.

    @property
    def seconds_left(self) -> float:
        return max(self.limit - self.count, 0) / self.per_second
