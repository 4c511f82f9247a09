"""Finds out what a model does between its head and its logits, which the chunked head must then do itself."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from llmft.model.forward.softmax_head import LogitTransform
from llmft.model.loading.meta_model import empty_transformer
from llmft.model.probing.tiny_model import TinyModel, quietly


def measure_head(config: PreTrainedConfig, tiny: TinyModel) -> LogitTransform | None:
    """None if that is more than a scale and a soft cap."""
    try:
        with quietly(), torch.no_grad():
            model = empty_transformer(config, tiny.trust_remote_code, attention="eager", as_wrapper=tiny.as_wrapper)
            return _fit_transform(model, tiny)
    except Exception:  # there are weights, or worse, between the decoder and the logits
        return None


def _fit_transform(model: PreTrainedModel, tiny: TinyModel) -> LogitTransform | None:
    """Make a throwaway model's head emit chosen values, and see what logits its forward turns them into.

    A value near zero shows the scale, and a huge one the cap. Random ones then confirm the formula.
    """
    head, ids = model.get_output_embeddings(), torch.tensor(tiny.example.sequences[-1].ids).long()[None]
    near_zero, huge = 2.0**-20, 2.0**40
    emitted = torch.randn(1, ids.shape[1], head.weight.shape[0], generator=torch.Generator().manual_seed(0)) * 40
    emitted[0, 0, :2] = torch.tensor([near_zero, huge])
    for name, output in tiny.observed.decoder_outputs.items():
        model.get_submodule(name).forward = lambda *args, output=output, **kwargs: output
    head.forward = lambda hidden: emitted.clone()
    head.weight = torch.nn.Parameter(torch.empty(0))  # some models read its device
    logits = model(input_ids=ids, use_cache=False).logits
    scale, largest = logits[0, 0, 0].item() / near_zero, logits[0, 0, 1].item()
    scale = 1.0 if abs(scale - 1) < 3e-7 else scale
    transform = LogitTransform(emitted.shape[-1], scale, largest if largest < scale * huge / 2 else None)
    return transform if torch.allclose(transform(emitted), logits, rtol=1e-5, atol=1e-5) else None
