"""hf:NAME needs no --input."""

import json

import pytest
import transformers

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16}
TEXT = SMALL | {"vocab_size": 120, "max_position_embeddings": 34}
VISION = SMALL | {"image_size": 24, "patch_size": 8}
WHISPER = {f"{side}_layers": 1 for side in ("encoder", "decoder")} | {"d_model": 12}
CASES = {
    "roberta": (TEXT, "input_ids=1x32 --input attention_mask=1x32"),
    "t5": ({"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 120}, "input_ids=1x128"),
    "vit": (VISION | {"num_channels": 1}, "pixel_values=1x1x24x24"),
    "clip": ({"text_config": TEXT, "vision_config": VISION}, "pixel_values=1x3x24x24"),
    "whisper": (WHISPER | {"max_source_positions": 20}, "input_features=1x80x40"),
    "wav2vec2": (SMALL | {"conv_dim": [4] * 7}, "input_values=1x80000"),
}


def save(kind, folder):
    config = transformers.AutoConfig.for_model(kind, **CASES[kind][0])
    transformers.AutoModel.from_config(config).save_pretrained(folder)


@pytest.mark.parametrize("kind", CASES)
def test_an_input_is_worked_out(kind, command, tmp_path):
    save(kind, tmp_path / "model")
    status, out, err = command("explain hf:model --json --layer *")
    assert status == 0 and CASES[kind][1] in err and json.loads(out)["rows"]


def test_dtype(command, tmp_path):
    save("roberta", tmp_path / "model")
    for model in ("hf:model", "example:unet -i 1x3x8x8"):
        rows = json.loads(command(f"explain {model} --dtype Float64 --json --layer *")[1])["rows"]
        assert {it["precision"] for it in rows} == {"float64"}
