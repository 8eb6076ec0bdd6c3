"""Pretrained models at their real size, in float32. Each is downloaded on first use.

A builder returns the function, and the arguments of each call that one step makes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Job = tuple[Callable, *tuple[tuple, ...]]

SENTENCES = 8
SENTENCE_LENGTHS = (19, 43, 77, 128)


def _load(auto_class: str, name: str) -> Any:
    import transformers

    return getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)


def _classify(name: str) -> Job:
    model: nn.Module = _load("AutoModelForImageClassification", name)
    return lambda image: model(pixel_values=image).logits, (torch.randn(1, 3, 224, 224),)


def minilm() -> Job:
    """Batches of padded sentences, each of another length."""
    model = _load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")

    def batch(length: int) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = torch.linspace(length, length // 2, SENTENCES).long()
        return torch.randint(1000, 20000, (SENTENCES, length)), (torch.arange(length) < lengths[:, None]).long()

    return lambda ids, mask: model(input_ids=ids, attention_mask=mask).last_hidden_state, *map(batch, SENTENCE_LENGTHS)


def whisper_tiny() -> Job:
    """The encoder on 30 s of sound, and the decoder on 32 tokens."""
    model = _load("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")

    def transcribe(sound: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return model(input_features=sound, decoder_input_ids=ids, use_cache=False).logits

    return transcribe, (torch.randn(1, 80, 3000), torch.randint(1000, 20000, (1, 32)))


PRETRAINED: dict[str, Callable[[], Job]] = {
    "resnet50": lambda: _classify("microsoft/resnet-50"),
    "vit_b16": lambda: _classify("google/vit-base-patch16-224"),
    "minilm": minilm,
    "whisper_tiny": whisper_tiny,
}
