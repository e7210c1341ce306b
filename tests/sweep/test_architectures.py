"""Many architectures, with random weights, through every verb. `make sweep` runs it."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from support import tune_regardless
from torch import nn

import torchplan
from torchplan.attaching.attach import dispatcher_of
from torchplan.common.trees import tensors_in

pytestmark = pytest.mark.sweep

TORCHVISION = """
    resnet18 resnext50_32x4d densenet121 googlenet mobilenet_v2 mobilenet_v3_small mnasnet0_5
    shufflenet_v2_x0_5 squeezenet1_1 efficientnet_b0 regnet_y_400mf convnext_tiny swin_t vgg11_bn
    lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large r2plus1d_18
"""
TIMM = """
    test_byobnet test_nfnet test_resnet test_convnext2 test_efficientnet_gn test_efficientnet_evos
    test_mambaout tf_efficientnet_lite0 tf_mixnet_s ghostnet_050 mobilenetv4_conv_small_050
    repvgg_a0 mobileone_s0 rexnet_100 dla34 hrnet_w18_small resnest14d res2net50_48w_2s skresnet18
    ese_vovnet19b_dw cs3darknet_focus_s dpn48b edgenext_xx_small mobilevit_xxs fastvit_t8
    efficientvit_b0 poolformer_s12 pvt_v2_b0 inception_next_atto starnet_s050 fasternet_t0 lcnet_035
    resnetblur18 repghostnet_050 hgnetv2_b0
"""
_TEXT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
_WIDE = _TEXT | {"intermediate_size": 128}
_AUDIO = _WIDE | {"conv_dim": (16,) * 7, "num_conv_pos_embedding_groups": 4, "mask_time_prob": 0.0}
TRANSFORMERS = {
    "bert": _WIDE,
    "distilbert": _TEXT,
    "albert": _WIDE,
    "deberta-v2": _WIDE,
    "convbert": _WIDE | {"embedding_size": 64},
    "gpt2": _TEXT,
    "llama": _WIDE | {"num_key_value_heads": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 100},
    "wav2vec2": _AUDIO,
    "hubert": _AUDIO,
    "segformer": {},
    "convnextv2": {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 2, 1]},
}


def images(side, *more):
    return [torch.randn(2, 3, *more, n, n + 32) for n in (side, side + 32)]


def from_torchvision(name):
    options = {"weights_backbone": None} if "_mobilenet" in name else {}
    options |= {"init_weights": False, "aux_logits": False} if name == "googlenet" else {}
    sizes = (32, 4) if name == "r2plus1d_18" else (64,)
    return torchvision.models.get_model(name, **options), images(*sizes)


def from_transformers(name):
    config = transformers.AutoConfig.for_model(name, **TRANSFORMERS[name])
    model = transformers.AutoModel.from_config(config)
    if model.main_input_name == "input_ids":
        return model, [torch.randint(5, 100, (2, length)) for length in (16, 37)]
    if model.main_input_name == "input_values":
        return model, [torch.randn(2, length) for length in (4000, 6500)]
    return model, images(64)


ARCHITECTURES = [
    *((from_torchvision, name) for name in TORCHVISION.split()),
    *((lambda it: (timm.create_model(it), images(64)), name) for name in TIMM.split()),
    *((from_transformers, name) for name in TRANSFORMERS),
]


def enlivened(model, x):
    """No branch starts at zero, and batch norm has the statistics of real activations."""
    for parameter in model.parameters():
        if parameter.dim() == 1 and parameter.abs().max() < 1e-3:
            nn.init.normal_(parameter, std=0.1)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.cat([x, x.flip(-1), x.roll(5, -1), x.roll(11, -1)]))
    return model.eval()


def flat(tensors):
    return torch.cat([each.detach().double().flatten() for each in tensors])


def outputs(model, x):
    with torch.no_grad():
        found = list(tensors_in(model(x)))
    assert all(type(each) is torch.Tensor for each in found)
    return flat(found), [each.stride() for each in found]


def step(model, x):
    torch.manual_seed(0)
    model.zero_grad()
    output = next(tensors_in(model(x)))
    (output * torch.arange(output.numel()).view(output.shape).cos()).sum().backward()
    return flat(each.grad for each in model.parameters() if each.grad is not None)


def assert_same_answers(model, stock, x):
    for _ in range(2):  # some calls are fused only once their cached call is known
        (ours, our_strides), (theirs, strides) = outputs(model, x), outputs(stock, x)
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() and our_strides == strides


@pytest.mark.parametrize(("make", "name"), ARCHITECTURES, ids=[name for _, name in ARCHITECTURES])
def test_architecture(make, name, tmp_path):
    model, (x, other) = make(name)
    stock = copy.deepcopy(enlivened(model, x))
    tune_regardless(model, x).save(tmp_path / "plan.json")
    assert_same_answers(model, stock, x)
    assert_same_answers(model, stock, other)

    applied = copy.deepcopy(stock)
    torchplan.apply(applied, tmp_path / "plan.json", on_miss="error")
    assert torch.equal(outputs(applied, x)[0], outputs(model, x)[0])
    torchplan.reset(applied)
    assert not any(map(dispatcher_of, applied.modules()))
    assert torch.equal(outputs(applied, x)[0], outputs(stock, x)[0])

    # Rounding flips a few ReLUs. Stock's own change under as small a nudge says how much that is.
    tune_regardless(model.train(), x)
    expected = step(stock.train(), x)
    for parameter in applied.parameters():
        parameter.data *= 1 + 3e-6 * torch.randn_like(parameter)
    unsteadiness = (step(applied.train(), x) - expected).norm()
    assert (step(model, x) - expected).norm() <= 1e-4 * expected.norm() + 3 * unsteadiness
