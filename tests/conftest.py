import functools
import os
import signal

import pytest

# Set before any library reads them. No test talks to a real service, apart from downloading public models.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    TORCHINDUCTOR_COMPILE_THREADS="1",  # or each rank that compiles starts a pool, which imports torch again
    TORCHINDUCTOR_VEC_ISA_OK="1",  # or it starts an interpreter to try each of the CPU's instruction sets
    GLOO_SOCKET_IFNAME="lo",
)
for name in ("RUN_NAME", "HF_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_URI", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"):
    os.environ.pop(name, None)
# A process that has seen a GPU cannot fork one that uses it, so only the ranks of `gpu` tests see any.
_GPUS = os.environ.setdefault("LLMFT_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Under nohup, the runs that tests start would inherit that this signal is ignored.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


# `scripts/test --fast` runs the tests whose ids start with one of these: quick units, and each command once.
_FAST = (
    "tests/test_doctests.py",
    "tests/test_rewards.py",
    "tests/config/",
    "tests/data/chat/test_answers.py",
    "tests/data/chat/test_masks.py",
    "tests/data/encode/",
    "tests/data/rows/",
    "tests/engine/test_batches.py",
    "tests/io/test_logs.py",
    "tests/optim/",
    "tests/checkpoint/test_stored_runs.py::test_it_exports_and_resumes_with_the_defaults_that_it_began_with[format_v2",
    *(f"tests/end_to_end/test_parity.py::test_layout[{layout}-lora]" for layout in ("one", "fsdp2", "tp", "pp")),
    "tests/end_to_end/test_families.py::test_all_linear_trains_the_text_model_and_its_exports_work_on_the_named_class[Gemma 3]",  # noqa: E501
    "tests/inference/test_commands.py::test_eval_gives_the_objectives_own_metrics_as_training_logged_them[dpo]",
    "tests/training/test_every_way_out.py::test_a_run_of_its_own[reward]",
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(_FAST):
            item.add_marker(pytest.mark.fast)
    # A long test that starts last would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["LLMFT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_own_folder_on_own_device(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("draws"):
        monkeypatch.setenv("LLMFT_TEST_DRAWS", "1")
    if not request.node.get_closest_marker("gpu"):
        return
    import torch

    if _GPUS == "all":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", _GPUS)
    if not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", **config)` is the folder of a small random model with a tokenizer, made once."""
    from tests.support.models import save_tiny_model

    folders = {}

    def folder(family="llama", **settings):
        key = repr((family, sorted(settings.items())))
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **settings)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published("Qwen3.5")` is the folder of a small random model in that family's published shape, made once."""
    from tests.support.published import save_published

    return functools.cache(lambda family: save_published(tmp_path_factory.mktemp("published"), family))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """`vlm("Gemma 3")` is the folder of a small random model of that family with its processor, made once."""
    from tests.support.vision import save_vlm

    def folder(family):
        if family == "Mistral 3":
            pytest.importorskip("torchvision", reason="its processor needs torchvision")
        return save_vlm(tmp_path_factory.mktemp("vlm"), family)

    return functools.cache(folder)
