"""The main job without a browser: `%%compile` cells on ResNet-18 and GPT-2, run in an IPython shell."""

import sys

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELLS = (
    "%load_ext explorer",
    """\
import torch, torchvision, transformers

resnet = torchvision.models.resnet18().eval()
images = torch.randn(4, 3, 224, 224)

config = transformers.GPT2Config(n_layer=6, n_embd=384, n_head=6, use_cache=False)
gpt2 = transformers.GPT2LMHeadModel(config).eval()
ids = torch.randint(config.vocab_size, (2, 128))""",
    """\
%%compile --bench
with torch.no_grad():
    scores = resnet(images)""",
    """\
%%compile --bench
with torch.no_grad():
    logits = gpt2(ids).logits""",
    """\
with torch.no_grad():
    torch.testing.assert_close(scores, resnet(images))
    torch.testing.assert_close(logits, gpt2(ids).logits)
print("Both agree with eager.")""",
)


def main() -> int:
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for number, cell in enumerate(CELLS, start=1):
        prompt = f"In [{number}]: "
        print(prompt + cell.replace("\n", "\n" + " " * len(prompt)), end="\n\n", flush=True)
        if not shell.run_cell(cell, store_history=True).success:
            return 1
        if cell.startswith("%%compile"):
            print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
