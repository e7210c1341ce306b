import collections
import dataclasses
import inspect
import threading
import types

import pytest
import torch
from placed import Recurrent, Stretch, assert_same_step, on_cpu, placed, where
from support import Call, assert_close, conv, image, small_cnn
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import torchplan
from torchplan.native import private
from torchplan.runtime import fallback


def test_the_emptiest_card_is_the_best(sim, monkeypatch):
    sim.free.update({0: 5, 1: 9, 2: 7})
    model = conv()
    assert torchplan.place(model).device_of("") == str(torchplan.best_device()) == "sim:1"
    assert where(model) == {"sim:1"}
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert str(torchplan.best_device()) == "sim:2"
    monkeypatch.setenv("TORCHPLAN_DEVICE", " CPU ")
    assert str(torchplan.best_device()) == "cpu"
    monkeypatch.setenv("TORCHPLAN_DEVICE", "cuda:9")
    with pytest.raises(torchplan.UsageError, match=r"TORCHPLAN_DEVICE.*cpu, sim:0, sim:1, sim:2"):
        torchplan.place(model)


def test_outputs_return_to_the_inputs_device(far):
    model, stock = placed(small_cnn(), far)
    assert where(model) == {far} and where(model(image())) == {"cpu"}
    assert where(model(image().to(far))) == {far}
    assert_same_step(model, stock, image())
    torchplan.place(model, far, output=far)
    assert where(model(image())) == {far}


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    label: str


def test_inputs_move_however_they_are_nested(far):
    def forward(self, batch):
        record, pair, space = batch["record"], batch["deep"][0][0], batch["space"]
        assert where([record, pair, space.x]) == {far} and record.label == "a"
        assert pair.left is record.value
        return {"sum": [Pair(record.value + pair.right + space.x, None)]}

    model, x = Call(forward), torch.randn(3)
    torchplan.place(model, far)
    batch = {
        "record": Record(x, "a"),
        "deep": [(Pair(x, 2 * x),)],
        "space": types.SimpleNamespace(x=x),
    }
    batch["itself"] = batch
    assert_close(model(batch)["sum"][0].left, 4 * x)
    assert batch["record"].value is x


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writes_to_inputs_reach_the_caller(far, mode):
    def forward(self, x, cache):
        cache.append(x.add_(1) * 2)

    model = Call(forward)
    torchplan.place(model, far)
    with mode():
        x, cache = torch.zeros(4), [first := torch.ones(1)]
        model(x[:2], cache)
    assert x.tolist() == [1, 1, 0, 0]
    assert cache[0] is first and cache[1].tolist() == [2, 2]


MAKERS = {
    "zeros": lambda: torch.zeros(3),
    "arange": lambda: torch.arange(3),
    "tensor": lambda: torch.tensor([1.0, 2.0, 3.0]),
    "as_tensor": lambda: torch.as_tensor([1, 2, 3]),
    "linspace": lambda: torch.linspace(0, 1, 3),
    "randn": lambda: torch.randn(3),
    "normal": lambda: torch.normal(0.0, 1.0, (3,)),
    "a CPU generator": lambda: torch.rand(3, generator=torch.Generator().manual_seed(0)),
    "device=None": lambda: torch.ones(3, device=None),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_new_tensors_land_on_the_layers_device(far, maker):
    model = nn.Sequential(Call(lambda self, x: where(MAKERS[maker]())))
    torchplan.place(model, far)
    assert model(torch.ones(3)) == model[0](torch.ones(3)) == {far}
    assert where(MAKERS[maker]()) == {"cpu"}


def test_an_explicit_device_wins_and_other_code_is_unaffected(far):
    outside, elsewhere = torch.ones(2), []

    def forward(self):
        thread = threading.Thread(target=lambda: elsewhere.append(torch.ones(1)))
        thread.start()
        thread.join()
        assert torch.as_tensor(outside) is outside
        assert where([torch.zeros(2, device="cpu"), *elsewhere]) == {"cpu"}
        assert fallback.reason() == ""
        raise KeyboardInterrupt

    model = Call(forward)
    torchplan.place(model, far)
    with pytest.raises(KeyboardInterrupt):
        model()
    assert private.function_modes() == 0 and where(torch.ones(1)) == {"cpu"}


def test_tensors_that_no_mode_sees_being_made_are_fetched(far):
    constant = torch.randn(3)

    def forward(self, x):
        made = torch.FloatTensor([1, 2, 3]) + torch.from_numpy(constant.numpy())
        scratch = torch.Tensor(3).zero_()
        scratch[:2] += x[:2]
        return x * made + constant + scratch + float(torch.ones(2).numpy().sum())

    assert_same_step(*placed(Call(forward), far), torch.randn(3))


def test_a_zero_state_for_an_lstm(far):
    model, stock = placed(Recurrent(), far)
    x = torch.randn(2, 5, 4)
    assert where(model.init_hidden(2)) == {far}
    assert_same_step(model, stock, x)
    assert_close(model.generate(x, steps=2), stock.generate(x, 2))
    assert list(inspect.signature(model.init_hidden).parameters) == ["batch"]


def test_backward_through_an_lstm_in_eval_mode(far):
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            settings.extend([args[5:7]] if func is torch.lstm else [])
            return func(*args, **(kwargs or {}))

    model, stock = placed(nn.LSTM(1, 1, num_layers=2, dropout=0.5).eval(), far)
    settings, x = [], torch.randn(3, 1, 1)
    assert_same_step(model, stock, x)
    with Spy():
        model(x)
    assert settings == [(0.0, True)]  # the one form in which cuDNN has a backward pass


def test_plain_attributes_and_cached_masks(far):
    model = Stretch()
    model(torch.ones(2, 5))
    model, stock = placed(model, far)
    for length in (2, 3):
        x = torch.randn(length, 5)
        assert_close(model(x), stock(x))
    assert where([model.phase, model.masks, model.tables]) == {far}


def test_an_attribute_that_an_optimizer_holds_stays_in_use(far):
    model = Stretch()
    phase = model.phase.requires_grad_()
    torchplan.place(model, far)
    model(torch.ones(5, 5)).sum().backward()
    assert model.phase is phase and phase.grad.tolist() == [5, 4, 3, 2, 1]


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(4, 3)

    def forward(self, x, lengths=None, sizes=None):
        assert lengths is None or lengths.is_cpu
        given = next((it for it in (lengths, sizes) if it is not None), torch.tensor([5, 2, 3]))
        packed = rnn.pack_padded_sequence(x, given, enforce_sorted=False)
        padded, counts = rnn.pad_packed_sequence(self.rnn(packed)[0])
        return padded.sum(0) / counts[:, None]


def test_sequence_lengths_stay_on_the_cpu(far):
    model, stock = placed(Packing(), far)
    x, lengths = torch.randn(5, 3, 4), torch.tensor([5, 2, 3])
    for result in (model(x, lengths), model(x, lengths=lengths), model(x, sizes=lengths), model(x)):
        assert_close(result, stock(x, lengths))
    layer, stock = placed(nn.RNN(4, 3), far)
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    assert_close(layer(packed), stock(packed))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_recomputed_on_the_same_device(far, reentrant):
    def forward(self, x):
        def part(x):
            ramp = torch.arange(12.0)
            assert ramp.device == x.device
            return self.conv(x * ramp).sin()

        return checkpoint(part, x.requires_grad_(), use_reentrant=reentrant)

    assert_same_step(*placed(Call(forward, conv=conv()), far), image())


def test_a_later_to_moves_the_placement(far):
    model, stock = placed(nn.Sequential(Stretch(), nn.Linear(5, 4), Recurrent()), "cpu")
    x = torch.randn(1, 5, 5)
    for device in (far, "cpu"):
        assert model.to(device) is model
        assert where(model) == where(model[0].phase) == where(model[2].init_hidden(1)) == {device}
        assert torchplan.plan_of(model).device_of("2.lstm") == device
        assert_close(model(x), stock(x))
    torchplan.place(model, far)
    assert where(model.double()) == {torchplan.plan_of(model).device_of("")} == {far}


def test_the_report_mentions_random_numbers(far):
    noisy = Call(lambda self, x: x + torch.randn(3) + torch.rand(3, device="cpu"))
    model = nn.Sequential(noisy, nn.Dropout(), nn.Dropout(0.0))
    torchplan.place(model, far)
    report = torchplan.explain(model, torch.ones(3))
    assert report.to_dict()["draws"] == [
        {"layer": "0", "call": "randn", "device": far},
        {"layer": "1", "call": "dropout", "device": far},
    ]
    assert f"Random numbers are drawn on {far}" in str(report)


def test_a_full_device_leaves_the_model_where_it_was(sim):
    model, x = nn.Sequential(conv(), conv()), image()
    expected = model(x).detach()
    sim.full.add("sim:1")
    with pytest.raises(torchplan.UsageError, match=r"is where it was.*out of memory"):
        torchplan.place(model, ["sim:0", "sim:1"], after="0")
    assert where(model) == {"cpu"} and vars(model).keys() == vars(nn.Sequential()).keys()
    assert torch.equal(model(x), expected)


def test_on_the_cpu_only_the_model_itself_is_touched():
    model = nn.Sequential(Call(lambda self: private.function_modes()), Recurrent())
    torchplan.place(model, "cpu")
    assert model[0]() == 0 and not any("forward" in vars(each) for each in model)


def test_the_layers_device_beats_a_default_device():
    model = Call(lambda self: where(torch.ones(1)))
    torchplan.place(model, "cpu")
    with torch.device("meta"):
        assert model() == {"cpu"}


def test_a_language_model_generates(far):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=2,
        n_embd=16,
        n_head=2,
        vocab_size=50,
        bos_token_id=0,
        eos_token_id=0,
        attn_implementation="eager",
    )
    model, stock = placed(transformers.GPT2LMHeadModel(config).eval(), far)
    ids = torch.randint(1, 50, (2, 4))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_close(model(ids).logits, stock(ids).logits)
    assert torch.equal(model.generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))


def test_under_torch_compile(far):
    model, stock = placed(nn.Sequential(nn.Linear(5, 5), Stretch()), far)
    x = torch.randn(2, 5)
    assert_close(torch.compile(model, backend="eager")(x), stock(x))


def test_on_the_cpu_it_compiles_whole():
    model, stock = placed(small_cnn(), "cpu")
    x = image()
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), stock(x))


def test_a_cpu_tensor_that_a_layer_returns_is_fetched_by_the_next(far):
    source = Call(lambda self, x: torch.FloatTensor([1, 2]))
    model, stock = placed(nn.Sequential(source, nn.Linear(2, 2)), far)
    assert_close(model(x := torch.ones(2)), stock(x))


def test_a_call_that_fails_half_way_is_not_repeated(far):
    def forward(self, x):
        with pytest.raises(RuntimeError, match="device"):
            torch._foreach_add_([x, x], [x, torch.ones(2, device="cpu")])
        return x

    model = Call(forward)
    torchplan.place(model, far)
    assert model(torch.ones(2)).max() <= 2


def test_an_attribute_that_other_code_shares_stays_shared(far):
    model = Stretch()
    tables = model.tables
    torchplan.place(model, far)
    tables[0] = torch.full((5,), 7.0)
    assert model(torch.zeros(1, 5)).tolist() == [[7] * 5]


def test_lazy_layers(far):
    model = nn.Sequential(nn.LazyLinear(3), nn.ReLU())
    with pytest.raises(torchplan.UsageError, match="Call it once first"):
        torchplan.place(model, ["cpu", far], example=torch.ones(4))
    torchplan.place(model, ["cpu", far], after="0")
    assert model(torch.ones(2, 4)).shape == (2, 3)


def test_a_model_follows_weights_that_were_moved_behind_its_back(far):
    """As they are by torch.load with a map_location."""
    model, stock = placed(nn.Sequential(Recurrent(), nn.Tanh()), far, output=far)
    model[0].cpu()
    assert_close(model(x := torch.randn(2, 5, 4)), stock(x))
    assert torchplan.plan_of(model).device_of("1") == "cpu"
    assert_close(on_cpu(model.to(far)(x)), stock(x))


@torch.no_grad()
def test_a_padded_transformer_keeps_its_fast_path():
    def forward(self, x):
        return self.encoder(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1)
    model = Call(forward, encoder=encoder, unused=nn.Linear(1, 1)).eval()
    model, stock = placed(model, {"": "cpu", "unused": "meta"})
    assert torch.equal(model(x := torch.randn(2, 5, 8)), stock(x))
