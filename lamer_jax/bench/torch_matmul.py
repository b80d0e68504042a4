"""Gives the baseline the faster of PyTorch's two libraries for matrix products on a CPU.

The usual one, MKL, can run at half of oneDNN's rate on AMD's processors. That would pass for a lead
of our design.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _one_dnn(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Returns `x @ weight.T`, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """A linear map without bias whose forward and backward passes both use oneDNN."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, weight)
        return _one_dnn(x, weight)

    @staticmethod
    def backward(context: Any, *d_y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, weight = context.saved_tensors
        rows, d_rows = x.flatten(0, -2), d_y[0].flatten(0, -2)
        d_weight = _one_dnn(d_rows.T, rows.T) if context.needs_input_grad[1] else None
        return _one_dnn(d_rows, weight.T).view_as(x), d_weight


def _forward(self: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """Replaces `torch.nn.Linear.forward` with a version that uses oneDNN."""
    y = _OneDnnLinear.apply(x, self.weight)
    return y if self.bias is None else y + self.bias


def use_fastest(model: Any, dtype: torch.dtype) -> float:
    """Switches the model's linear layers to oneDNN if that is faster.

    Returns the FLOP/s of the chosen library on large matrices.
    """
    size = 2048 if model.device.type == "cpu" else 8192
    x = torch.randn((size, size)).to(model.device, dtype)
    usual_rate = _rate(torch.nn.functional.linear, x)
    if not (x.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return usual_rate
    one_dnn_rate = _rate(_one_dnn, x)
    if one_dnn_rate > usual_rate:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.forward = _forward.__get__(layer)
    return max(usual_rate, one_dnn_rate)


def _rate(product: Product, x: torch.Tensor) -> float:
    """Returns the median FLOP/s of `product` on the square matrix `x`, over a second's calls."""
    times: list[float] = []
    while sum(times) < 1 or len(times) < 3:
        start = time.perf_counter()
        product(x, x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(x) ** 3 / statistics.median(times)
