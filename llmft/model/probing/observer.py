"""Learns what a model is made of by watching it run: which parts text never reaches, and which mix its tokens."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmft.model.loading.meta_model import unload_towers
from llmft.model.loading.structure import around_the_blocks, beside_the_language_model, block_list


@dataclass
class Observations:
    towers: tuple[str, ...] = ()
    """The names of the parts of a wrapper that text never reaches."""
    mixers: frozenset[str] = frozenset()
    """The class names of the blocks' parts that carry state from token to token and take no attention mask."""
    attentions: frozenset[str] = frozenset()
    """The class names of the blocks' parts that mix tokens and do take an attention mask."""
    shared_inputs: tuple[tuple[str, ...], ...] = ()
    """Groups of one module's linear layers that read the same tensor, by their names in the order of their calls."""
    blocks_return_tuples: bool = False
    decoder_outputs: dict[str, Any] = field(default_factory=dict)
    """What each module that encloses the blocks returned, by the module's name."""


@torch.no_grad()
def find_towers(model: PreTrainedModel) -> tuple[str, ...]:
    """Names the parts of a multimodal wrapper whose weights can be removed without changing a text's logits."""
    candidates = beside_the_language_model(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if not candidates:
        return ()
    run = partial(model, input_ids=torch.arange(3, 8)[None], use_cache=False)
    expected = run().logits

    def is_unused(parts: list[str]) -> bool:
        unload_towers(model, parts)
        try:
            return torch.equal(run().logits, expected)
        except Exception:
            return False
        finally:
            for name, parameter in parameters.items():
                owner, _, attribute = name.rpartition(".")
                model.get_submodule(owner).register_parameter(attribute, parameter)

    if is_unused(candidates):
        return tuple(candidates)
    return tuple(part for part in candidates if is_unused([part]))


@contextmanager
def observing(model: PreTrainedModel) -> Iterator[Observations]:
    """Watches one forward pass, which must use eager attention. The observations are complete after the `with`."""
    observed = Observations()
    first_calls: dict[str, tuple[nn.Module, tuple[Any, ...], dict[str, Any]]] = {}

    linear_inputs: dict[str, list[Tensor]] = defaultdict(list)

    def note_input(name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        linear_inputs[name] += args[:1]

    def note_call(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first_calls.setdefault(type(part).__name__, (part, args, kwargs))

    def note_output(name: str, module: nn.Module, args: Any, output: Any) -> None:
        observed.decoder_outputs[name] = output

    def note_block_output(block: nn.Module, args: Any, output: Any) -> None:
        observed.blocks_return_tuples |= isinstance(output, tuple | list)

    with ExitStack() as hooks:
        for name, module in around_the_blocks(model).items():
            hooks.enter_context(module.register_forward_hook(partial(note_output, name)))
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(partial(note_input, name)))
        for block in block_list(model):
            hooks.enter_context(block.register_forward_hook(note_block_output))
            for part in block.children():
                hooks.enter_context(part.register_forward_pre_hook(note_call, with_kwargs=True))
        yield observed

    observed.towers = find_towers(model)
    observed.shared_inputs = _shared_inputs(linear_inputs)
    mixing = {class_name: call for class_name, call in first_calls.items() if _mixes_tokens(*call)}
    observed.attentions = frozenset(
        class_name for class_name, (_, args, kwargs) in mixing.items() if _has_mask(args, kwargs)
    )
    observed.mixers = frozenset(mixing) - observed.attentions


def _shared_inputs(inputs: dict[str, list[Tensor]]) -> tuple[tuple[str, ...], ...]:
    """Only the layers of one module are grouped, since a layout may move data between modules."""
    readers = defaultdict(list)
    for name, tensors in inputs.items():
        if tensors:
            readers[name.rpartition(".")[0], *map(id, tensors)].append(name)
    return tuple(tuple(names) for names in readers.values() if len(names) > 1)


def _mixes_tokens(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether changing the first half of the tokens changes the part's output for the second half."""

    def run(hidden: Tensor) -> Tensor:
        output = part(hidden, *args[1:], **kwargs) if args else part(**kwargs | {"hidden_states": hidden})
        return output[0] if isinstance(output, tuple) else output

    # A part that does not map (rows, tokens, width) to the same shape cannot be run one sequence at a time.
    with suppress(Exception):
        hidden = args[0] if args else kwargs["hidden_states"]
        _, tokens, _ = hidden.shape
        changed = hidden.clone()
        changed[:, : tokens // 2] = hidden[:, : tokens // 2].roll(1, dims=-1)
        before, after = (run(x)[:, tokens // 2 :] for x in (hidden.clone(), changed))
        return bool(before.ndim == 3 and (before - after).norm() > 1e-5 * before.norm())
    return False


def _has_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    tensors = (value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return any(tensor.ndim == 4 and tensor.shape[2] == tensor.shape[3] for tensor in tensors)
