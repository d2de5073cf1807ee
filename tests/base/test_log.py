import logging
import os
import threading

import pytest

from rankwatch.base import log

LOGGER = logging.getLogger("rankwatch.part")


@pytest.fixture
def lines():
    found = []
    with log.capturing(lambda _level, more: found.extend(more)):
        log.set_level("info")
        yield found


def test_users_text_is_one_bounded_line(lines):
    LOGGER.info("run %s", "a\nERROR forged\x1b[2J\u2028\udc80" + "x" * 10**5)
    LOGGER.debug("too detailed")
    (line,) = lines
    assert r"Z INFO part: run a\nERROR forged\x1b[2J\u2028\udc80x" in line and len(line) == log.MAX_LINE_CHARACTERS


def test_secrets_and_their_parts_are_hidden_in_messages_and_tracebacks(lines):
    token, url = "s3cret\\token", "https://me:s3cret-word@example.org/hooks/s3cret?key=s3cret"
    log.hide(token, url)
    parts = [token, url, "/hooks/s3cret", "s3cret-word", "key=s3cret"]
    LOGGER.error("%s %s", " ".join(parts), parts, exc_info=ValueError(url))
    assert "ValueError" in lines[-1] and "s3cret" not in "".join(lines)


def test_a_threads_traceback_is_logged_and_not_printed(lines, capfd):
    thread = threading.Thread(target=lambda: 1 / 0, name="reader")
    with log.capturing(lambda *_: None):  # Pytest sets its own hook after the fixtures.
        thread.start()
        thread.join()
    assert "the thread reader failed" in lines[0] and lines[-1] == "    ZeroDivisionError: division by zero"
    assert capfd.readouterr() == ("", "")


def test_a_file_keeps_early_lines_and_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_FILE_BYTES", 100)
    file = log.LogFile()
    file.add(["early"])
    file.open(tmp_path / "hub.log")
    assert file.flush(60) and (tmp_path / "hub.log").read_text() == "early\n"
    for number in range(100):
        file.add([f"line {number}"])
        file.flush(60)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.keys() == {"hub.log", "hub.log.1"} and max(sizes.values()) <= 100
    assert (tmp_path / "hub.log").read_text().endswith("line 99\n")


def test_a_stuck_disk_holds_up_nobody_and_takes_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_QUEUED_CHARACTERS", 40)
    os.mkfifo(path := tmp_path / "hub.log")  # Opening it blocks until it is read.
    file = log.LogFile()
    for _ in range(1000):
        file.add(["line"])
    file.open(path)
    assert not file.flush(0.01)
    *kept, note = path.read_text().splitlines()
    assert kept == ["line"] * 10 and "990 lines were dropped" in note


def test_writing_goes_on_after_an_error_and_counts_the_loss(tmp_path):
    file, path = log.LogFile(), tmp_path / "gone" / "hub.log"
    file.open(path)
    file.add(["lost", "lost"])
    assert not file.flush(60)
    path.parent.mkdir()
    file.add(["kept"])
    assert file.flush(60)
    kept, note = path.read_text().splitlines()
    assert kept == "kept" and "2 lines were dropped" in note
