import pytest

from rankwatch.base.errors import SettingError
from rankwatch.schema.settings import read_settings
from rankwatch.schema.tags import label_of


def tags(text):
    return dict(read_settings({}, {"RANKWATCH_TAGS": text}).tags)


def test_tags_are_read_as_people_type_them():
    assert tags(" team = speech, note=a=b c,\r\n") == {"team": "speech", "note": "a=b c"}
    assert read_settings({"tags": {"size": 7, "list": "a,b"}}, {}).tags == (("size", "7"), ("list", "a,b"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("team=a,hunter2", "Check tag number 2"),
        ("=hunter2", "NAME=VALUE"),
        ("a b=hunter2", "NAME=VALUE"),
        ("a-b=hunter2,a_b=2", "a_b is there twice"),
        ("a=" + "hunter2" * 30, "at most 200 characters"),
        (",".join(f"t{number}=hunter2" for number in range(17)), "at most 16 tags"),
    ],
)
def test_a_bad_tag_is_refused_and_not_quoted(text, words):
    with pytest.raises(SettingError, match=f"RANKWATCH_TAGS must be .*{words}") as refusal:
        tags(text)
    assert "hunter2" not in str(refusal.value)


def test_a_tag_never_takes_a_label_that_means_something_else():
    names = ["team", "Model-Size", "job", "run", "7b", "__name__"]
    assert list(map(label_of, names)) == ["team", "model_size", "tag_job", "tag_run", "tag_7b", "tag___name__"]


def test_the_log_has_only_the_names():
    assert read_settings({"tags": "team=a,key=hunter2"}, {}).describe() == "tags=team/key"
