"""`make zoo`: small configurations of many architectures, each compared with eager and counted in graphs.

    python -m tests.sweeps.zoo [--backend eager] [--dynamic] [NAME ...]

It fails if any model is wrong, or if fewer than 90% are one graph. Weights are random, so nothing is downloaded.
"""

import argparse
import copy
import sys
import time
import warnings
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import compiler
from tests.agreement import assert_agrees

ONE_GRAPH_SHARE = 0.9
VOCABULARY = 96
TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 64, "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
SEQ2SEQ = {
    "vocab_size": VOCABULARY, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip
T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64, "patch_size": 8}
SPEECH = TEXT | {
    "conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "layerdrop": 0.0,
}  # fmt: skip


def tokens(length=12):
    return torch.randint(3, VOCABULARY, (2, length))


def text():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": tokens(), "attention_mask": mask}


def translation():
    return text() | {"decoder_input_ids": tokens(7)}


def pixels(side=32):
    return {"pixel_values": torch.randn(2, 3, side, side)}


def hugging_face(kind, head, inputs, config):
    import transformers

    model = getattr(transformers, f"AutoModel{head}").from_config(transformers.AutoConfig.for_model(kind, **config))
    return model, (), inputs()


def detr():
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1, 1, 1, 1], out_features=["stage4"]
    )
    config = SEQ2SEQ | {"backbone_config": backbone, "num_queries": 5}
    return hugging_face("detr", "ForObjectDetection", partial(pixels, 64), config)


def clip():
    config = {"text_config": TEXT, "vision_config": VISION | {"image_size": 32}, "projection_dim": 16}
    return hugging_face("clip", "", lambda: text() | pixels(), config)


def vision(name, side=64, **config):
    import torchvision

    return torchvision.models.get_model(name, **config), (torch.randn(2, 3, side, side),), {}


def vision_transformer():
    import torchvision

    return torchvision.models.VisionTransformer(32, 8, 2, 4, 32, 64), (torch.randn(2, 3, 32, 32),), {}


def swin():
    import torchvision

    return torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4]), (torch.randn(2, 3, 40, 40),), {}


def image_model(name, side=64, **config):
    import timm

    return timm.create_model(name, **config), (torch.randn(2, 3, side, side),), {}


def builtin(make, *shapes):
    return make(), tuple(torch.randn(shape) for shape in shapes), {}


def _text(kind, head="ForCausalLM", base=TEXT, inputs=text, **config):
    return partial(hugging_face, kind, head, inputs, base | config)


MODELS = {
    "resnet18": partial(vision, "resnet18"),
    "mobilenet_v3": partial(vision, "mobilenet_v3_small"),
    "efficientnet": partial(vision, "efficientnet_b0"),
    "shufflenet": partial(vision, "shufflenet_v2_x0_5"),
    "squeezenet": partial(vision, "squeezenet1_1"),
    "googlenet": partial(vision, "googlenet", init_weights=False, aux_logits=False),
    "regnet": partial(vision, "regnet_y_400mf"),
    "lraspp": partial(vision, "lraspp_mobilenet_v3_large", weights_backbone=None),
    "ssdlite": partial(vision, "ssdlite320_mobilenet_v3_large", weights_backbone=None, num_classes=3),
    "torchvision_vit": vision_transformer,
    "swin": swin,
    "convnext": partial(image_model, "convnext_atto"),
    "timm_vit": partial(image_model, "vit_tiny_patch16_224", img_size=64, depth=2),
    "mixer": partial(image_model, "mixer_s32_224", img_size=64),
    "nfnet": partial(image_model, "test_nfnet"),
    "mobilevit": partial(image_model, "mobilevit_xxs"),
    "ghostnet": partial(image_model, "ghostnet_050"),
    "eva": partial(image_model, "eva02_tiny_patch14_224", side=56, img_size=56, depth=2),
    "xcit": partial(image_model, "xcit_nano_12_p16_224", depth=2),
    "gpt2": _text("gpt2"),
    "llama": _text("llama", base=GROUPED),
    "qwen3": _text("qwen3", base=GROUPED),
    "gemma2": _text("gemma2", base=GROUPED, sliding_window=8),
    "phi3": _text("phi3"),
    "gpt_neox": _text("gpt_neox"),
    "opt": _text("opt", ffn_dim=64, word_embed_proj_dim=32),
    "bloom": _text("bloom"),
    "falcon": _text("falcon"),
    "mixtral": _text("mixtral", base=GROUPED, num_local_experts=4),
    "qwen3_moe": _text("qwen3_moe", base=GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "mamba": _text("mamba", state_size=4),
    "rwkv": _text("rwkv", attention_hidden_size=32, inputs=lambda: {"input_ids": tokens(4)}),
    "bert": _text("bert", "ForMaskedLM"),
    "roberta": _text("roberta", "ForSequenceClassification"),
    "distilbert": _text("distilbert", "ForQuestionAnswering", hidden_dim=64),
    "deberta": _text("deberta-v2", "ForMaskedLM", relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "modernbert": _text("modernbert", "ForMaskedLM", cls_token_id=1, sep_token_id=2),
    "t5": _text("t5", "ForSeq2SeqLM", T5, translation),
    "bart": _text("bart", "ForSeq2SeqLM", SEQ2SEQ, translation),
    "whisper": _text(
        "whisper", "ForSpeechSeq2Seq", SEQ2SEQ, num_mel_bins=8, max_source_positions=16,
        inputs=lambda: {"input_features": torch.randn(2, 8, 32), "decoder_input_ids": tokens(5)},
    ),
    "wav2vec2": _text("wav2vec2", "ForCTC", SPEECH, lambda: {"input_values": torch.randn(2, 400)}),
    "hf_vit": _text("vit", "ForImageClassification", VISION, pixels, image_size=32),
    "yolos": _text("yolos", "ForObjectDetection", VISION, pixels, image_size=[32, 32], num_detection_tokens=4),
    "detr": detr,
    "clip": clip,
    "lstm": partial(builtin, partial(nn.LSTM, 8, 16, 2, bidirectional=True), (5, 2, 8)),
    "gru": partial(builtin, partial(nn.GRU, 8, 16, batch_first=True), (2, 5, 8)),
    "transformer": partial(builtin, partial(nn.Transformer, 16, 2, 1, 1, 32, batch_first=True), (2, 5, 16), (2, 4, 16)),
}  # fmt: skip


def tensors_in(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def check(build, **options):
    """Compare one model with eager, and give its report. Raises AssertionError if they disagree."""
    torch.manual_seed(0)
    model, args, kwargs = build()
    model.eval()

    def in_float64():
        wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
        return tensors_in(copy.deepcopy(model).double()(*wide[0], **wide[1]))

    fast = compiler.compile(model, **options)
    with torch.no_grad():
        got = fast(*args, **kwargs)
        want = model(*args, **kwargs)
        assert type(got) is type(want)
        assert_agrees(tensors_in(got), tensors_in(want), in_float64)
        assert_agrees(tensors_in(fast(*args, **kwargs)), tensors_in(want), in_float64)
    return compiler.report(fast)


def faults_in(report):
    return [
        f"{row['reason']} ({row['file']}:{row['line']})" for row in report.table("breaks") + report.table("uncompiled")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the default is all")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dynamic", action="store_true", default=None)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - MODELS.keys():
        parser.error(f"unknown model {min(unknown)}; choose from {', '.join(MODELS)}")
    warnings.simplefilter("ignore")
    names, wrong, whole = arguments.names or list(MODELS), 0, 0
    for name in names:
        started = time.perf_counter()
        try:
            report = check(MODELS[name], backend=arguments.backend, dynamic=arguments.dynamic)
        except Exception as error:
            wrong += 1
            print(f"{name:16} WRONG  {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            continue
        faults = faults_in(report)
        whole += not faults
        graphs, seconds = len(report.table("graphs")), time.perf_counter() - started
        print(f"{name:16} {graphs:2} graph(s) {seconds:5.1f} s  {'; '.join(faults[:3])}", flush=True)
    print(f"{len(names) - wrong} of {len(names)} agree with eager, and {whole} have no break and nothing uncompiled")
    return int(wrong > 0 or whole < ONE_GRAPH_SHARE * len(names))


if __name__ == "__main__":
    sys.exit(main())
