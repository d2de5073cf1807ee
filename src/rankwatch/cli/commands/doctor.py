"""Say what can be measured on this machine, and how to mend what can't."""

import argparse
import os
import shutil
import textwrap

from rankwatch.base.text import plural, printable

_INDENT = " " * 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It ends with a short job, on a GPU if there is one. The status is 1 if a check failed."


def execute(_options: argparse.Namespace) -> int:
    from rankwatch.cli import checkup, trial
    from rankwatch.cli.checkup import Grade, Result

    grades = []
    width = max(shutil.get_terminal_size().columns, 60)

    def tell(*results: Result) -> None:
        for result in results:
            grades.append(result.grade)
            for label, text in ((f"{result.grade.value:<5}{result.name:<10}", result.found), (_INDENT, result.advice)):
                for line in textwrap.wrap(printable(text), width, initial_indent=label, subsequent_indent=_INDENT):
                    print(line, flush=True)

    tell(*checkup.check_settings(os.environ), checkup.check_shared_memory())
    tell(checkup.check_py_spy())
    tell(checkup.check_extension())
    results, gpus = checkup.check_torch()
    tell(*results)
    tell(checkup.check_nvml(gpus))
    if results[0].grade is Grade.OK:
        where = f"{plural(trial.ranks_for(gpus), 'rank')} on the {'GPU' if gpus else 'CPU'}"
        print(f"\nTraining {where} for some seconds. Times are measured/known, in ms.", flush=True)
        tell(*trial.run_trial(gpus))
    failed = grades.count(Grade.FAIL)
    print(f"\n{plural(failed, 'check')} failed." if failed else "\nThe measured phases match the known ones.")
    return int(bool(failed))
