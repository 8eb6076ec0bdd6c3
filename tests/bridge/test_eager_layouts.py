"""Results have eager's strides also where torch's fake kernels give others."""

import pytest
import torch
import torch.nn.functional as F

from tests.one_graph import compile_and_compare


def ops(image, series, plane):
    mean, variance = torch.zeros(4), torch.ones(4)
    return (
        F.group_norm(image, 2),
        F.batch_norm(series, mean, variance),
        F.batch_norm(image.mT, None, None, training=True),
        F.pad(image, (1, 1, 1, 0), "reflect"),
        F.pad(image, (1, 1, 1, 0), "replicate"),
        F.channel_shuffle(image, 2),
        image.roll((1, -2), (1, 3)),
        image.roll(0, 2),
        image.roll(3),
        F.max_pool1d(series, 2),
        torch.logaddexp(plane, series),
        torch.logical_and(plane, series),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_last_and_transposed_inputs(dynamic):
    image = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    compile_and_compare(ops, image, torch.randn(2, 6, 4).mT, torch.randn(2, 1, 6), dynamic=dynamic)
