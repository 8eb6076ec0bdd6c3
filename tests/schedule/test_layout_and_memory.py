import pytest
import torch
import torch.nn.functional as F

import compiler
from compiler.codegen.host.program import Allocate, Free
from tests.one_graph import compile_and_compare, launches


def program_of(report):
    (program,) = report.histories[0].programs.values()
    return program


def test_a_library_call_takes_any_view_of_any_result():
    def function(a, b, c, d):
        return torch.addmm(torch.bmm(a + 3.14, b).permute(0, 2, 1).reshape(7, -1), c, d)

    compile_and_compare(function, *map(torch.randn, [(7, 3, 5), (7, 5, 4), (7, 6), (6, 12)]))


def test_a_transposed_or_sliced_operand_is_not_copied():
    report = compile_and_compare(lambda a, b: (a.t() @ b[:, 2:39]).sin(), torch.randn(8, 50), torch.randn(8, 42))
    assert [row["ops"] for row in report.table("kernels")] == [["sin"]]


def test_a_copy_for_a_matmul_is_also_what_backward_gets():
    def function(x, y):
        return (x.permute(1, 0, 2, 3) @ y).sum()

    fast = compiler.compile(function, fullgraph=True)
    x, y = (torch.randn(4, 4, 32, 32, requires_grad=True) for _ in range(2))
    torch.testing.assert_close(*(torch.autograd.grad(each(x, y), (x, y)) for each in (fast, function)))
    forward = compiler.report(fast).histories[0].programs[0].host.schedule
    assert sum(buffer.span == x.numel() for kernel in forward.kernels for buffer in kernel.written) == 1


def test_loops_follow_the_memory_of_a_permuted_input():
    x = torch.randn(2, 16, 4, 4).contiguous(memory_format=torch.channels_last)
    (kernel,) = compile_and_compare(lambda x: x.sin() * 2, x).table("kernels")
    assert "by_lane" not in kernel["source"] and kernel["source"].count("for") == 1


def test_activations_stay_channels_last_between_convolutions():
    def function(x, weight):
        for _ in range(3):
            x = F.conv2d(x, weight, padding=1).tanh()
        return x.sum((2, 3))

    report = compile_and_compare(function, torch.randn(2, 16, 16, 16), torch.randn(16, 16, 3, 3) / 12)
    assert sum(row["launches"] for row in report.table("kernels") if "Tile" in row["source"]) <= 1


def test_equal_outputs_get_memory_of_their_own():
    fast = compiler.compile(lambda x: (x.clone(), x.exp(), x.exp().clone(), x * 1), fullgraph=True)
    x = torch.randn(5)
    assert len({tensor.data_ptr() for tensor in (x, *fast(x))}) == 5
    assert compiler.report(fast).table("kernels")


def test_dead_buffers_are_reused():
    def function(x):
        for _ in range(12):
            x = x.exp().softmax(1).t()
        return x

    fast = compiler.compile(function, fullgraph=True)
    x = torch.randn(32, 32)
    torch.testing.assert_close(fast(x), function(x))
    host = program_of(compiler.report(fast)).host
    assert len(host.scratch) >= 10 and len(host.slots) <= 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_scratch_memory_is_given_up_before_a_large_result_is_made(dynamic):
    def function(x, scales):
        for _ in range(4):
            x = x.exp().softmax(1).t()
        return x.sum(0)[:, None] * scales

    report = compile_and_compare(function, torch.randn(256, 256), torch.randn(2048), dynamic=dynamic)
    host = program_of(report).host
    assert sum(slot.capacity for slot in host.slots) < 256 * 256
    allocated = [position for position, each in enumerate(host.instructions) if isinstance(each, Allocate)]
    freed = [each.buffers for each in host.instructions[: allocated[-1]] if isinstance(each, Free)]
    holders = {carrier.tensor for carrier in host.carriers.values()}
    if dynamic:  # no output is sure to be large enough to lend its memory
        assert holders and holders <= {buffer for buffers in freed for buffer in buffers}
    else:
        assert holders == {host.schedule.outputs[0].buffer}


def test_a_cache_update_touches_only_what_it_writes():
    def step(cache, position, key):
        cache.index_copy_(1, position, key)
        cache[0, :2] += 1
        return cache[:, :4].sum(-1)

    report = compile_and_compare(step, torch.randn(4, 4096, 16), torch.tensor([3]), torch.randn(4, 1, 16))
    assert sum(row["bytes"] for row in report.table("kernels")) < 4096


def test_an_update_of_several_inputs_is_one_kernel_with_no_temporary():
    def step(p, m, g):
        m.mul_(0.9).add_(g)
        p.sub_(m, alpha=0.1)

    report = compile_and_compare(step, *torch.randn(3, 100))
    assert launches(report) == 1
    assert report.table("kernels")[0]["bytes"] == 5 * 400


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def old_and_new(a, b):
    old = a.exp()
    a[2:5] = b[:3]
    return old + a


WRITES = {
    "swap": swap,
    "its own transpose": lambda a, b: a.copy_(a.t() + b),
    "its own reverse": lambda a, b: a.copy_(a.flip(0) * 2),
    "its own row sums": lambda a, b: a.div_(a.abs().sum(1, keepdim=True)),
    "its own column means": lambda a, b: a.sub_(a.mean(0)),
    "old and new values": old_and_new,
    "an operand of a product": lambda a, b: (a @ b, a.add_(1) @ b),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_never_changes_what_is_still_to_be_read(name):
    compile_and_compare(WRITES[name], torch.randn(20, 20), torch.randn(20, 20))


def test_a_bad_index_leaves_the_inputs_as_eager_would():
    def function(counter, cache, position):
        counter.add_(1)
        cache[0] = 5.0
        cache.index_fill_(0, position, 7.0)
        counter.add_(1)

    fast = compiler.compile(function)
    counter, cache = torch.zeros(3), torch.zeros(4)
    fast(counter, cache, torch.tensor([1]))
    cache.zero_()
    with pytest.raises(IndexError):
        fast(counter, cache, torch.tensor([4]))
    assert counter.tolist() == [3, 3, 3] and cache.tolist() == [5, 0, 0, 0]
    assert compiler.report(fast).table("kernels")


def test_a_reshape_whose_dimensions_do_not_line_up_is_one_flat_loop():
    compile_and_compare(lambda x: x.view(6, 2, 5, 4) + 1, torch.randn(4, 20, 3))
