"""The script's own logic, with stand-ins for Slurm's commands."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.slurm"
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=11 SLURM_LOCALID=3 "$@"',
    "scontrol": '[[ $1 == show ]] && printf "first\\nsecond\\n" || echo "$@" >requeued',
    "llmft": 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $# $*"; echo "$LAST_WORDS" >&2; exit "$STATUS"',
}


@pytest.mark.parametrize(
    ("status", "last_words", "is_requeued"),
    [
        (143, "stopped: SIGTERM stopped the run after step 4, which is saved in run/ep0-ba4.", True),
        (143, "stopped: SIGTERM stopped the run while it was not training.", False),
        (1, "error: rank 3 crashed", False),
        (0, "", False),
    ],
)
def test_only_a_run_that_saved_for_its_time_limit_is_requeued(tmp_path, status, last_words, is_requeued):
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        Path(name).chmod(0o755)
    job = {"SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "8", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "nodes"}
    job |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": str(status), "LAST_WORDS": last_words}
    done = subprocess.run(["bash", SCRIPT, "my recipe.yaml"], env=job, capture_output=True, text=True)
    assert (done.returncode, Path("requeued").exists()) == (status, is_requeued)
    assert done.stdout.startswith("11 3 16 first 3 train my recipe.yaml autoresume=true\n")
