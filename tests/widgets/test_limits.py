import json

import torch

import compiler
import explorer
from benchmarks.workloads import INFERENCE
from explorer.widgets.payload import MIME_TYPE
from explorer.widgets.widget import Explorer
from tests.widgets.test_payload import keys_in


def test_gpt2_s_saved_output_is_under_300_kb_with_all_of_its_tables():
    model, args = INFERENCE["gpt2"]()
    fast = compiler.compile(model)
    with torch.no_grad():
        fast(*args)
    report = compiler.report(fast)
    view = Explorer(report)
    outputs = [view.summary._repr_mimebundle_(), view._repr_mimebundle_()[0]]
    assert len(json.dumps(outputs, indent=1)) < 300_000
    keys = keys_in(outputs[1][MIME_TYPE])
    assert all(["table", 0, name] in keys for name in report.tables if report.table(name))
    assert ["listing", 0, 0, "source"] in keys


def test_100_000_calls_leave_the_report_bounded(tmp_path):
    fast = compiler.compile(lambda x: x + 1)
    x = torch.ones(2)
    for _ in range(100_000):
        fast(x)
    report = compiler.report(fast)
    assert report.table("calls")[-1]["call"] == 99_999
    assert report.save(tmp_path / "run.json").stat().st_size < 300_000
    assert "1 kernel, 100,000 calls" in str(explorer.summary(report))
