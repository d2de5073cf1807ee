"""Prints the hub's lines on the job's console."""

from rankwatch.agent.requests.handler import Handler, RequestContext
from rankwatch.schema.requests import Done, PrintLine


def handle(request: PrintLine, context: RequestContext) -> Done:
    context.console.write(request.text)
    context.console.wait_until_written()  # The hub keeps the line until then, in case the agent is killed.
    return Done()


HANDLER = Handler(PrintLine, handle, in_order=True)
