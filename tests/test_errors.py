import json
from dataclasses import asdict

import pytest

from llmft.errors import Damage, Failure, Interrupted, ModelError, StorageError, TrainingError
from llmft.io.storage import MissingFile


@pytest.mark.parametrize(
    ("error", "kind", "status"),
    [
        (ModelError("planted"), ModelError, 2),
        (Damage("planted"), Damage, 2),
        (MissingFile("planted"), StorageError, 2),
        (Interrupted("planted", 2), Interrupted, 130),
        (KeyError("planted"), TrainingError, 1),
    ],
)
def test_an_error_keeps_its_kind_and_exit_status_on_the_way_to_another_rank(error, kind, status):
    sent = json.dumps(asdict(Failure.of(error, rank=1)))
    received = Failure(**json.loads(sent)).as_error()
    assert (type(received), received.exit_status) == (kind, status)
    assert "planted" in str(received)
