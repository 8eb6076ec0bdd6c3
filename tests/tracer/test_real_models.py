"""A slice of the zoo, and generation with a pretrained model's cache. `make zoo` runs the whole zoo."""

import pytest
import torch

import compiler
from tests.programs import assert_one_graph, compilations, reasons
from tests.sweeps import zoo


@pytest.mark.parametrize("name", ["swin", "mixtral", "t5", "wav2vec2", "lstm"])
def test_architecture_is_one_graph(name):
    assert_one_graph(zoo.check(zoo.MODELS[name], backend="eager"))


def test_transformer_with_a_break_in_each_of_32_layers_stays_compiled():
    model, _, inputs = zoo.hugging_face("llama", "ForCausalLM", zoo.text, zoo.GROUPED | {"num_hidden_layers": 32})
    for layer in model.eval().model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: compiler.graph_break())
    fast = compiler.compile(model, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(fast(**inputs).logits, model(**inputs).logits)
    report = compiler.report(fast)
    assert reasons(report, "uncompiled") == []
    assert report.table("breaks")[0]["count"] == 32
    assert compilations(report) <= 5


def test_pretrained_model_generates_eagers_tokens_with_every_forward_compiled():
    import transformers

    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    prompt = torch.tensor([[464, 17050, 318, 257, 1430, 326]])
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    fast = compiler.compile(model)
    assert fast.generate(prompt, **settings).tolist() == model.generate(prompt, **settings).tolist()
    report = compiler.report(fast)
    assert reasons(report) + reasons(report, "uncompiled") == []
    assert len(report.table("calls")) == 32 and report.table("kernels")
    assert 1 <= compilations(report) <= 4
