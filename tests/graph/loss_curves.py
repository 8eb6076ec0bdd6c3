"""The training workloads and small models of many architectures, trained beside eager in float64, dropout off.

As a script (`make training`) it trains every one of them, or those that are named.
"""

import copy
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import compiler
from benchmarks.workloads import TRAINING

STEPS = 20
FOR_LIBRARIES = ("mm", "convolution", "attention")


def _classifier(model, side=32):
    return (
        model,
        lambda model, x, y: F.cross_entropy(model(x), y),
        (torch.randn(4, 3, side, side).double(), torch.randint(10, (4,))),
    )


def _torchvision(name, side=32, **options):
    import torchvision

    return _classifier(torchvision.models.get_model(name, num_classes=10, **options), side)


def _small_resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 10)
    return _classifier(model, side=16)


def _timm(name, **options):
    import timm

    return _classifier(timm.create_model(name, num_classes=10, **options))


def _text(kind, head="AutoModelForCausalLM", **config):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=0, eos_token_id=0, **config)
    for name in [name for name, value in vars(settings).items() if "drop" in name and isinstance(value, float)]:
        setattr(settings, name, 0.0)
    model = getattr(transformers, head).from_config(settings)
    return model, lambda model, ids: model(input_ids=ids, labels=ids).loss, (torch.randint(64, (2, 16)),)


def _workload(name):
    """At its full size."""
    step, batch = TRAINING[name]()
    (model,) = (cell.cell_contents for cell in step.__closure__)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if len(batch) == 1:
        return model, lambda model, ids: model(input_ids=ids, labels=ids).loss, batch
    return model, lambda model, x, y: F.cross_entropy(model(x), y), (batch[0].double(), batch[1])


def _unet():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
        return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.SiLU())

    def loss(model, x, y):
        skip = model["down"](x)
        deep = F.interpolate(model["middle"](F.max_pool2d(skip, 2)), scale_factor=2, mode="bilinear")
        return F.binary_cross_entropy_with_logits(model["up"](torch.cat([deep, skip], 1)), y)

    model = nn.ModuleDict({"down": block(3, 8), "middle": block(8, 12), "up": nn.ConvTranspose2d(20, 1, 2, 2)})
    return model, loss, (torch.randn(2, 3, 12, 12).double(), torch.rand(2, 1, 24, 24).double())


def _recurrent():
    def loss(model, ids):
        states, _ = model["gru"](model["lstm"](model["words"](ids[:-1]))[0])
        return F.cross_entropy(F.linear(states, model["words"].weight).mT, ids[1:], label_smoothing=0.1)

    model = nn.ModuleDict({"words": nn.Embedding(20, 8), "lstm": nn.LSTM(8, 12), "gru": nn.GRU(12, 8)})
    return model, loss, (torch.randint(20, (6, 3)),)


MODELS = {
    **{name: partial(_workload, name) for name in TRAINING},
    "unet": _unet,
    "recurrent": _recurrent,
    "gemma2": partial(_text, "gemma2", num_key_value_heads=2, intermediate_size=48, head_dim=8, sliding_window=4),
    "deberta": partial(_text, "deberta-v2", "AutoModelForMaskedLM", intermediate_size=48, relative_attention=True),
    "mamba": partial(_text, "mamba", state_size=4, use_cache=False),
    "resnet": _small_resnet,
    "gpt2": partial(_text, "gpt2"),
    "llama": partial(_text, "llama", num_key_value_heads=2, intermediate_size=48),
    "bert": partial(_text, "bert", "AutoModelForMaskedLM", intermediate_size=48),
    "gpt_neox": partial(_text, "gpt_neox", intermediate_size=48),
    "t5": partial(
        _text, "t5", "AutoModelForSeq2SeqLM", d_ff=48, d_kv=8, num_decoder_layers=2, decoder_start_token_id=0
    ),
    # On smaller images its last batch norms see four values each, and eager itself turns one ulp into another curve.
    "shufflenet": partial(_torchvision, "shufflenet_v2_x0_5", side=96),
    "squeezenet": partial(_torchvision, "squeezenet1_1", dropout=0.0),
    "mobilenet_v3": partial(_torchvision, "mobilenet_v3_small", dropout=0.0),
    "vit": partial(_timm, "vit_tiny_patch16_224", img_size=32, depth=2),
    "convnext": partial(_timm, "convnext_atto", depths=(1, 1, 1, 1)),
    "swin": partial(
        _timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        depths=(2, 1),
        num_heads=(3, 6),
        drop_path_rate=0.0,
    ),
}


def _train(model, loss_of, batch):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss_of(model, *batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def assert_follows_eager(build):
    torch.manual_seed(0)
    model, loss_of, batch = build()
    model.double().train()
    twin, fast = copy.deepcopy(model), compiler.compile(loss_of, fullgraph=True)
    got, want = _train(twin, fast, batch), _train(model, loss_of, batch)
    torch.testing.assert_close(got, want)
    assert want[-1] < want[0]
    report = compiler.report(fast)
    assert report.table("uncompiled") == []
    assert [row["phase"] for row in report.table("graphs")] == ["forward", "backward"]
    calls = {row["op"] for row in report.table("library_calls")}
    assert [op for op in calls if not any(word in op for word in FOR_LIBRARIES)] == []


if __name__ == "__main__":
    failed = 0
    for name in sys.argv[1:] or MODELS:
        try:
            assert_follows_eager(MODELS[name])
            print(f"{name}: follows eager", flush=True)
        except Exception as error:
            failed += 1
            print(f"{name}: {type(error).__name__}: {error}", flush=True)
    sys.exit(failed > 0)
