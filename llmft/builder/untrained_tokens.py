"""Finds tokens that the data uses but pretraining never saw, such as a base model's chat tokens, and trains them.

Their rows in the embedding and the head are noise. While LoRA keeps those rows frozen, the model can neither read such
a token nor write it to end its answer.
"""

import copy
from dataclasses import replace

import torch
import torch.nn.functional as F

from llmft.checkpoint.reader import Checkpoint
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.preparation import Data
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.topology import Channel
from llmft.errors import RecipeError
from llmft.io import console
from llmft.layout.model_spec import ModelSpec
from llmft.model.adapters.lora import train_new_tokens
from llmft.model.loading.meta_model import MetaModel, empty_base
from llmft.model.loading.weights import BaseWeights


def added_tokens_in(data: Data, tokenizer: HfTokenizer) -> list[int]:
    """The ids of the tokenizer's added tokens that the training data uses. Only these can be untrained."""
    used = set(data.train.used_token_ids.tolist())
    if data.processor:  # an image's features take the place of this token's row
        used.discard(data.processor.token_id)
    return sorted(tokenizer.added_tokens_decoder.keys() & used)


def train_untrained_tokens(
    spec: ModelSpec, meta: MetaModel, tokenizer: HfTokenizer, data: Data, initial: Checkpoint | None, channel: Channel
) -> ModelSpec:
    """Returns a `spec` whose adapter also trains those tokens' rows, or `spec` itself if nothing has to change.

    `initial` is the checkpoint that gives the weights of step 0, if there is one. Collective.
    """
    if not spec.lora or not spec.base.pretrained or not added_tokens_in(data, tokenizer):
        return spec
    plain = empty_base(spec.base)
    names = {module: name for name, module in plain.named_modules()}
    embedding = plain.get_input_embeddings()
    head = plain.get_output_embeddings()
    # A classifier writes no tokens, so only its embedding counts.
    layers = [names[table].rpartition(".")[2] for table in (embedding, head or embedding)]
    trainable = [
        name for name, p in meta.model.named_parameters() if p.requires_grad and "trainable_tokens" not in name
    ]
    trains_embedding, trains_head = (any(f".{layer}." in f".{name}" for name in trainable) for layer in layers)
    is_tied = head is not None and head.weight is embedding.weight
    if trains_embedding and (trains_head or (is_tied and spec.lora.ensure_weight_tying)):
        return spec

    # The model reads a token by its row in the embedding, and writes it by its row in the head.
    used = [index for index in added_tokens_in(data, tokenizer) if index not in spec.new_token_ids]
    written = sorted(set(used) & set(data.train.target_token_ids.tolist()))
    frozen = []
    if not trains_embedding:
        frozen.append((embedding, used))
    if head is not None and not trains_head:
        frozen.append((head, written))

    def find() -> list[int]:
        weights = BaseWeights(spec.base.files, plain)
        found = set()
        for table, suspects in frozen:
            aliases = (name for name, p in plain.named_parameters(remove_duplicate=False) if p is table.weight)
            if (name := next((name for name in aliases if name in weights), None)) is None:
                continue  # as in a classifier's files; loading the weights says what is missing
            # The last added tokens that the data does not use, and the table's padding, serve as untrained examples.
            unused = [index for index in tokenizer.added_tokens_decoder if index not in used][-32:]
            unused += range(len(tokenizer), weights.shapes[name][0])[:32]
            found.update(_untrained_rows(weights, name, suspects, unused))
        weights.close()
        return sorted(found)

    if not (untrained := on_first_rank(channel, find)):
        return spec
    problem = f"the data uses {', '.join(tokenizer.convert_ids_to_tokens(untrained))}, which this base has not trained"
    if trains_embedding or trains_head:
        tying = " with ensure_weight_tying: true" if is_tied else ""
        raise RecipeError(
            f"model.lora.args: {problem}, and the {'head' if trains_embedding else 'embedding'} is frozen. Set "
            f"modules_to_save: [{', '.join(layers)}]{tying}; or name neither layer, and just those rows are trained."
        )
    lora = copy.deepcopy(spec.lora)
    train_new_tokens(lora, plain, untrained)
    if lora.trainable_token_indices == spec.lora.trainable_token_indices:
        return spec
    if initial:
        raise RecipeError(
            f"load_path: {problem}, and the adapter of {initial.path} has no rows for that. Name it as "
            "model.pretrained_lora_id_or_path instead."
        )
    console.notice(f"{problem}, so those rows are trained with the adapter")
    return replace(spec, lora=lora)


def _untrained_rows(weights: BaseWeights, name: str, suspects: list[int], unused: list[int]) -> list[int]:
    """Returns the `suspects` whose rows in this table are nearly zero, or resemble the rows of `unused` tokens."""
    rows, width = weights.shapes[name]

    def read(indices: list[int]) -> torch.Tensor:
        parts = [weights.read(name, (slice(i, i + 1), slice(0, width))) for i in indices if i < rows]
        return torch.cat([torch.empty(0, width), *parts]).float()

    suspect_rows = read(suspects)
    ordinary_rows = read(list(range(0, rows, max(rows // 64, 1))))
    is_blank = suspect_rows.norm(dim=1) < 0.05 * ordinary_rows.norm(dim=1).median()
    # The rows of tokens that never occur drift together. In SmolLM2 their cosine similarity is 0.9998, and it is
    # 0.993 after its chat training.
    is_like_unused = (F.normalize(suspect_rows) @ F.normalize(read(unused)).T > 0.998).any(dim=1)
    return [index for index, flag in zip(suspects, is_blank | is_like_unused, strict=False) if flag]
