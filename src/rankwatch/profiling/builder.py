"""A short-lived process that builds a rank's capture. Its standard input is the recording, which the rank pickled."""

import gc
import os
import pickle
import signal
import sys
from pathlib import Path

from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import say
from rankwatch.profiling.capture_files import write_capture

NICENESS = 19  # The lowest priority, so that it takes no core from the ranks.


def main() -> None:
    os.nice(NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches it with the rank, and needs no traceback.
    gc.disable()  # It makes millions of objects, and frees none.
    folder, name = NodeFolder(Path(sys.argv[1])), sys.argv[2]
    capture = pickle.load(sys.stdin.buffer).capture()
    try:
        write_capture(folder, name, capture)
    except OSError as error:
        if folder.path.exists():  # Otherwise the job is over.
            say(f"can't keep a profile in {folder.path} ({error.strerror}).")


if __name__ == "__main__":
    main()
