"""Kills the ranks of a job that has hung for `RANKWATCH_ABORT_AFTER`."""

from rankwatch.agent.requests.handler import Handler, RequestContext
from rankwatch.schema.requests import Done, KillRanks


def handle(request: KillRanks, context: RequestContext) -> Done:
    for view in context.ranks:
        if view.info.launch.process in request.processes:
            view.kill()
    return Done()


HANDLER = Handler(KillRanks, handle)
