"""Tunes random models, changes them at random between calls, and compares them with stock.

`python fuzzing.py MINUTES [SEED]` runs for that long, and prints each seed that fails.
"""

import copy
import functools
import os
import pickle
import random
import sys
import tempfile
import threading
import time
import traceback
import warnings

import torch
from random_models import outcome, random_model
from support import assert_close, tune_regardless
from torch import nn

import torchplan


def some(model, chance, kind):
    return chance.choice([it for it in model.modules() if isinstance(it, kind)])


def weights(model, chance):
    return chance.choice([it for it in model.state_dict(keep_vars=True).values() if it.dim()])


def load(model, chance):
    factor, assign = chance.uniform(0.7, 1.3), chance.random() < 0.3
    state = {name: it * factor if it.dim() else it for name, it in model.state_dict().items()}
    model.load_state_dict(state, assign=assign)


def set_data(model, chance):
    weight = weights(model, chance)
    weight.data = weight.data.flip(0)


def step(model, chance):
    for weight in model.parameters():
        weight.grad = weight.detach().sin()
    torch.optim.SGD(model.parameters(), lr=0.05, fused=True).step()
    model.zero_grad()


def doubled(module, inputs, output):
    return 2 * output


def hook(model, chance):
    some(model, chance, nn.Conv2d | nn.BatchNorm2d).register_forward_hook(doubled)


def unhook(model, chance):
    for module in model.modules():
        module._forward_hooks.clear()


# A request that runs meanwhile may get any mixture of the old weights and the new.
WRITES = [
    load,
    set_data,
    step,
    lambda model, chance: weights(model, chance).detach().mul_(0.8),
    lambda model, chance: weights(model, chance).data.mul_(1.2),
    lambda model, chance: weights(model, chance).detach().view(-1)[:1].add_(0.5),
    lambda model, chance: torchplan.refresh(model),
]
EDITS = [
    hook,
    unhook,
    lambda model, chance: setattr(some(model, chance, nn.BatchNorm2d), "eps", chance.random()),
    lambda model, chance: setattr(model.conv, "padding_mode", chance.choice(["reflect", "zeros"])),
    lambda model, chance: setattr(model.depthwise, "bias", None),
    lambda model, chance: setattr(
        model, "act", chance.choice([nn.SiLU, nn.Tanh, nn.ReLU])().eval()
    ),
    lambda model, chance: setattr(model, "results", (17, chance.randrange(17))),
    lambda model, chance: model.to(memory_format=torch.contiguous_format),
]


def replan(model, chance):
    layer, kind = chance.choice(["conv", "join", "chain.0"]), chance.random()
    if kind < 0.6:
        torchplan.pin(
            model, layer, chance.choice(["winograd", "direct", "onednn", "torch", "auto"])
        )
    elif kind < 0.8:
        torchplan.require(model, layer, exclude=chance.choice([["fused"], []]))
    else:
        return pickle.loads(pickle.dumps(model)) if kind < 0.9 else copy.deepcopy(model)
    return model


def while_serving(model, x, change, pause):
    """Makes the change while two other threads call the model."""
    stop, errors = threading.Event(), []

    def serve():
        with torch.no_grad():
            try:
                while not stop.is_set():
                    model(x.clone())
            except Exception as error:
                errors.append(error)

    servers = [threading.Thread(target=serve) for _ in range(2)]
    for server in servers:
        server.start()
    try:
        time.sleep(pause), change(), time.sleep(pause)
    finally:
        stop.set()
        for server in servers:
            server.join()
    if errors:
        raise errors[0]


def fuzz(seed, changes=10):
    torch.manual_seed(seed)
    chance, stock = random.Random(seed), random_model(seed).eval()
    sizes = [(chance.randint(1, 3), 8, chance.randint(4, 40), chance.randint(4, 40)) for _ in "ab"]
    model, mode = copy.deepcopy(stock), chance.choice([torch.no_grad, torch.inference_mode])
    tune_regardless(model, torch.randn(sizes[0]))
    for _ in range(changes):
        x, change_seed = torch.randn(sizes[chance.random() < 0.2]), chance.random()
        if (change := chance.choice([*WRITES, *EDITS, None, None])) is None:
            model = replan(model, chance)
        else:
            ours, theirs = (
                functools.partial(change, it, random.Random(change_seed)) for it in (model, stock)
            )
            theirs()
            served = change in WRITES and chance.random() < 0.5
            while_serving(model, x, ours, chance.random() / 100) if served else ours()
        with mode():
            (actual, *layout), (expected, *stock_layout) = outcome(model, x), outcome(stock, x)
        assert_close(actual, expected)
        assert layout == stock_layout


def main(minutes, first=0):
    warnings.simplefilter("error", torchplan.FallbackWarning)
    end, count, faults = time.monotonic() + 60 * float(minutes), 0, 0
    with tempfile.TemporaryDirectory() as os.environ["TORCHPLAN_CACHE"]:
        while time.monotonic() < end:
            seed, count = int(first) + count, count + 1
            try:
                fuzz(seed)
            except Exception:
                faults += 1
                print(f"Seed {seed}: {traceback.format_exc(limit=-4)}", flush=True)
    print(f"{count} models, {faults} faults")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
