"""Bundles, made without AOTInductor. As a script, it saves some in a folder."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from support import Block, Call, conv, image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchplan
from torchplan.compiling import axes
from torchplan.native import private_sizes
from torchplan.verbs.exporter import Exporter


@torch.no_grad()
def bundled_calls(model, x, dynamic=False, **pins):
    """The arguments of each call of the operator `program`, once the model is pinned to ours."""
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            calls.extend([args] * (operator is torch.ops.torchplan.program.default))
            return operator(*args, **kwargs or {})

    torchplan.pin(model.eval(), "*", "fused")
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            usual = "gemm.adaptive" if isinstance(module, nn.Linear) else "direct.pixels"
            torchplan.pin(model, name, pins.get(name, usual))
    varying = axes.wanted_axes(dynamic, ((x,), {}), ())
    with private_sizes.for_any_size():
        program, _ = Exporter(model, ((x,), {}), varying, lambda: None).trace()
    with Recording():
        program.module(check_guards=False)(x)
    return calls


def _images(m, x):
    y = m.block(m.stem(F.pad(x, (1, 1, 1, 1), "reflect")))
    y = m.narrow(m.depthwise(F.max_pool2d(y, 2)))
    y = m.merge(y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid())
    y = torch.cat([F.interpolate(y, scale_factor=2), m.up(y)], 1)
    return F.channel_shuffle(y, 2) / y


def _tokens(m, tokens):
    y = m.norm(m.embed(tokens))
    q, k, v = (it(y).unflatten(2, (2, 8)).transpose(1, 2) for it in (m.q, m.k, m.v))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    return F.silu(m.gate(y)) * m.up(y)


def varied_calls():
    """Two, which have most kinds of instruction and of kernel."""
    parts = {"stem": nn.Conv2d(8, 8, 3), "block": Block(), "depthwise": conv(groups=8)}
    parts |= {"narrow": conv(), "gate": nn.Conv2d(8, 8, 1), "merge": nn.Conv2d(8, 8, 1)}
    images = Call(_images, **parts, up=nn.ConvTranspose2d(8, 8, 2, 2))
    pins = {"stem": "winograd.f4.small", "depthwise": "depthwise", "narrow": "int8.gemm"}
    parts = {name: nn.Linear(16, 16) for name in ("q", "k", "v", "gate", "up")}
    tokens = Call(_tokens, **parts, embed=nn.Embedding(9, 16), norm=nn.LayerNorm(16))
    return [
        *bundled_calls(images, image(), [0], **pins),
        *bundled_calls(tokens, torch.randint(9, (2, 5)), True),
    ]


if __name__ == "__main__":
    for number, (*_, bundle) in enumerate(varied_calls()):
        Path(sys.argv[1], f"{number}.bundle").write_bytes(bundle.numpy().tobytes())
