"""Transformers as programs: what stays outside them, other lengths, and caches."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers
from fusing import assert_like_stock, captured, graphs, instructions
from support import Call, assert_close, tune_regardless
from torch import Tensor, nn

import torchplan

# transformers has renamed this argument.
_ARGUMENTS = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"
_SMALL = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
_TOKENS = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


def bert(**options):
    config = transformers.BertConfig(**_SMALL, intermediate_size=80, **options)
    return transformers.BertModel(config, add_pooling_layer=False)


def llama(**options):
    sizes = {"intermediate_size": 80, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.LlamaConfig(**_SMALL, **_TOKENS, **sizes, **options)
    return transformers.LlamaForCausalLM(config)


def gpt2(**options):
    config = transformers.GPT2Config(**_SMALL, **_TOKENS, initializer_range=0.2, **options)
    return transformers.GPT2LMHeadModel(config)


def tokens(batch, length):
    """The first sequence of several is padded, on the left."""
    ids = torch.randint(2, 50, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, : length // 3 * (batch > 1)] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_an_encoder_is_one_program_for_every_batch_and_length(attention, made):
    model, stock = captured(bert(attn_implementation=attention))
    # The first sizes equal the number of heads and their depth, which must not matter.
    for batch, length in [(6, 8), (2, 2), (3, 6), (8, 48), (5, 80), (2, 301), (7, 7)]:
        batch = tokens(batch, length)
        assert_close(model(**batch)[0], stock(**batch)[0])
    assert made() == (1, 1)
    names = instructions(lambda: model(**batch))
    block = ["linear+linear+linear", "scaled_dot_product_attention", "linear", "layer_norm"]
    assert names[-14:] == [*block, "linear", "linear", "layer_norm"] * 2
    assert names[:-14] == ["embedding"] * 3 + ["add", "layer_norm"]


class TestEmbeddings:
    @pytest.fixture(autouse=True)
    def no_gradients(self):
        with torch.no_grad():
            yield

    def models(self, forward=lambda m, ids: m.out(m.words(ids) * 3 + m.kinds(ids % 2)), **options):
        words = nn.Embedding(900, 21, padding_idx=1, **options)
        parts = {"kinds": nn.Embedding(2, 21), "out": nn.Linear(21, 5), "conv": nn.Conv1d(21, 4, 3)}
        return captured(Call(forward, words=words, **parts))

    def test_the_scale_and_the_sum_take_no_pass_of_their_own(self):
        model, stock = self.models()
        ids = torch.randint(900, (4, 700))
        for each in (
            ids,
            ids[:, ::3],
            ids[:1, :9].expand(3, 9),
            ids.T,
            ids[0],
            ids[0, 0],
            ids.int(),
        ):
            assert_like_stock(model, stock, each)
        assert instructions(model, ids) == ["embedding", "embedding", "linear"]

    def test_one_may_feed_a_convolution(self):
        model, stock = self.models(lambda m, ids: m.conv(m.words(ids).transpose(1, 2).relu()))
        assert_like_stock(model, stock, torch.randint(900, (2, 30)))

    @pytest.mark.parametrize("index", [-1, 900, 2**40, -(2**62)])
    def test_an_index_outside_the_table_raises_as_in_stock(self, index):
        model, stock = self.models()
        ids = torch.randint(900, (4, 700))
        wrong = ids.clone()
        wrong[3, 650] = index
        for _ in range(2):
            with pytest.raises(IndexError, match="index out of range"):
                model(wrong)
            assert_like_stock(model, stock, ids)

    def test_any_write_to_the_table_is_followed(self):
        models, ids = self.models(), torch.arange(900).view(3, 300)
        assert_like_stock(*models, ids)
        for change in (
            lambda weight: weight.data[432, 7].add_(50),
            lambda weight: setattr(weight, "data", weight * 2),
            lambda weight: setattr(weight, "data", weight.T.contiguous().T),
            lambda weight: weight.data[433, 8].add_(50),
        ):
            for each in models:
                change(each.words.weight)
            assert_like_stock(*models, ids)

    def test_max_norm_still_changes_the_table(self):
        model, stock = self.models(max_norm=0.5)
        assert_like_stock(model, stock, torch.randint(900, (2, 30)))
        assert_close(model.words.weight, stock.words.weight)


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("batch, beams", [(1, 1), (2, 3)])
def test_generation_is_a_program_for_the_prompt_and_one_for_the_steps(make, batch, beams, made):
    model, stock = captured(make())
    options = {"do_sample": False, "num_beams": beams, "output_logits": True}
    for length, count in [(5, 4), (9, 70)]:
        prompt = tokens(batch, length) | options | {"return_dict_in_generate": True}
        actual, expected = (it.generate(**prompt, max_new_tokens=count) for it in (model, stock))
        assert actual.sequences.equal(expected.sequences)
        assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
    assert made() == (2, 2)


@torch.no_grad()
def test_a_decoder_block_is_nine_instructions_and_two_small_copies():
    model, _ = captured(llama())
    cache = model(**tokens(1, 4)).past_key_values
    names = instructions(lambda: model(torch.tensor([[3]]), **{CACHE: cache}))
    attention = ["linear+linear+linear", "rotate", "rotate", "copy", "copy"]
    rest = ["scaled_dot_product_attention", "linear", "rms_norm", "linear+linear", "linear"]
    assert names[-13:-2] == ["rms_norm", *attention, *rest]


@pytest.fixture(scope="module")
def models():
    return captured(llama())


class TestCaches:
    @pytest.fixture(autouse=True)
    def no_gradients(self):
        with torch.no_grad():
            yield

    def start(self, models):
        prompt = tokens(2, 5)["input_ids"]
        caches = [it(prompt).past_key_values for it in models]
        self.step(models, caches)
        return caches

    def step(self, models, caches):
        ids = torch.randint(50, (2, 1))
        logits = (it(ids, **{CACHE: own}).logits for it, own in zip(models, caches, strict=True))
        assert_close(*logits)
        assert_close(*([(it.keys, it.values) for it in cache.layers] for cache in caches))

    def test_they_grow_in_place(self, models):
        caches, addresses = self.start(models), []
        for _ in range(100):
            self.step(models, caches)
            addresses.append(caches[0].layers[1].values.data_ptr())
        assert sum(map(int.__ne__, addresses, addresses[1:])) == 1

    def test_they_can_be_cropped_reordered_and_copied(self, models):
        caches = self.start(models)
        for change in (
            lambda it: it.crop(-2),
            lambda it: it.reorder_cache(torch.tensor([1, 0])),
            copy.deepcopy,
        ):
            caches = [change(it) or it for it in caches]
            self.step(models, caches)
            self.step(models, caches)

    @pytest.mark.parametrize("keep", [lambda it: it, lambda it: it[1], torch.Tensor.numpy])
    def test_one_that_is_kept_shares_nothing_with_the_next(self, models, keep):
        caches = self.start(models)
        kept = keep(caches[0].layers[0].keys)
        self.step(models, caches)
        kept *= 0
        self.step(models, caches)

    def test_two_continuations_of_one_prefix(self, models):
        caches = self.start(models)
        forks = [*map(copy.copy, caches)]
        for fork in forks:
            fork.layers = [*map(copy.copy, fork.layers)]
        for _ in range(2):
            self.step(models, caches)
            self.step(models, forks)


def _weight(*shape):
    return nn.Parameter(torch.randn(shape) / 4)


def _adapted(self, x):
    return self.base(x) + self.up(self.down(x)) * 0.5


_PRODUCTS = {
    "addmm": lambda: Call(
        lambda self, x: torch.addmm(self.b, x.flatten(0, 1), self.w),
        w=_weight(12, 20),
        b=_weight(20),
    ),
    "@": lambda: Call(lambda self, x: x @ self.w, w=_weight(12, 20)),
    "@ of a transpose": lambda: Call(lambda self, x: x @ self.w.T, w=_weight(20, 12)),
    "einsum": lambda: Call(
        lambda self, x: torch.einsum("bti,oi->bto", x, self.w), w=_weight(20, 12)
    ),
    "a slice": lambda: Call(lambda self, x: F.linear(x, self.w[8:]), w=_weight(20, 12)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 20)),
    "conv1d": lambda: Call(lambda self, x: self.conv(x.mT).mT, conv=nn.Conv1d(12, 20, 1)),
    "lora": lambda: Call(
        _adapted, base=nn.Linear(12, 20), down=nn.Linear(12, 2), up=nn.Linear(2, 20)
    ),
}


@pytest.mark.parametrize("name", _PRODUCTS)
def test_every_spelling_of_a_product_joins_the_program_and_follows_its_weight(name):
    model, stock = captured(nn.Sequential(nn.Linear(12, 12), _PRODUCTS[name](), nn.ReLU()))
    torchplan.pin(model, "*", "direct", op="conv1d")
    x = torch.randn(3, 7, 12)
    assert_like_stock(model, stock, x)
    (graph,) = graphs(model, x).values()
    assert (graph["native_calls"], graph["torch_calls"]) == (1, [])
    for ours, theirs in zip(model[1].parameters(), stock[1].parameters(), strict=True):
        for weight in (ours, theirs):
            weight.data.mul_(-2).add_(0.25)
        assert_like_stock(model, stock, torch.randn(2, 9, 12))


@pytest.mark.parametrize("name", ["addmm", "@", "@ of a transpose", "einsum"])
def test_such_a_product_is_planned_in_training_too(name):
    stock = _PRODUCTS[name]()
    model, x = copy.deepcopy(stock), torch.randn(3, 7, 12, requires_grad=True)
    torchplan.pin(model, "*", "gemm.rows")
    rows = torchplan.explain(model, x).to_dict()["rows"]
    assert {(it["op"], it["ran"]) for it in rows} == {("linear", "gemm.rows")} and len(rows) == 3
    results = (torch.autograd.grad(it(x).square().sum(), [x, it.w]) for it in (model, stock))
    assert_close(*results)


def _padding(x):
    return torch.arange(x.shape[1]) >= torch.tensor([[4], [2]])


def _encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 4, 24, **options)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=False)


_TORCH_MODULES = {
    "self": (
        lambda: nn.MultiheadAttention(16, 4, batch_first=True),
        lambda self, x: self.part(x, x, x, _padding(x), need_weights=False)[0],
    ),
    "cross": (
        lambda: nn.MultiheadAttention(16, 2, kdim=8, vdim=6, bias=False, batch_first=True),
        lambda self, x: self.part(x, x[:, 1:, :8], x[:, 1:, 8:14], need_weights=False)[0],
    ),
    "by positions": (
        lambda: nn.MultiheadAttention(16, 4),
        lambda self, x: self.part(x, x, x, need_weights=False, attn_mask=x[:, 0, :2])[0],
    ),
    "encoder": (
        lambda: _encoder(batch_first=True),
        lambda self, x: self.part(x, src_key_padding_mask=_padding(x)),
    ),
    "encoder with the norm first": (
        lambda: _encoder(norm_first=True, activation="gelu"),
        lambda self, x: self.part(x),
    ),
}


@pytest.mark.parametrize("name", _TORCH_MODULES)
def test_torchs_attention_modules_join_the_program(name):
    make, forward = _TORCH_MODULES[name]
    model, stock = captured(Call(forward, part=make()))
    for length in (5, 9):
        assert_like_stock(model, stock, x := torch.randn(2, length, 16))
    (graph,) = graphs(model, x).values()
    assert graph["native_calls"] == 1
    assert "scaled_dot_product_attention" in instructions(model, x)


def test_attention_that_gives_its_weights_stays_torchs_own():
    attention = nn.MultiheadAttention(16, 4, batch_first=True)
    model, stock = captured(Call(lambda self, x: self.part(x, x, x), part=attention))
    with torch.no_grad():
        assert_close(model(x := torch.randn(2, 5, 16)), stock(x))
    assert "attention modules" in graphs(model, x)[""]["uncaptured"]


def test_tuning_races_a_graph_against_the_fast_path():
    stock, x = _encoder(batch_first=True).eval(), torch.randn(2, 5, 16)
    model = copy.deepcopy(stock)
    tune_regardless(model, x)
    assert_like_stock(model, stock, x)
    assert graphs(model, x)[""]["native_calls"] == 1


@torch.no_grad()
def test_dropout_in_written_attention_still_drops():
    def attend(self, x):
        heads = self.fc(x).unflatten(2, (2, 4)).transpose(1, 2)
        return self.drop((heads @ heads.transpose(2, 3)).softmax(-1)) @ heads

    x, results = torch.randn(2, 5, 8), []
    for model in captured(Call(attend, fc=nn.Linear(8, 8), drop=nn.Dropout(0.5))):
        model.drop.train()
        torch.manual_seed(1)
        results.append(model(x))
    assert_close(*results)


def _set_data(self, x, other):
    self.state.data = self.fc(x)
    return self.fc(x) + self.state.sin()


def _update_statistics(self, x, other):
    return self.norm(self.fc(x)) + self.norm.running_mean.sin()


def _write_to_an_alias(self, x, other):
    x.add_(self.fc(x))
    return self.fc(x) + other.sin()


@pytest.mark.parametrize("forward", [_set_data, _update_statistics, _write_to_an_alias])
@torch.no_grad()
def test_a_torch_call_never_moves_before_a_write_that_it_would_see(forward):
    parts = {"fc": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8), "state": torch.randn(3, 8)}
    models, x = captured(Call(forward, **parts)), torch.randn(3, 8)
    for model in models:
        model.norm.train()
    for alias in (torch.clone, Tensor.detach):
        assert_close(*(model(own := x.clone(), alias(own)) for model in models))


class _OwnLayer(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, **_):
        return F.scaled_dot_product_attention(self.linear2(self.linear1(src)), src, src, src_mask)


def test_an_encoders_own_layers_get_stocks_masks():
    encoder = nn.TransformerEncoder(_OwnLayer(16, 4, 24), 2, enable_nested_tensor=False)
    model, stock = captured(encoder)
    assert_like_stock(model, stock, torch.randn(2, 5, 16), torch.eye(5, dtype=torch.bool))


def test_a_write_to_one_filter_or_channel_of_part_of_a_weight_is_seen():
    model, stock = captured(Call(lambda self, x: x @ self.w[1], w=torch.randn(4, 128, 256)))
    for at in range(3, 128, 25):
        for index in ((1, slice(None), at), (1, at)):
            model.w.data[index] = stock.w.data[index] = at / 100
            assert_like_stock(model, stock, torch.randn(2, 128))
