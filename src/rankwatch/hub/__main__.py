"""The hub's entry point. The agent on rank 0's node starts it as `python -m rankwatch.hub NODE_FOLDER`."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

from rankwatch.base.lean_imports import lean_imports

with lean_imports():
    import msgspec

    from rankwatch.base.node_folder import NodeFolder
    from rankwatch.schema.hub_files import HUB_PLAN, HubPlan
    from rankwatch.schema.signals import SignalWatch


def main() -> None:
    folder = NodeFolder(Path(sys.argv[1]))
    if folder.lock("hub") is not None:
        plan = msgspec.json.decode(folder.read(HUB_PLAN) or b"", type=HubPlan)
        # TensorBoard writes to a bucket through fsspec, which needs TLS in asyncio and aiohttp.
        with nullcontext() if plan.settings.tensorboard else lean_imports():
            import asyncio

            from rankwatch.hub.serve import serve

        asyncio.run(serve(plan, folder, signals=SignalWatch()))
    os._exit(0)  # A normal exit could wait for a thread that is stuck on a network file system.


main()
