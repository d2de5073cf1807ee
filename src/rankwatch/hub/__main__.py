"""The hub's entry point. The agent on rank 0's node starts it as `python -m rankwatch.hub NODE_FOLDER`."""

import asyncio
import os
import sys
from pathlib import Path

import msgspec

from rankwatch.base.node_folder import NodeFolder
from rankwatch.hub.serve import serve
from rankwatch.schema.hub_files import HUB_PLAN, HubPlan
from rankwatch.schema.signals import SignalWatch

signals = SignalWatch()
folder = NodeFolder(Path(sys.argv[1]))
if folder.lock("hub") is not None:
    asyncio.run(serve(msgspec.json.decode(folder.read(HUB_PLAN) or b"", type=HubPlan), folder, signals=signals))
os._exit(0)  # A normal exit could wait for a thread that is stuck on a network file system.
