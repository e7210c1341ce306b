"""Tuned models among the libraries and habits that people already have."""

import copy
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import torch
from support import Block, assert_close, conv, gradients, image, pinned, tune_regardless
from torch import nn

import torchplan


def tuned(training=False, candidate="winograd"):
    model = nn.Sequential(conv(), nn.ReLU(), Block(), conv()).train(training)
    model, stock = pinned(model, candidate, op="conv2d")
    tune_regardless(model, image())
    return model, stock


def test_a_lightning_run_trains_validates_and_checkpoints(tmp_path, native_calls):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            return (self.network(batch) - batch).square().mean()

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    data, results = torch.utils.data.DataLoader(image(batch=8), 2), []
    for network in tuned(training=True):
        native_calls.clear()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet
        )
        trainer.fit(Task(network), data, data)
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
        results.append((bool(native_calls), saved["state_dict"], trainer.callback_metrics["loss"]))
    assert [used for used, *_ in results] == [True, False]
    assert_close(results[0][1:], results[1][1:])


def test_a_transformers_pipeline(native_calls):
    import transformers
    from torchvision.transforms.functional import to_pil_image

    config = transformers.ResNetConfig(
        hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", num_labels=5
    )
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    model = transformers.ResNetForImageClassification(config)
    classify = transformers.pipeline(
        "image-classification", model, image_processor=processor, device="cpu"
    )
    picture = to_pil_image(torch.rand(3, 40, 40))
    expected = {each["label"]: each["score"] for each in classify(picture)}
    torchplan.pin(model, "*", "direct", op="conv2d")
    torchplan.pin(model, nn.Linear, "gemm")
    tune_regardless(model, lambda _: classify(picture))
    classify(picture)  # the first call checks its program
    native_calls.clear()
    assert {each["label"]: each["score"] for each in classify(picture)} == pytest.approx(
        expected, rel=1e-4
    )
    assert len(native_calls) == sum(isinstance(it, nn.Conv2d | nn.Linear) for it in model.modules())


@pytest.mark.parametrize("tuned_first", [True, False])
@torch.no_grad()
def test_accelerates_offloading_hooks(tuned_first, native_calls):
    from accelerate import cpu_offload, hooks

    (model, stock), x = tuned(), image()
    if not tuned_first:
        model = copy.deepcopy(stock)
    cpu_offload(model, "cpu")
    torchplan.pin(model, "*", "winograd", op="conv2d")
    for _ in range(2):
        native_calls.clear()
        assert_close(model(x), stock(x))
        assert len(native_calls) >= 4
    hooks.remove_hook_from_module(model, recurse=True)
    assert_close(model(x), stock(x))


@torch.no_grad()
def test_safetensors(tmp_path):
    (model, _), (other, stock), x = tuned(), tuned(), image()
    model(x)
    safetensors.torch.save_model(other, tmp_path / "weights.safetensors")
    safetensors.torch.load_model(model, tmp_path / "weights.safetensors")
    assert_close(model(x), stock(x))


@torch.no_grad()
def test_moving_averages_follow_the_plan_with_their_own_weights(native_calls):
    from timm.utils import ModelEmaV3

    x, outputs = image(), []
    for model in tuned():
        averages = [torch.optim.swa_utils.AveragedModel(model), ModelEmaV3(model, decay=0.5)]
        native_calls.clear()
        for _ in range(3):
            for parameter in model.parameters():
                parameter.mul_(1.1)
            averages[0].update_parameters(model), averages[1].update(model)
            outputs.append([average(x) for average in averages])
        assert bool(native_calls) == (len(outputs) == 3)
    assert_close(outputs[:3], outputs[3:])


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.merged = base.requires_grad_(False), False
        self.down, self.up = (
            nn.Conv2d(8, 2, 3, padding=1, bias=False),
            nn.Conv2d(2, 8, 1, bias=False),
        )

    def forward(self, x):
        return self.base(x) if self.merged else self.base(x) + self.up(self.down(x))

    def merge(self):
        self.base.weight.data += torch.einsum(
            "or,rihw->oihw", self.up.weight[..., 0, 0], self.down.weight
        )
        self.merged = True


def test_lora_layers_wrapped_after_tuning_trained_and_merged():
    (model, stock), x = tuned(candidate="direct"), image()
    for each in (model, stock):
        torch.manual_seed(1)
        each[2].conv1 = Lora(each[2].conv1)
    for _ in range(2):
        assert_close(gradients(model, x), gradients(stock, x))
        with torch.no_grad():
            assert_close(model(x), stock(x))
        tune_regardless(model, x)
    with torch.no_grad():
        model[2].conv1.merge()
        assert_close(model(x), stock(x))


def test_a_threaded_server():
    model, stock = tuned()
    inputs = [image(side=8 + number % 5) for number in range(48)]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with torch.inference_mode():
                body = safetensors.torch.save({"y": model(inputs[int(self.path[1:])])})
            self.send_response_only(200), self.end_headers(), self.wfile.write(body)

    def ask(number):
        connection = HTTPConnection(*server.server_address)
        connection.request("GET", f"/{number}")
        return safetensors.torch.load(connection.getresponse().read())["y"]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(8) as pool:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        answers = list(pool.map(ask, range(len(inputs))))
        server.shutdown()
    assert_close(answers, [stock(x) for x in inputs])


def test_it_logs_and_prints_nothing(caplog, capsys):
    with caplog.at_level(logging.INFO, "torchplan"):
        torchplan.tune(conv().eval(), image())
    assert "never timed" in caplog.text and "Tuned Conv2d" in caplog.text
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("training", [False, True])
def test_layers_appear_by_name_in_a_profile(training):
    (model, _), x = tuned(training), image()

    def call():
        with torch.set_grad_enabled(training):
            return gradients(model, x) if training else model(x)

    call(), call()
    with torch.profiler.profile() as profile:
        call()
    names = {event.name.partition(" winograd")[0] for event in profile.events()}
    direction = "grad_weight" if training else "forward"
    assert {f"torchplan {it} {direction}:" for it in ("0", "2.conv1", "2.conv2", "3")} <= names
