"""What makes a run this run."""

import os
import secrets

import numpy as np

from llmft.builder.spec import ModelSpec
from llmft.checkpoint.state import BaseIdentity, RunIdentity
from llmft.config.differences import environment_digests
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.recipe import Recipe
from llmft.data.preparing import Data
from llmft.data.prompt_format import without_environment
from llmft.model.adapters.lora import adapter_config
from llmft.model.loading.meta_model import MetaModel
from llmft.topology import Channel


def identify(
    recipe: Recipe, spec: ModelSpec, meta: MetaModel, data: Data, run_id: str | None, channel: Channel
) -> RunIdentity:
    """The first rank fetches the base's weights here, to take their fingerprint. Collective."""
    base, settings = spec.base, recipe.model
    run_id = run_id or channel.from_first(lambda: secrets.token_hex(8))
    unresolved = {
        key: value for key, value in leaves(resolve_the_rest(recipe.written)) if isinstance(value, Unresolved)
    }
    inputs = {
        "model.pretrained_lora_id_or_path": settings.pretrained_lora_id_or_path,
        "tokenizer.name": recipe.tokenizer.name,
        "load_path": recipe.load_path,
    }
    folders = {key: os.path.expanduser(name) for key, name in inputs.items() if name and key not in unresolved}
    return RunIdentity(
        run_id=run_id,
        run_name=unresolved.get("run_name", recipe.run_name),
        base=BaseIdentity(
            name=base.name,
            revision=base.repository.revision,
            fingerprint=channel.from_first(lambda: base.fingerprint),
            pretrained=settings.pretrained,
            config_overrides=settings.config_overrides,
            trust_remote_code=settings.trust_remote_code,
            quantization=settings.quantization,
            quantizes_experts=bool(settings.quantization) and spec.quantizes_experts,
        ),
        lora=adapter_config(meta.model),
        vocab_size=spec.vocab_size,
        new_token_ids=spec.new_token_ids,
        stop_token_ids=data.stop_token_ids,
        prompt_format=without_environment(data.prompt_format, recipe),
        data_fingerprint=data.train.fingerprint,
        objective=recipe.objective.name,
        optimizer=recipe.optimizer.name,
        eval_fingerprint=_eval_fingerprint(data, recipe.most_eval_examples),
        environment_digests=environment_digests(recipe.written, run_id),
        input_folders={key: os.path.abspath(folder) for key, folder in folders.items() if os.path.isdir(folder)},
    )


def _eval_fingerprint(data: Data, most_examples: int | None) -> str:
    first = next(iter(data.evals.values()), None)
    return first.select(np.arange(len(first))[:most_examples]).fingerprint if first else ""
