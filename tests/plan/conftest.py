import pytest
from transformers import AutoConfig

from llmft.config.loader import recipe_from_keys

SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "vocab_size": 8192,
}


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """A LoRA recipe whose model is a config and nothing else, and whose data does not exist."""
    folder = tmp_path_factory.mktemp("config")
    AutoConfig.for_model("llama", **SIZES).save_pretrained(folder)
    return {
        "model": {
            "pretrained_model_name_or_path": str(folder),
            "lora": {"args": {"r": 8, "target_modules": ["q_proj", "v_proj"]}},
        },
        "train_loader": {"dataset": {"path": "missing.jsonl"}},
        "max_seq_len": 1024,
        "device_train_microbatch_size": 1,
        "activation_checkpointing": False,
    }


@pytest.fixture(scope="session")
def recipe(keys):
    return lambda *overrides: recipe_from_keys(keys, overrides)
