"""Whole networks go through explain, tune and a training step with stock's results."""

import copy

import pytest
import skimage.data
import timm
import torch
import torchvision
import transformers
from fusing import assert_like_stock, fused, left_to_aten
from PIL import Image
from support import assert_close, rows, tune_regardless
from torch import nn

import torchplan
from torchplan.common.trees import tensors_in


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 32), nn.LSTM(32, 32, 2, dropout=0.2)
        self.head = nn.Linear(32, 50)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def detector():
    options = {"weights_backbone": None, "num_classes": 3, "min_size": 64, "max_size": 64}
    return torchvision.models.get_model("fasterrcnn_mobilenet_v3_large_320_fpn", **options)


def detect(model):
    images = [torch.linspace(0, 90, 3 * 64 * 64).view(3, 64, 64).sin().abs()]
    target = {"boxes": torch.tensor([[4.0, 4, 40, 50]]), "labels": torch.tensor([1])}
    return model(images, [target]) if model.training else model(images)


def on(x):
    return lambda model: model(x)


def pictures():
    return on(torch.randn(4, 3, 64, 64))


def speech(model):
    features = torch.linspace(0, 500, 80 * 3000).view(1, 80, 3000).sin()
    if model.training:
        return model(features, labels=torch.tensor([[50258, 50259, 440]])).loss
    return model.generate(features, max_new_tokens=4, language="en")


def from_hub(kind, name, **options):
    return lambda: getattr(transformers, kind).from_pretrained(name, **options)


def listening():
    x = torch.randn(1, 6000)
    return lambda model: model(x).logits


QUIET = {"apply_spec_augment": False, "layerdrop": 0.0}
MODELS = [
    pytest.param(torchvision.models.resnet18, pictures, "conv2d", id="resnet18"),
    pytest.param(torchvision.models.squeezenet1_1, pictures, "max_pool2d", id="squeezenet"),
    pytest.param(
        detector, lambda: detect, "interpolate", id="faster-rcnn", marks=pytest.mark.sweep
    ),
    pytest.param(
        lambda: timm.create_model("tf_mobilenetv3_small_075"), pictures, "conv2d", id="Conv2dSame"
    ),
    pytest.param(
        lambda: timm.create_model("test_nfnet"),
        pictures,
        "conv2d",
        id="StdConv2d",
        marks=pytest.mark.sweep,
    ),
    pytest.param(LanguageModel, lambda: on(torch.randint(50, (12, 4))), "lstm", id="lstm"),
    pytest.param(
        from_hub("WhisperForConditionalGeneration", "openai/whisper-tiny"),
        lambda: speech,
        "scaled_dot_product_attention",
        id="whisper",
        marks=[pytest.mark.pretrained, pytest.mark.sweep],
    ),
    pytest.param(
        from_hub("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", num_hidden_layers=2, **QUIET),
        listening,
        "conv1d",
        id="wav2vec2",
        marks=[pytest.mark.pretrained, pytest.mark.sweep],
    ),
]


def training_step(model, call):
    torch.manual_seed(1)
    model.zero_grad()
    outputs = list(tensors_in(call(model.train())))
    sum(each.square().mean() for each in outputs).backward()
    return outputs, torch.cat(
        [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    )


@pytest.mark.parametrize(("make", "example", "op"), MODELS)
def test_explain_tune_and_train(make, example, op):
    model, call = make().eval(), example()
    stock = copy.deepcopy(model)
    assert op in {row["op"] for row in rows(model, call)}
    tune_regardless(model, call)
    with torch.no_grad():
        assert_close(call(model), call(stock))

    # Rounding flips a few ReLUs in a deep network, whatever runs its forward pass. So the
    # gradients are compared behind a stock forward pass, where they must agree closely.
    expected_outputs, expected_gradients = training_step(copy.deepcopy(stock), call)
    state = copy.deepcopy(model.state_dict())
    assert_close(training_step(model, call)[0], expected_outputs)
    model.load_state_dict(state)
    torchplan.pin(model, "*", forward="torch")
    torchplan.pin(
        model, "*", grad_input="aten", grad_weight="onednn", op="linear" if op == "lstm" else "conv"
    )
    assert_close(training_step(model, call)[1], expected_gradients)


@pytest.mark.parametrize(
    "make",
    [
        torchvision.models.resnet18,
        lambda: torchvision.models.DenseNet(8, (2, 3), 16, num_classes=10),
        pytest.param(
            lambda: torchvision.models.mobilenet_v2(width_mult=0.25, num_classes=10),
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["resnet18", "densenet", "mobilenet_v2"],
)
def test_whole_networks_are_fused(make):
    model, x = make(), torch.randn(2, 3, 64, 64)
    for each in model.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.momentum = 1.0
    model(x)  # real statistics, without which the signal fades
    model, stock = fused(model, x)
    assert not left_to_aten(model, x)
    assert_like_stock(model, stock, x)
    assert_like_stock(model, stock, torch.randn(1, 3, 75, 51), mode=torch.inference_mode)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["resnet18.a1_in1k", pytest.param("resnet50.a1_in1k", marks=pytest.mark.sweep)]
)
@torch.no_grad()
def test_pretrained_resnets_see_the_same_in_photographs(name):
    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    shots = (skimage.data.chelsea, skimage.data.coffee, skimage.data.astronaut, skimage.data.rocket)
    photos = [prepare(Image.fromarray(shot()))[None] for shot in shots]
    expected = [model(photo) for photo in photos]
    assert expected[1].argmax() == 967  # an espresso
    torchplan.pin(
        model,
        [
            m
            for m in model.modules()
            if getattr(m, "kernel_size", 0) == (3, 3) and m.stride == (1, 1)
        ],
        "winograd",
    )
    torchplan.tune(model, torch.randn_like(photos[0]))
    for photo, logits in zip(photos, expected, strict=True):
        assert_close(model(photo), logits)
        assert torch.equal(model(photo).topk(5).indices, logits.topk(5).indices)
