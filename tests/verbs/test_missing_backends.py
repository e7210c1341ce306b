"""One model and one plan, wherever only some backends exist."""

import pytest
from support import holding, image, python, small_cnn

import torchplan

WITHOUT = {
    "onednn": (
        "torch.backends.mkldnn.enabled = False; torch.backends.mkldnn.is_available = lambda: False",
        "not built into this torch",
    ),
    "nnpack": ("torch._nnpack_available = lambda: False", "not built into this torch"),
    "winograd": ("sys.modules['torchplan.native._core'] = None", "extension did not load"),
}


@pytest.mark.parametrize("family", WITHOUT)
def test_the_others_still_work_and_the_report_says_why(family, tmp_path):
    model, _ = holding(small_cnn(), image(), candidate=family)
    torchplan.pin(model, "*", "auto").save(tmp_path / "plan.json")
    removal, reason = WITHOUT[family]
    code = f"""
import copy, sys, warnings, pytest, torch
{removal}
import torchplan
from support import assert_close, gradients, image, rows, small_cnn
model, x = small_cnn(), image()
stock = copy.deepcopy(model)
with pytest.raises(torchplan.PlanError, match="cannot run here"):
    torchplan.apply(model, sys.argv[1], on_miss="error")
with pytest.warns(torchplan.FallbackWarning, match={reason!r}):
    torchplan.apply(model, sys.argv[1])
with pytest.raises(torchplan.RuleError, match={reason!r}):
    torchplan.pin(model, "0", {family!r})
torchplan.pin(model, "0", "aten")
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    torchplan.tune(model, x), torchplan.tune(model, x)
assert sum("Only PyTorch's own" in str(it.message) for it in said) == {int(family == "winograd")}
with torch.no_grad():
    assert_close(model(x), stock(x))
assert_close(gradients(model, x), gradients(stock, x))
listed = rows(model, x)[0]["candidates"]
print({{each["reasons"][0] for each in listed if each["name"].startswith({family!r})}})
"""
    assert reason in python(code, tmp_path / "plan.json")
