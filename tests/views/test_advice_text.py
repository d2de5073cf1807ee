from rich.console import Console
from support.advised import Steps, sampled

from rankwatch.schema.script_facts import Activity
from rankwatch.views.advice_text import render_advice


def test_an_entry_names_its_line_as_a_finding_does(capsys):
    report = Steps(other=0.05).report(node=sampled((7, "post(loss)", Activity.ASIDE, 0.33)))
    Console().print(render_advice(report))
    assert "\n  line     /src/train.py:7, in train\n           post(loss)\n" in capsys.readouterr().out
