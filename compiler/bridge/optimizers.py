"""The kernels that torch's optimizers call under `fused=True`."""

import torch

FUSED_ADAM, FUSED_ADAMW, FUSED_SGD = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
