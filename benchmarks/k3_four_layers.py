"""Writes a Kimi K3 of four layers for recipes/kimi_k3/grpo_smoke.yaml: the released model's first, or a tiny one.

Those four have every kind of block: delta and latent attention, the dense MLP, and experts.
"""

import argparse
import base64
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from shapes import K3_LAYERS, toy, write_random_checkpoint

from graftwork import hub
from graftwork.checkpoint.hf_checkpoint import write_index
from graftwork.checkpoint.tensor_files import read_header
from graftwork.checkpoint.weight_files import INDEX_FILE, find_weight_files
from graftwork.errors import UserError
from graftwork.files import read_json
from graftwork.lora.projections import split_layer_index

LAYERS = 4
_BYTES, _ADDED_TOKENS = 256, 256  # Kimi's tokenizer always has that many after its vocabulary
_NAMED_TOKENS = "[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>", "[UNK]", "[PAD]"


def write_first_layers(model: str, folder: Path) -> None:
    """Downloads only the shards that have these layers, the embedding or the head. It links those that it can."""
    source = hub.resolve_folder(model)
    config, files = read_json(source / "config.json"), find_weight_files(model, source)
    if config.get("model_type") != "kimi_k3":
        raise UserError(f"{model} is not a Kimi K3 checkpoint.")
    shards = sorted({shard for name, shard in files.weight_map.items() if _is_kept(name)}) or files.shards
    if hub.is_hub_id(model):
        hub.require_free_space(model, source, shards)
        hub.download(model, shards, source.name)
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for shard in shards:
        stored = read_header(source / shard)
        kept = list(filter(_is_kept, stored))
        if len(kept) == len(stored):
            (folder / shard).symlink_to((source / shard).resolve())
        else:
            with safe_open(source / shard, "pt") as tensors:
                save_file({name: tensors.get_tensor(name) for name in kept}, folder / shard)
        weight_map |= dict.fromkeys(kept, shard)
    write_index(folder, weight_map, sum((folder / shard).stat().st_size for shard in shards))
    for path in (path for pattern in hub.SMALL_FILES for path in source.glob(pattern) if path.name != INDEX_FILE):
        shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(_with_first_layers(config), indent=2))


def _is_kept(tensor: str) -> bool:
    return tensor.startswith("language_model.") and (split_layer_index(tensor)[0] or 0) < LAYERS


def _with_first_layers(config: dict[str, Any]) -> dict[str, Any]:
    text = config["text_config"]
    linear = text["linear_attn_config"]
    kinds = {kind: [layer for layer in linear[kind] if layer <= LAYERS] for kind in ("kda_layers", "full_attn_layers")}
    return config | {"text_config": text | {"num_hidden_layers": LAYERS, "linear_attn_config": linear | kinds}}


def write_tiny(folder: Path) -> None:
    """Its tokenizer has one token for each byte."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = {text: token for token, text in enumerate(_NAMED_TOKENS, _BYTES)}
    config = toy(K3_LAYERS) | {"eos_token_id": ids["<|end_of_msg|>"]}
    config["text_config"] |= {"vocab_size": _BYTES + _ADDED_TOKENS, "pad_token_id": ids["[PAD]"], "num_experts": 32}
    config["text_config"] |= {"attn_res_block_size": 2}  # so that, as at full size, several blocks cross a stage's end
    # At this scale every layer moves the logits, so that a wrong one shows in logprob_gap.
    write_random_checkpoint(config, folder, mxfp4=True, std=config["text_config"]["hidden_size"] ** -0.5)
    lines = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(_BYTES))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {token: {"content": text, "special": True} for text, token in ids.items()}
    tokenizer = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the model")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", default="moonshotai/Kimi-K3", help="the hub id or folder of the whole model")
    choice.add_argument("--random", action="store_true", help="write a tiny random model, and download nothing")
    arguments = parser.parse_args(argv)
    if arguments.folder.exists() and (arguments.folder.is_file() or any(arguments.folder.iterdir())):
        sys.exit(f"{arguments.folder} is not empty. Give a new folder.")
    try:
        write_tiny(arguments.folder) if arguments.random else write_first_layers(arguments.model, arguments.folder)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
