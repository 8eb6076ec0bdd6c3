"""llama.cpp as a peer for decoding, where `llama-bench` is on the PATH and the `gguf` package is installed."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and importlib.util.find_spec("gguf"))


def write_q8_0(model: Any, path: Path) -> None:
    """A Llama model's weights, to be timed only: the file has no vocabulary, and its rotary pairs are not reordered."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.dim() == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_seconds(path: Path, prompt_tokens: int, new_tokens: int, runs: int = 3) -> list[float]:
    """The mean time of a token in each run. It is the model's alone: `llama-bench` does not choose tokens."""
    sizes = {"-p": 0, "-d": prompt_tokens, "-n": new_tokens, "-r": runs, "-t": torch.get_num_threads()}
    command = ["llama-bench", "-m", str(path), "-o", "json", *(str(each) for pair in sizes.items() for each in pair)]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return [1 / rate for rate in result["samples_ts"]]
