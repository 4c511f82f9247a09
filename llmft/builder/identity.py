"""What makes a run this run."""

import secrets

from llmft.builder.spec import ModelSpec
from llmft.checkpoint.state import BaseIdentity, RunIdentity
from llmft.config.recipe import Recipe
from llmft.data.preparing import Data
from llmft.model.adapters.lora import adapter_config
from llmft.model.loading.meta_model import MetaModel
from llmft.topology import Channel


def identify(
    recipe: Recipe, spec: ModelSpec, meta: MetaModel, data: Data, run_id: str | None, channel: Channel
) -> RunIdentity:
    """The first rank fetches the base's weights here, to take their fingerprint. Collective."""
    base, settings = spec.base, recipe.model
    return RunIdentity(
        run_id=run_id or channel.from_first(lambda: secrets.token_hex(8)),
        run_name=recipe.run_name,
        base=BaseIdentity(
            name=base.name,
            revision=base.repository.revision,
            fingerprint=channel.from_first(lambda: base.fingerprint),
            pretrained=settings.pretrained,
            config_overrides=settings.config_overrides,
            trust_remote_code=settings.trust_remote_code,
            quantization=settings.quantization,
        ),
        lora=adapter_config(meta.model),
        vocab_size=spec.vocab_size,
        new_token_ids=spec.new_token_ids,
        stop_token_ids=data.stop_token_ids,
        prompt_format=data.prompt_format,
        data_fingerprint=data.train.fingerprint,
        objective=recipe.objective.name,
        optimizer=recipe.optimizer.name,
    )
