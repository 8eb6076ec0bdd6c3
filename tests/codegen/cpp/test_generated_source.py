import linecache

import pytest
import torch
import torch.nn.functional as F

import compiler
from tests.one_graph import compile_and_compare, launches


def test_kernels_that_differ_only_in_size_are_built_once():
    def function(*tensors):
        return [F.layer_norm(each.sin(), each.shape[1:]) for each in tensors]

    report = compile_and_compare(function, torch.randn(40, 512), torch.randn(50, 768), torch.randn(70, 384))
    assert (len(report.table("kernels")), launches(report)) == (1, 3)


def test_a_kernel_row_has_its_lines_its_resources_and_its_traffic():
    (row,) = compile_and_compare(lambda x, y: (x * y).relu(), torch.randn(64), torch.randn(64)).table("kernels")
    assert row["ops"] == ["mul", "relu"] and row["target"] == "cpu" and row["bytes"] == 3 * 256
    assert [file for file, _ in row["lines"]] == [__file__]
    assert row["registers"] > 0 and row["spill_bytes"] == 0 and row["vector_bits"] >= 128
    assert "test_generated_source.py:" in row["source"]


def test_a_hostile_file_name_stays_a_comment():
    name = 'evil\\\n#error "injected" */ \x00.py'.replace("\x00", "é")
    source = "def function(x):\n    return x.sin() + 1\n"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    namespace = {}
    exec(compile(source, name, "exec"), namespace)
    (row,) = compile_and_compare(namespace["function"], torch.randn(9)).table("kernels")
    assert all(line.startswith("//") for line in row["source"].splitlines() if "injected" in line)


def test_a_product_minus_itself_is_zero():
    fast = compiler.compile(lambda a, b, c: a * b - c * b, fullgraph=True)
    a, b = torch.randn(2, 100)
    assert not fast(a, b, a.clone()).any()
    assert compiler.report(fast).table("kernels")


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_any_number_of_threads_gives_the_same_bits(threads):
    fast = compiler.compile(lambda x: (x.sum(), x.softmax(1), x.mean(0), x.t() + 1, x.flatten().exp()), fullgraph=True)
    x, before = torch.randn(301, 703), torch.get_num_threads()
    want = fast(x)
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(fast(x), want, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
    assert compiler.report(fast).table("kernels")


def test_a_kernel_that_expects_its_usual_row_length_takes_any_other():
    def rotate(x):
        low, high = x.chunk(2, -1)
        return x * 2 + torch.cat((-high, low), -1)

    fast = compiler.compile(rotate, dynamic=True, fullgraph=True)
    for shape in [(9000, 32), (50, 32), (70, 38), (3, 301)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), rotate(x))
    (kernel,) = compiler.report(fast).table("kernels")
    assert "== 32" in kernel["source"]


@pytest.mark.parametrize(
    "function", [lambda x: x.softmax(-1), lambda x: (x - x.mean(0)) * 2, lambda x: x.t().contiguous()]
)
def test_a_kernel_that_expects_three_channels_takes_any_number(function):
    fast = compiler.compile(function, dynamic=True, fullgraph=True)
    for shape in [(100_001, 3), (50, 3), (7000, 5), (2, 3)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x.clone()), function(x.clone()))
    assert compiler.report(fast).table("models")[0]["compilations"] == 1
    assert any("== 3)" in row["source"] for row in compiler.report(fast).table("kernels"))


def test_positions_along_a_symbolic_size_take_int32_lanes():
    fast, x = compiler.compile(lambda x: x.argmax(-1), dynamic=True), torch.randn(5, 300)
    assert torch.equal(fast(x), x.argmax(-1))
    (kernel,) = compiler.report(fast).table("kernels")
    assert "Total<i32" in kernel["source"]
    huge = torch.zeros(2, 1).expand(2, 1 << 27)
    assert fast(huge).tolist() == [0, 0]
    assert any("< 134217728" in row["guard"] for row in compiler.report(fast).table("recompiles"))
