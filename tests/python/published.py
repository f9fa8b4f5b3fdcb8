"""Saves a tiny model as publishers do: sharded, with an older config and files of their own."""

import json

from safetensors.torch import load_file, save_file

CARD = "---\nlicense: other\nlicense_name: own\nlanguage:\n- en\n---\n# Ours\n"
FILES = {
    ".gitattributes": "*.safetensors filter=lfs\n",
    "LICENSE": "All rights reserved.\r\n",
    "README.md": CARD,
    "generation_config.json": '{"temperature": 0.9}',
    "original/params.json": '{"dim": 16}',
    "original/consolidated.00.pth": "weights in another format",
    "tokenizer.model": "\0\1 pieces",
}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def tensors_in(folder):
    paths = folder.glob("*.safetensors")
    return {name: t.clone() for path in paths for name, t in load_file(path).items()}


def save_published(model, folder):
    model.save_pretrained(folder, max_shard_size="16KB")
    config = config_in(folder) | {"transformers_version": "4.57.0", "publishers_key": ["é", 1]}
    config["torch_dtype"] = config.pop("dtype")
    rope = config.get("rope_parameters") or {}
    if rope.keys() == {"rope_type", "rope_theta"}:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    if config["model_type"] == "gpt_neox":
        del config["rope_parameters"]
        config |= {"rotary_pct": 0.25, "rotary_emb_base": 10_000}
    if config["model_type"] == "lfm2":
        config["block_ff_dim"] = config.pop("intermediate_size")
    (folder / "config.json").write_text(json.dumps(config))
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, newline="")


def rewritten(folder, tensors, **config):
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, **config)
    return str(folder)
