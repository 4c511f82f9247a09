"""Measures the scale and soft cap that a model applies to its head's output, so the chunked head can apply them too."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from llmft.model.forward.softmax_head import LogitTransform
from llmft.model.loading.meta_model import empty_transformer
from llmft.model.probing.tiny_model import TinyModel, quietly


def measure_head(config: PreTrainedConfig, tiny: TinyModel) -> LogitTransform | None:
    """Returns None if the model does more to its head's output than to scale and soft-cap it."""
    try:
        with quietly(), torch.no_grad():
            model = empty_transformer(config, tiny.trust_remote_code, attention="eager", as_wrapper=tiny.as_wrapper)
            return _fit_transform(model, tiny)
    except Exception:  # more than the head lies between the decoder and the logits, such as other weights
        return None


def _fit_transform(model: PreTrainedModel, tiny: TinyModel) -> LogitTransform | None:
    """Makes a throwaway model's head emit chosen values, and sees which logits its forward turns them into.

    A value near zero reveals the scale, and a huge one reveals the cap. Random values then confirm the formula.
    """
    head = model.get_output_embeddings()
    ids = torch.tensor(tiny.example.sequences[-1].ids).long()[None]
    near_zero = 2.0**-20
    huge = 2.0**40
    emitted = torch.randn(1, ids.shape[1], head.weight.shape[0], generator=torch.Generator().manual_seed(0)) * 40
    emitted[0, 0, :2] = torch.tensor([near_zero, huge])
    # The decoder's weights are on the meta device, so it replays the outputs of the tiny model's decoder.
    for name, output in tiny.observed.decoder_outputs.items():
        model.get_submodule(name).forward = lambda *args, output=output, **kwargs: output
    head.forward = lambda hidden: emitted.clone()
    head.weight = torch.nn.Parameter(torch.empty(0))  # some models read its device
    logits = model(input_ids=ids, use_cache=False).logits
    scale = logits[0, 0, 0].item() / near_zero
    largest = logits[0, 0, 1].item()
    scale = 1.0 if abs(scale - 1) < 3e-7 else scale
    cap = largest if largest < scale * huge / 2 else None
    transform = LogitTransform(emitted.shape[-1], scale, cap)
    return transform if torch.allclose(transform(emitted), logits, rtol=1e-5, atol=1e-5) else None
