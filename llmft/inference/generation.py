"""Greedy decoding, whatever sampling settings the base model came with."""

from typing import Any

import torch


def greedy(
    model: Any, prompts: list[list[int]], stops: list[int], most_tokens: int, streamer: Any = None
) -> list[list[int]]:
    """Each prompt's answer, without the token that ended it."""
    width = max(map(len, prompts))
    ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    output = model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=min(most_tokens, positions - width) if positions > width else most_tokens,
        max_length=None,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        eos_token_id=stops,
        pad_token_id=stops[0],
        use_cache=True,
        streamer=streamer,
    )
    answers = output[:, width:].tolist()
    return [answer[: next((i for i, token in enumerate(answer) if token in stops), None)] for answer in answers]
