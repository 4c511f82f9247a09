"""Works out a run's identity: the base, adapter, data and settings that its checkpoints record and a resume checks."""

import hashlib
import os
import secrets
from typing import Any

import numpy as np

from llmft.checkpoint.state import BaseIdentity, RunIdentity
from llmft.config.differences import environment_digests
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.recipe import Recipe
from llmft.config.settings import resolved_settings
from llmft.data.preparation import Data
from llmft.distributed.topology import Channel
from llmft.layout.model_spec import ModelSpec
from llmft.layout.teacher import about_the_teacher
from llmft.model.adapters.lora import adapter_commit, adapter_config
from llmft.model.loading.meta_model import MetaModel
from llmft.types.criterion import Criterion
from llmft.version import VERSION


def identify(
    recipe: Recipe,
    spec: ModelSpec,
    meta: MetaModel,
    data: Data,
    teacher: ModelSpec | None,
    run_id: str | None,
    channel: Channel,
) -> RunIdentity:
    """Collective. The first rank fetches the weights of the base and the teacher here, to take their fingerprints."""
    base = spec.base
    settings = recipe.model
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
    with about_the_teacher():
        teacher_fingerprint = channel.from_first(lambda: teacher.base.fingerprint) if teacher else None
    commits = data.commits | {
        "model.revision": base.repository.revision,
        "model.pretrained_lora_revision": channel.from_first(lambda: adapter_commit(settings)),
        "objective.teacher_revision": teacher.base.repository.revision if teacher else None,
    }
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
            spares_layers=spec.spares_layers,
            labels=list(base.labels),
        ),
        lora=adapter_config(meta.model),
        vocab_size=spec.vocab_size,
        new_token_ids=spec.new_token_ids,
        stop_token_ids=list(data.prompt_format.stop_token_ids),
        prompt_format=data.prompt_format.without_environment(recipe).to_json(),
        data_fingerprint=data.train.fingerprint,
        objective=recipe.objective.name,
        optimizer=recipe.optimizer.name,
        llmft_version=VERSION,
        settings=resolved_settings(recipe, {key: commit for key, commit in commits.items() if commit}),
        means_best=recipe.callbacks.early_stopper is not None,
        teacher_fingerprint=teacher_fingerprint,
        eval_fingerprint=_eval_fingerprint(data, recipe),
        best_by=recipe.best_by,
        environment_digests=environment_digests(recipe.written, run_id),
        input_folders={key: os.path.abspath(folder) for key, folder in folders.items() if os.path.isdir(folder)},
    )


def _eval_fingerprint(data: Data, recipe: Recipe) -> str:
    """Identifies the examples, the weights of their sets and the metric that decide which checkpoint is best."""
    parts: list[tuple[str, Any]] = []
    for label, weight in data.eval_weights.items():
        examples = data.evals[label]
        evaluated = examples.select(np.arange(len(examples))[: recipe.most_eval_examples])
        parts.append((evaluated.fingerprint, weight))
    if parts and recipe.criterion != Criterion():
        parts.append((repr(recipe.criterion), recipe.eval_max_new_tokens))
    if len(parts) > 1:
        return hashlib.sha256(str(parts).encode()).hexdigest()
    return parts[0][0] if parts else ""
