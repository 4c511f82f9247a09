"""An engine around a model that transformers has loaded."""

from typing import Any

from llmft.builder.compatibility import packing_rules
from llmft.builder.parallelizing import unsplit_engine
from llmft.builder.trials import prove_shortcuts
from llmft.device import visible_gpus
from llmft.engine import Engine
from llmft.engine.decoding import Limits
from llmft.microbatch import PackingRules
from llmft.model.forward.mixers import isolate_mixers
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import Kernels
from llmft.model.loading.architectures import for_the_language_model, has_two_classes
from llmft.model.probing.tiny_model import TinyModel
from llmft.topology import Degrees


def generating_engine(model: Any) -> Engine:
    """Generating needs no shortcut, so none is tried."""
    return _engine(model, Shortcuts(), Kernels(), PackingRules(packed=False))


def scoring_engine(model: Any, trust_remote_code: bool, is_portable: bool, longest: int) -> Engine:
    """For sequences of up to `longest` tokens. A model that is spread over several GPUs runs its own padded forward."""
    shortcuts = Shortcuts()
    if visible_gpus() <= 1:
        tiny = TinyModel.of(model.config, trust_remote_code, as_wrapper=has_two_classes(model.config))
        shortcuts, _ = prove_shortcuts(model.config, tiny)
    kernels = Kernels() if is_portable else Kernels.for_device(model.device, fuses=False)
    rules = packing_rules(model.config, shortcuts, shares_prefixes=True, degrees=Degrees(), longest=longest)
    return _engine(model, shortcuts, kernels, rules)


def limits_for(engine: Engine, stop_token_ids: list[int], most_new_tokens: int) -> Limits:
    config = engine.scorer.transformer.config.get_text_config()
    return Limits(stop_token_ids, most_new_tokens, getattr(config, "max_position_embeddings", None))


def _engine(model: Any, shortcuts: Shortcuts, kernels: Kernels, rules: PackingRules) -> Engine:
    transformer = model.get_base_model() if hasattr(model, "get_base_model") else model
    engine = unsplit_engine(Scorer(model, transformer, shortcuts, kernels), rules, model.device)
    engine.cached_attention = transformer.config._attn_implementation
    if shortcuts.packs:
        transformer.set_attn_implementation(for_the_language_model(transformer.config, shortcuts.attention))
        isolate_mixers(transformer, shortcuts.mixers, kernels)
    return engine
