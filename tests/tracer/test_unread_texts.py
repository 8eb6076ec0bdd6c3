"""Formatting a tensor is no break if only a logger that is off gets the text."""

import collections
import functools
import logging
import math
import re
import types

import pytest
import torch

import compiler
from tests.programs import assert_compiled, assert_one_graph, compare, compilations, reasons

LOG = logging.getLogger(__name__)
FORMATTING = "formatting needs a tensor's value in Python"


def appended(x):
    text = "rows:"
    for row in x:
        text += f" {row}"
    text += "."
    return text


MESSAGES = {
    "f-string": lambda x: f"{x.shape[0]} rows: {x}, {x!r:>80}, mean {x.mean():.3f}, {x.argmax():04d}",
    "sum": lambda x: "x is " + str(x) + " or " + repr(x),
    "percent": lambda x: "%s has the mean %.2f" % (x, x.mean()),  # noqa: UP031
    "method": lambda x: "{} is {flag}".format(x, flag=x.any()),  # noqa: UP032
    "appended": appended,
}


def logging_function(message):
    def function(x):
        y = x.sin()
        LOG.debug(message(y))
        LOG.debug("again: %s", message(y))
        return y.add_(1)

    return function


@pytest.mark.parametrize("name", MESSAGES)
def test_no_break_while_the_logger_is_off(name):
    assert_one_graph(compare(logging_function(MESSAGES[name]), fullgraph=True))


@pytest.mark.parametrize("name", MESSAGES)
def test_a_logger_that_is_turned_on_gets_the_text(name, caplog):
    function, x = logging_function(MESSAGES[name]), torch.randn(2, 3)
    fast = compiler.compile(function, backend="eager")
    fast(x)
    assert not caplog.messages
    with caplog.at_level(logging.DEBUG, LOG.name):
        function(x)
        fast(x)
    assert len(caplog.messages) == 4
    assert caplog.messages[2:] == caplog.messages[:2]
    assert_compiled(compiler.report(fast))


def test_numbers_in_the_message_may_change():
    def function(x, step):
        LOG.debug(f"step {step} of {len(x)}: {x}" + " %d %s" % (step, x))  # noqa: UP031
        return x * 2

    report = compare(function, *[lambda n=n: (torch.ones(n), n + 100) for n in range(2, 8)], fullgraph=True)
    assert compilations(report) == 2


def set_attribute(text):
    holder = types.SimpleNamespace()
    setattr(holder, text, 1)
    return vars(holder)


@functools.cache
def cached(text):
    return text == "head1"


HEADS = torch.nn.ModuleDict({"head0": torch.nn.ReLU(), "head1": torch.nn.Tanh()})
USES = {
    "returned": lambda text: text,
    "measured": len,
    "compared": lambda text: text == "head1",
    "searched for": lambda text: (text in ["head1"], text in "head12", text in {"head1"}),
    "searched": lambda text: "1" in text,
    "key": lambda text: {"head1": 5}.get(text),
    "counted": lambda text: dict(collections.Counter([text, "head1"])),
    "attribute": lambda text: getattr(types.SimpleNamespace(head1=5), text, None),
    "attribute of a tensor": lambda text: hasattr(torch.ones(1), text),
    "set attribute": set_attribute,
    "keyword": lambda text: dict(**{text: 1}),
    "method": lambda text: text.upper(),
    "sliced": lambda text: text[-1],
    "iterated": lambda text: [*text],
    "type": lambda text: (isinstance(text, str), type(text).__name__),
    "joined": lambda text: "-".join([text, text]),
    "sorted": lambda text: sorted(["head2", text, "head0"]),
    "matched": lambda text: bool(re.fullmatch(r"head\d", text)),
    "template": lambda text: (text + "%d") % 3,
    "exception": ValueError,
    "number": lambda text: int(text[4:]),
    "layer": lambda text: (text in HEADS, hasattr(HEADS, text), HEADS[text] is HEADS.head1),
    "cached": lambda text: cached(text),
}


@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize("name", USES)
def test_any_other_use_breaks_where_the_tensor_is_formatted(name, is_logged):
    use = USES[name]

    def function(x):
        text = f"head{x.argmax()}"
        if is_logged:
            LOG.debug(text)
        try:
            return x + 1, use(text)
        except (TypeError, AttributeError, LookupError):
            return None

    report = compare(function, lambda: (torch.tensor([0.0, 1]),), lambda: (torch.tensor([1.0, 0]),))
    assert reasons(report)[0] == FORMATTING
    assert report.table("graphs")


@pytest.mark.parametrize(
    "message",
    [
        lambda x: f"{x:.2f}",
        lambda x: f"{x.sum():d}",
        lambda x: "%d" % x.sum(),  # noqa: UP031
        lambda x: f"{x.argmax() - 9:c}",
        lambda x: f"{torch.vmap(lambda item: item + len(f'{item:.1f}'))(x)}",
    ],
)
def test_a_format_that_eager_refuses_raises(message):
    def function(x):
        LOG.debug(message(x * 2))

    fast, x = compiler.compile(function, backend="eager"), torch.tensor([1, math.nan])
    with pytest.raises(Exception) as eager:
        function(x)
    with pytest.raises(eager.type, match=re.escape(str(eager.value))):
        fast(x)
    assert compiler.report(fast).table("breaks")[0]["kind"] == "value"


def test_the_root_logger_gets_its_handler(monkeypatch):
    def function(x):
        logging.debug(f"{x}")
        return x + 1

    monkeypatch.setattr(logging.root, "handlers", [])
    compiler.compile(function, backend="eager", fullgraph=True)(torch.ones(2))
    assert len(logging.root.handlers) == 1
