"""Puts the fused kernels into a model, wherever a module turns out to compute what one of them computes.

Only the `forward` of our own instances is replaced. Classes, parameters and their names stay as they are.
"""

import inspect
import operator
from functools import partial
from types import MethodType

import torch
from torch import Tensor, fx, nn

from llmft.model.forward.rebinding import called_by, rebound
from llmft.model.kernels import Kernels, rope
from llmft.model.kernels.gated_activation import activation_computed_by, gated_activation
from llmft.model.kernels.rms_norm import Formula, rms_norm
from llmft.model.kernels.toolkit import random_like


def fuse_layers(transformer: nn.Module, kernels: Kernels) -> None:
    for module in transformer.modules():
        if "forward" not in vars(module):  # otherwise something has already replaced its forward
            _fuse_rope(module, kernels)
            if len(inspect.signature(module.forward).parameters) == 1:
                _fuse_norm(module, kernels)
                _fuse_gate(module, kernels)


def _fuse_norm(module: nn.Module, kernels: Kernels) -> None:
    if formula := _norm_formula(module):
        original_forward = module.forward
        module.forward = lambda x: rms_norm(kernels, formula, x, getattr(module, "weight"), original_forward)  # noqa: B009


def _norm_formula(module: nn.Module) -> Formula | None:
    """Runs the module with a random weight, and returns the variant of RMSNorm that gives the same output, if any."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if shapes.keys() != {"weight"} or len(shapes["weight"]) != 1:
        return None
    fp32 = torch.empty(0)
    (width,) = shapes["weight"]
    weight = random_like(fp32, width)
    x = random_like(fp32, 2, 5, width, seed=1) * torch.logspace(0, -4, 5)[:, None]  # eps shows in the small rows
    run = partial(torch.func.functional_call, module, {"weight": weight})
    try:
        output = run(x)
        promotes = run(x.bfloat16()).dtype == torch.float32
        eps_candidates = [value for value in vars(module).values() if isinstance(value, float)]
        formulas = [Formula(eps, offset, promotes) for eps in eps_candidates for offset in (0.0, 1.0)]
        return next(formula for formula in formulas if torch.allclose(formula(x, weight), output, atol=1e-6))
    except Exception:  # no variant matches, or the module does not take such a tensor
        return None


def _fuse_gate(module: nn.Module, kernels: Kernels) -> None:
    """Traces the module's forward, and replaces each `activation(gate) * up` in it with the fused kernel."""
    activations = {
        name: activation
        for name, child in module.named_children()
        if _may_be_an_activation(child) and (activation := activation_computed_by(child))
    }
    if not activations or not (graph := _graph_of(module)):
        return
    gates = [node for node in graph.nodes if node.op == "call_module" and node.target in activations]
    products = {}
    for gate in gates:
        if len(gate.users) == 1:
            (user,) = gate.users
            if user.target is operator.mul and len(user.all_input_nodes) == 2:
                products[gate] = user
    if not products:
        return

    def fused_gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
        return gated_activation(kernels, activation, gate, up)

    for gate, product in products.items():
        (up,) = (node for node in product.all_input_nodes if node is not gate)
        product.target = fused_gate
        product.args = (activations[str(gate.target)], gate.args[0], up)
        graph.erase_node(gate)
    module.forward = MethodType(type(fx.GraphModule(module, graph)).forward, module)


def _may_be_an_activation(module: nn.Module) -> bool:
    return not (isinstance(module, nn.Dropout) or [*module.children(), *module.parameters(), *module.buffers()])


class _OwnOperations(fx.Tracer):
    """Traces only the module's own operations, and records each call of a submodule as one node."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _graph_of(module: nn.Module) -> fx.Graph | None:
    """Traces the module. Returns None unless one graph holds for every input, in training and in evaluation."""
    was_training = module.training
    graphs = []
    try:
        for module.training in (True, False):
            graphs.append(_OwnOperations().trace(module))
    except Exception:  # the forward branches on its input
        return None
    finally:
        module.training = was_training
    return graphs[0] if str(graphs[0]) == str(graphs[1]) else None


def _fuse_rope(module: nn.Module, kernels: Kernels) -> None:
    """An attention layer calls a function of its file for RoPE, so it gets a copy of its forward that calls ours."""
    called = called_by(type(module).forward).items()
    rotations = {name: function for name, function in called if "rotary" in name and rope.is_computed_by(function)}
    if rotations:
        fused = {name: rope.fuse(kernels, function) for name, function in rotations.items()}
        module.forward = MethodType(rebound(type(module).forward, fused), module)
