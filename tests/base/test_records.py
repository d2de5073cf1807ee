"""A `Record` behaves as the frozen dataclass with the same fields does."""

import copy
import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace

import msgspec
import pytest

from rankwatch.base.records import Record


class Job(Record):
    name: str
    ranks: tuple[int, ...] = ()
    token: str = field(default="", repr=False)


class Resumed(Job, kw_only=True):
    step: int
    notes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainJob:
    name: str
    ranks: tuple[int, ...] = ()
    token: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class PlainResumed(PlainJob):
    step: int
    notes: dict[str, int] = field(default_factory=dict)


@pytest.mark.parametrize(
    ("positional", "keywords"),
    [(["a"], {"step": 1}), (["a", (0, 1), "secret"], {"step": 1}), ([], {"notes": {"b": 2}, "step": 1, "name": "a"})],
)
def test_it_holds_and_shows_what_a_dataclass_does(positional, keywords):
    record, plain = Resumed(*positional, **keywords), PlainResumed(*positional, **keywords)
    assert list(vars(record).items()) == list(vars(plain).items())
    assert asdict(record) == asdict(plain)
    assert "Plain" + repr(record) == repr(plain)


@pytest.mark.parametrize("kind", [Resumed, PlainResumed])
@pytest.mark.parametrize(
    ("positional", "keywords"),
    [([], {"step": 1}), (["a", (), "", 1], {}), (["a"], {"name": "b", "step": 1}), (["a"], {"step": 1, "steps": 2})],
    ids=["missing", "keyword only", "given twice", "unknown"],
)
def test_wrong_arguments_are_refused(kind, positional, keywords):
    with pytest.raises(TypeError):
        kind(*positional, **keywords)


def test_records_are_equal_if_their_class_and_fields_are():
    assert {Job("a", (1,)), Job(name="a", ranks=(1,)), Job("a")} == {Job("a", (1,)), Job("a")}
    assert Job("a") != Job("a", token="secret")
    assert Job("a") != Resumed("a", step=1)
    assert Job("a") != PlainJob("a")


def test_a_record_changes_only_by_being_replaced():
    job = Job("a")
    with pytest.raises(FrozenInstanceError):
        job.name = "b"
    with pytest.raises(FrozenInstanceError):
        del job.name
    assert (replace(job, name="b"), job) == (Job("b"), Job("a"))


def test_each_record_gets_its_own_default_from_a_factory():
    assert Resumed("a", step=1).notes is not Resumed("a", step=1).notes


def test_a_record_survives_json_pickling_and_copying():
    record = Resumed("a", (0, 1), step=3, notes={"b": 2})
    assert msgspec.json.decode(msgspec.json.encode(record), type=Resumed) == record
    assert msgspec.json.decode(b'{"name": "a", "step": 3}', type=Resumed) == Resumed("a", step=3)
    assert pickle.loads(pickle.dumps(record)) == copy.deepcopy(record) == record
