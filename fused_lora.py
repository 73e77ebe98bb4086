"""A faster forward and backward pass for PEFT's LoRA layers on a CPU. The adapter and its files are unchanged.

PEFT adds the low-rank product to each layer's output, which takes several passes over the activations. On a CPU those
cost a third as much as the layer itself, and adding the product to the far smaller weight matrix costs almost nothing.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor


class MergedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        merged = torch.addmm(weight, up, down)  # (outputs, inputs)
        ctx.save_for_backward(x, merged, down, up)
        return torch.nn.functional.linear(x, merged, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, merged, down, up = ctx.saved_tensors
        (grad,) = grads  # (tokens, outputs)
        return grad @ merged if ctx.needs_input_grad[0] else None, None, None, (grad @ up).T @ x, grad.T @ (x @ down.T)


def forward(layer: Any, x: Tensor) -> Tensor:
    weight, bias = layer.base_layer.weight, layer.base_layer.bias
    down = layer.lora_A["default"].weight.to(weight.dtype)
    up = (layer.lora_B["default"].weight * layer.scaling["default"]).to(weight.dtype)
    return MergedLinear.apply(x.flatten(0, -2).to(weight.dtype), weight, bias, down, up).unflatten(0, x.shape[:-1])


def fuse(model: torch.nn.Module) -> None:
    """Speed up the layers for which it gives the same result: those with no dropout and no quantised weights."""
    for layer in model.modules():
        plain = type(layer) is Linear and type(layer.base_layer) is torch.nn.Linear
        if plain and isinstance(layer.get_submodule("lora_dropout.default"), torch.nn.Identity):
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]
