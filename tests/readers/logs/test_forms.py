"""The same log gives the same verdict however it is prefixed, interleaved, saved or padded."""

import gzip
import json
import os
import random
import re

import pytest
from support.logs import CUT_OFF, crash, hang, steps, torchrun, traceback, verdicts, watchdog, write

from rankwatch.base.errors import InputError
from rankwatch.cli.main import main
from rankwatch.readers import files
from rankwatch.readers.analysis import analyze
from rankwatch.readers.logs import reader, scan

CRASH, HANG = [("rank_lost", (2,), "exception", 41)], [("hang", (2,), "blocked", None)]
PREFIXES = [
    "",
    " 0: ",
    "[pod/train-0/pytorch] ",
    "[pod/train-0/pytorch] 2026-03-01T10:00:00.123456789Z ",
    "2026-03-01T10:00:00.123456789Z stderr F ",
    "\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.2)\x1b[0m ",
    "[2026-03-01 10:00:00,123] ",
    "Mar 01 10:00:00 ",
    "worker-3: ",
    "trainer-1  | ",
]
BAR = "\r 45%|████▌     | 45/100 [00:09<00:11,  4.98it/s]"
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: f"Données\n{text}".encode("cp1252"),
    "title": lambda text: f"Here is the log, from last night:\n```\n{text}```".encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "from a web page": lambda text: text.replace(" ", "\xa0").encode(),
    "zeros": lambda text: b"\0" * 300_000 + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip, cut short": lambda text: gzip.compress(text.encode())[:-8],
    "tee": lambda text: re.sub(r"(?m)^\[rank(\d)\]", r"[default\1]:\g<0>", text).encode(),
    "unknown prefix": lambda text: re.sub(r"(?m)^(?=.)", "Mar 01 10:00:00 n1 job[7]: ", text).encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_log_as_people_save_it(tmp_path, save):
    for lines, expected in ((crash()[30:], CRASH), ([*hang()[:36], *traceback(0, "OSError: x"), *hang()[36:]], HANG)):
        (tmp_path / "log").write_bytes(save("\n".join(lines) + "\n"))
        assert verdicts(tmp_path / "log") == expected


@pytest.mark.parametrize("seed", range(60))
def test_the_culprit_is_found_in_any_form(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "BLOCK_BYTES", rng.choice([97, 1000, 1 << 18]))
    monkeypatch.setattr(scan, "FIRST_LINES", rng.choice([0, 2000]))
    size, is_hang = rng.randint(2, 12), rng.random() < 0.5
    culprit, blamed = rng.sample(range(size), 2)
    queues = [watchdog(rank) if is_hang else traceback(rank, CUT_OFF) for rank in range(size) if rank != culprit]
    queues += [] if is_hang else [traceback(culprit, "\x1b[35mValueError\x1b[0m: bad shape", 41)]
    lines = [*steps(rng.randint(1, 40)), *traceback(None, "OSError: retrying", 5), *steps(20)]
    while queues := [queue for queue in queues if queue]:
        line = rng.choice(queues).pop(0)
        if rng.random() < 0.1:
            lines[-1] += line  # Two ranks wrote at once.
        else:
            lines.append(BAR + line if rng.random() < 0.1 and len(lines) < 90 else line)
    prefix = rng.choice(PREFIXES)
    path = write(tmp_path / "log", [prefix + line for line in (*lines, *torchrun(size, blamed, -6 if is_hang else 1))])
    kind, _, cause, line = (HANG if is_hang else CRASH)[0]
    assert verdicts(path) == [(kind, (culprit,), cause, line)]


@pytest.mark.parametrize("seed", range(40))
def test_a_mangled_log_gets_a_verdict_or_a_clear_error(tmp_path, capsys, seed):
    rng = random.Random(seed)
    pool = [*crash(), *hang(), *torchrun(2, 1, -9, first=6), "srun: error: n: tasks 0-99999: Killed"]
    lines = [re.sub(r"\d+", lambda m: rng.choice([m[0]] * 8 + ["0", "70000", "9" * 30]), x) for x in pool]
    lines = [line[: rng.choice([None] * 9 + [30])] for line in rng.sample(lines, rng.randint(1, len(lines)))]
    assert main(["analyze", str(write(tmp_path / "log", lines)), *["--json"] * (seed % 2)]) in (0, 2)


@pytest.mark.parametrize(
    "noise",
    ["x" * 100, BAR, "\n".join([*traceback(None, "OSError: retrying", 5), "step 1 loss 2", ""]), "Error: \n"],
    ids=["one line", "progress bars", "tracebacks", "marks"],
)
def test_a_failure_in_the_middle_of_noise(tmp_path, monkeypatch, noise):
    monkeypatch.setattr(reader, "ALLOWANCE_LINES", 3000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(scan, "BLOCK_BYTES", 4096)
    filler = noise * (500_000 // len(noise))
    assert verdicts(write(tmp_path / "log", [filler, *crash(), filler])) == CRASH


def test_past_the_allowance_only_whole_attempts_show_who_is_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "ALLOWANCE_LINES", 2000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(scan, "BLOCK_BYTES", 4096)
    assert verdicts(write(tmp_path / "log", hang() * 300)) == HANG
    # Rank 2 did time out, in a part that is skipped.
    repeated = [*watchdog(0), *watchdog(1), *watchdog(3)] * 500
    assert verdicts(write(tmp_path / "log", [*repeated, *watchdog(2), *repeated])) == [("hang", (), None, None)]


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1 << 20)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"step 1 loss 2\n" * 200_000))
    with pytest.raises(InputError, match="more than the limit of 1 MiB"):
        analyze(tmp_path / "bomb.gz")
    monkeypatch.setattr(files, "MAX_FILES", 1)
    write(tmp_path / "other.log", steps())
    with pytest.raises(InputError, match="limit of 1 files"):
        analyze(tmp_path)


def test_text_from_a_log_stays_text(tmp_path, capsys):
    path = write(tmp_path / "\x1b[2J.log", traceback(1, "ValueError: [bold]x[/bold] \x1bc\x07\x9b2J \u202e<b>"))
    assert main(["analyze", str(path)]) == 0
    shown = capsys.readouterr().out
    assert "[bold]x[/bold]" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_log_from_a_pipe(capsys):
    reading, writing = os.pipe()
    os.write(writing, "\n".join(crash()).encode())
    os.close(writing)
    assert main(["analyze", f"/dev/fd/{reading}", "--json"]) == 0
    os.close(reading)
    result = json.loads(capsys.readouterr().out)
    assert (result["findings"][0]["ranks"], result["advice"]) == ([2], [])
    assert f"/dev/fd/{reading}:31" in result["notes"][0]
