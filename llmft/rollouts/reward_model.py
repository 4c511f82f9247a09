"""A trained reward model as one of GRPO's rewards. Each rank holds a whole copy, which stock transformers runs."""

import json
import os
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from llmft.config.model import Model
from llmft.data.chat.messages import Message
from llmft.data.encode.whole_texts import WholeTexts
from llmft.data.prompt_format import USAGE_FILE, PromptFormat
from llmft.errors import ModelError
from llmft.io.repository import Repository
from llmft.model.loading.base import Base
from llmft.model.probing.tiny_model import quietly

_KEY = "objective.rewards"


class RewardModel:
    def __init__(self, name: str, token: Any, device: torch.device, dtype: torch.dtype) -> None:
        if not Repository(os.path.expanduser(name), _KEY, token=token).find("config.json"):
            raise ModelError(f"{_KEY}: '{name}' has no config.json. Name a reward model's run or merged export.")
        try:
            base = Base.find(Model(pretrained_model_name_or_path=name, use_auth_token=token))
        except ModelError as error:
            raise ModelError(f"{_KEY}: {str(error).removeprefix('model.pretrained_model_name_or_path: ')}") from None
        if len(base.stored_labels) != 1:
            raise ModelError(f"{_KEY}: '{name}' gives no score. Train one with objective.name: reward.")
        repository = base.repository
        options = {"revision": repository.revision, "token": token or None, "trust_remote_code": False}
        tokenizer = AutoTokenizer.from_pretrained(repository.location, **options)
        self._format = PromptFormat("chat" if tokenizer.chat_template else "plain")
        if usage := repository.find(USAGE_FILE):
            self._format = PromptFormat.from_json(json.loads(usage.read_bytes())["prompt_format"]).with_environment()
        self._texts = WholeTexts(tokenizer, self._format.day)
        # The stored config may name an attention kernel, which could be code from the Hub. `base.config` names none.
        with quietly():
            model = AutoModelForSequenceClassification.from_pretrained(
                repository.location, config=base.config, dtype=dtype, **options
            )
        self._model = model.to(device)
        self._positions = getattr(base.config.get_text_config(), "max_position_embeddings", None)

    @torch.no_grad()
    def __call__(self, prompts: list[Any], answer_messages: list[list[Message]]) -> list[float | None]:
        """Scores each sample alone, so that it depends on no other. One beyond the model's positions gets None."""
        scores: list[torch.Tensor | None] = []
        for prompt, answers in zip(prompts, answer_messages, strict=True):
            asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = torch.tensor([self._texts.ids(self._format.to_judge([*asked, *answers]))], device=self._model.device)
            fits = ids.shape[1] <= (self._positions or ids.shape[1])
            scores.append(self._model(input_ids=ids, use_cache=False).logits if fits else None)
        return [None if score is None else score.item() for score in scores]
