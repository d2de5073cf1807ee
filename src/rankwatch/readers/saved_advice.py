"""Gets a saved run's advice for the commands that show it beside other things."""

from collections.abc import Collection

from rankwatch.advice.advisor import Advisor
from rankwatch.base.errors import InputError
from rankwatch.base.guard import Guard
from rankwatch.base.text import say
from rankwatch.runs.run_folder import Run
from rankwatch.schema.advice import AdviceReport


def advice_of(run: Run, kinds: Collection[str] | None = None) -> AdviceReport | None:
    """The run's advice, or only that of these kinds. On a failure it says why on stderr, and returns None."""

    def read() -> AdviceReport | None:
        try:
            return Advisor(say).for_run(run, kinds)
        except InputError as error:
            say(f"advice is left out, since {error}")
            return None

    return Guard("advice", say).run(read)
