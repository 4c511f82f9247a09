"""The program that the launcher starts for each rank."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from llmft.errors import LlmftError
from llmft.io import console
from llmft.io.user_code import unpack_objects
from llmft.launch import output, startup
from llmft.launch.commands import function_named


def _end_with_launcher(launcher: int) -> None:
    """Exits when the launcher does. If it is killed outright, no rank may stay and hold the GPUs and the run folder."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os._exit(1)


def main(job_pipe: str, launcher: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during an import should not print a traceback.
    startup.begin()
    threading.Thread(target=_end_with_launcher, args=(int(launcher),), daemon=True).start()
    job = json.loads(Path(job_pipe).read_text())
    unpack_objects(job["code"])
    work = function_named(job["type"]).from_message(job["work"])
    work.vouch_for_its_code()
    from llmft.launch.rank import run_rank

    try:
        run_rank(function_named(job["function"]), work)
    except LlmftError as error:  # It came before the ranks had connected. `run_rank` handles later errors itself.
        if error.exit_status < 128:
            console.report(error)
        sys.exit(error.exit_status)
    finally:
        output.abandon_if_broken()


if __name__ == "__main__":
    main(*sys.argv[1:])
