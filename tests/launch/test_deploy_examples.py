"""The training commands inside `deploy/` go on with a run. Their platforms and installs are not run here."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.support.reference import write_recipe
from tests.support.running import llmft, read_metrics

DEPLOY = Path(__file__).parents[2] / "deploy"


def in_docker():
    (arguments,) = re.findall(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    llmft(*json.loads(arguments)).ok()


def in_kubernetes():
    (container,) = yaml.safe_load((DEPLOY / "kubernetes.yaml").read_text())["spec"]["template"]["spec"]["containers"]
    llmft(*container["args"]).ok()


def in_skypilot():
    Path("llmft-env").symlink_to(sys.prefix)
    script = yaml.safe_load((DEPLOY / "skypilot.yaml").read_text())["run"]
    subprocess.run(["bash", "-ec", script], env=os.environ | {"HOME": os.getcwd(), "SAVE_FOLDER": "run"}, check=True)


@pytest.mark.parametrize("start", [in_docker, in_kubernetes, in_skypilot])
def test_a_restart_goes_on_with_the_run(tiny, start):
    llmft("train", write_recipe(tiny()), "max_duration=2ba").ok()
    before = read_metrics("run")
    start()
    assert read_metrics("run")[:2] == before
    assert [line["step"] for line in read_metrics("run")] == [1, 2, 3]


def test_the_image_has_every_file_that_the_wheel_includes():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    included = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    copied = re.findall(r"^COPY (\S+) /source/\1$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    assert set(included) <= set(copied)
