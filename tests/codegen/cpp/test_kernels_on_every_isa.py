"""Each shape of loop nest, and each way of reaching memory, at lengths that have both whole vectors and a tail."""

import ctypes
import mmap

import pytest
import torch
import torch.nn.functional as F

import compiler
from compiler.toolchain.isa import runnable_isas
from tests.one_graph import compile_and_compare

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]


@pytest.fixture(params=[isa.name for isa in runnable_isas()], autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("COMPILER_CPU_ISA", request.param)


def test_every_dtype_is_loaded_masked_transposed_cast_and_stored():
    def function(tensors):
        padded = [F.pad(each, (3, 2)) for each in tensors]
        turned = [each.t().contiguous() for each in tensors]
        cast = [each.to(other.dtype) for each, other in zip(tensors, tensors[3:] + tensors[:3])]
        return padded, turned, cast, [each[:, ::3] + each[0, 0] for each in tensors]

    compile_and_compare(function, [(torch.rand(19, 37) * 100 * (torch.rand(19, 37) > 0.3)).to(each) for each in DTYPES])


def test_reductions_along_rows_and_down_columns():
    def function(x, counts, flags, wide):
        return [
            (x.sum(dim), x.amin(dim), x.argmax(dim), x.softmax(dim), (x * 0.1 + 1).prod(dim), x.cumsum(dim))
            + (counts.sum(dim), counts.amax(dim), flags.any(dim), flags.all(dim), wide.var(dim))
            for dim in (0, 1)
        ]

    x = torch.randn(21, 37)
    x[3, 36] = x[20, 5] = torch.nan
    flags = torch.rand(21, 37) > 0.97
    flags[4], flags[:, 7] = True, True
    compile_and_compare(function, x, torch.randint(-9, 9, (21, 37)), flags, torch.randn(21, 37).double())


def test_gathers_and_scatters_with_repeated_indices():
    def function(table, rows, columns):
        return (
            table[rows],
            table.gather(1, columns),
            torch.zeros_like(table).index_add(0, rows, table[: len(rows)]),
            table.scatter_add(1, columns, table),
            table.scatter_add(0, rows[:1, None].expand(9, 37), table),
            table.scatter_reduce(1, columns, table * 2, "amax"),
        )

    compile_and_compare(function, torch.randn(9, 37), torch.tensor([8, 0, 8, 3]), torch.randint(37, (9, 20)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gathers_at_the_callers_indices_feed_arithmetic(dtype):
    def function(table, halves, places):
        return table[:, places].tanh(), halves[1, places].exp(), table[places % 5, places].sin().sum()

    inputs = torch.randn(5, 300), torch.randn(2, 300).half(), torch.randint(-300, 300, (43,), dtype=dtype)
    assert any("load_at<" in row["source"] for row in compile_and_compare(function, *inputs).table("kernels"))


def test_half_precision_rounds_exactly_as_eager_does():
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    floats = torch.randint(-(2**31), 2**31, (20011,), dtype=torch.int32).view(torch.float32)
    near = every_half.float() * (1 + 2.0**-11)  # ties

    def function(every_half, floats, near):
        narrowed = floats.half(), floats.bfloat16(), near.half(), near[1025].half()
        return [torch.where(each == each, each.float(), 0).view(torch.int32) for each in (every_half, *narrowed)]

    compile_and_compare(function, every_half, floats, near)


def test_clamps_gates_and_softmax_keep_eagers_special_values():
    def function(x):
        return x.relu(), x.clamp(-0.0, 1), x.clamp(max=0.0), F.silu(x), x.view(-1, 24).softmax(1)

    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 88.9, -88.9, -103.0, 1e30, -1e30])
    x = torch.cat([special.repeat_interleave(24), special[2:], torch.randn(64) * 30])
    report = compile_and_compare(function, x)
    sources = "".join(row["source"] for row in report.table("kernels"))
    assert all(name in sources for name in ("if_larger", "if_smaller", "one_plus_exp", "exp_of_nonpositive"))
    assert torch.equal(report.compiled(x)[0].signbit(), x.relu().signbit())


def test_integers_wrap_and_divide_without_trapping():
    def function(small, large, divisors):
        return small * small + 100, -small, small << 3, large // divisors, large % divisors, small.abs() // -1

    small = torch.arange(-128, 128, 7, dtype=torch.int8)
    compile_and_compare(function, small, torch.arange(-18, 19) * 2**58, torch.tensor([3, -4, -1, 7]).repeat(10)[:37])


def test_short_strides_nearby_gathers_and_concatenations():
    def function(x, pixels, wide, places):
        low, high = x[:, :-1:2], x[:, 1::2]
        return (
            torch.stack((high.sin(), low), -1),
            [each[:, ::step] * 2 for each in (x, pixels, wide) for step in (3, 8)],
            [each.flip(1) for each in (x, pixels, wide)],
            [F.pad(each[None], (5, 3), mode="reflect") for each in (x, wide)],
            F.max_pool1d(x, 3, 2, 1),
            x.repeat_interleave(3, 1)[:, 1:],
            pixels[:, places],
            torch.cat((x, x[:, :17].exp(), x[:, 5:]), 1) + 1,
        )

    pixels = torch.randint(256, (3, 151), dtype=torch.uint8)
    compile_and_compare(
        function, torch.randn(3, 151), pixels, torch.randn(3, 151).double(), torch.randint(151, (40,)).int()
    )


def test_reductions_and_scans_through_tiles():
    def function(a, b, short):
        return (
            (a * b.t()).sum(1),
            (a.t() + b).softmax(0),
            a.cumsum(1),
            short.log_softmax(1),
            (a.exp(), a.exp().t().contiguous()),
        )

    compile_and_compare(function, torch.randn(45, 53), torch.randn(53, 45), torch.randn(70, 10))


@pytest.mark.parametrize("dynamic", [False, True])
def test_short_rows_go_through_tiles_a_vector_of_them_at_a_time(dynamic):
    def function(points, halves, wide, others):
        return (
            [each.softmax(1) for each in (points, halves, wide)],
            (points[:, None] - others).square().sum(2),
            halves[:, ::2].exp().sum(1),
            F.gelu(points + others[0]),
            points.add_(points.amax(1, keepdim=True)),
        )

    inputs = torch.randn(203, 3), torch.randn(45, 7).bfloat16(), torch.randn(19, 5).double(), torch.randn(27, 3)
    report = compile_and_compare(function, *inputs, dynamic=dynamic)
    assert any("Tile<" in row["source"] and "Total<" in row["source"] for row in report.table("kernels"))


def test_a_result_that_takes_the_memory_of_its_operand_is_computed_once():
    def function(x, y, w):
        return x.cumsum(0).softmax(1) @ w, y.cumsum(0).sin() @ w[:, :1].repeat(4, 1)[1:]

    compile_and_compare(function, torch.randn(30, 5), torch.randn(5, 19), torch.randn(5, 8))


def test_half_precision_is_rounded_only_where_that_can_change_it():
    def function(tensors):
        return [((x + y).amax(1), (x * y).amin(0), x.relu().abs() - y, (x / y).sum(1)) for x, y in tensors]

    x, y = torch.randn(2, 20, 150)
    x[3, 7], y[5, 149], y[6, 0] = torch.nan, torch.inf, 0
    pairs = [(x.to(dtype), y.to(dtype)) for dtype in (torch.bfloat16, torch.float16)]
    report = compile_and_compare(function, pairs)
    for got, want in zip(report.compiled(pairs), function(pairs)):
        torch.testing.assert_close(got[:3], want[:3], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_rows_drop_their_masks_between_the_edges(dynamic):
    def function(x, row, flat):
        return (
            F.pad(x, (5, 3, 1, 2), mode="reflect"),
            F.pad(x.bfloat16(), (9, -2, 0, 3), value=2),
            F.max_pool2d(x, 3, 2, 1),
            torch.cat((row[:1].expand_as(x), x), -1)[..., 3:] * 2,
            x.tril(20).sum(-1),
            flat.square().sum(),
        )

    inputs = torch.randn(7, 91, 123), torch.randn(3), torch.randn(300_007)
    report = compile_and_compare(function, *inputs, dynamic=dynamic)
    assert sum("Stretch<" in row["source"] for row in report.table("kernels")) >= 4


def test_pairs_are_interleaved_and_columns_are_kept():
    def function(x, halves):
        turned = [torch.stack((each[..., 1::2] * 2, -each[..., ::2]), -1) for each in (x, halves)]
        return turned, F.interpolate(x[None], scale_factor=2), x.softmax(0)

    report = compile_and_compare(function, torch.randn(5, 9, 46), torch.randn(3, 38).half())
    sources = "".join(row["source"] for row in report.table("kernels"))
    assert "store_alternately(" in sources and "Row<" in sources


def test_partial_vectors_touch_no_other_page():
    memory = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    for page in (0, 2):
        address = ctypes.c_void_p(whole.data_ptr() + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    pages = [whole[mmap.PAGESIZE : -mmap.PAGESIZE].view(each) for each in (torch.uint8, torch.int16, torch.int32)]
    pages[0].random_(100)
    edges = [edge for page in pages for edge in (page[:37], page[-37:])]

    def function(edges, places):
        turned = [each[2:].view(7, 5).t().contiguous() for each in edges[1::2]]
        return turned, [(each + 1, F.pad(each, (3, 4)), each[::2] + 1, each.flip(0), each[places]) for each in edges]

    places = torch.arange(74, dtype=torch.int32) // 2
    fast = compiler.compile(function, fullgraph=True)
    torch.testing.assert_close(fast(edges, places), function(edges, places))
    assert compiler.report(fast).table("kernels")


@pytest.mark.parametrize("dynamic", [False, True])
def test_threads_share_the_rows_of_a_narrow_matrix_and_no_sum_depends_on_them(dynamic):
    def function(x, mean, flags):
        centred = x - mean
        mean.copy_(x.mean(0))
        return centred / x.std(0), x.amax(0), x.softmax(0), flags.all(0)

    x, flags = torch.randn(3001, 43), torch.rand(2999, 15) > 0.0003
    x[2000, 5] = torch.nan
    report = compile_and_compare(function, x, torch.randn(43), flags, dynamic=dynamic)
    assert any("team.meet()" in row["source"] for row in report.table("kernels"))

    fast, threads, results = compiler.compile(function, dynamic=dynamic), torch.get_num_threads(), []
    try:
        for count in (1, 3, 40):
            torch.set_num_threads(count)
            results.append(fast(x, torch.ones(43), flags))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0, equal_nan=True)
    if dynamic:
        wide = torch.randn(5, 700), torch.ones(700), flags
        torch.testing.assert_close(fast(wide[0], wide[1].clone(), flags), function(*wide))
        assert len(compiler.report(fast).table("graphs")) == 1
