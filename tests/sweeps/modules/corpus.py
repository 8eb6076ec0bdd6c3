"""Other people's model code: fetched as wheels, imported without its dependencies, and kept off the network."""

import contextlib
import hashlib
import importlib
import importlib.machinery
import re
import subprocess
import sys
import types
from pathlib import Path

# By the name that is imported. Only the package itself is installed, and none of its dependencies.
PACKAGES = {
    "asteroid": "asteroid==0.7.0",
    "controlnet_aux": "controlnet-aux==0.0.10",
    "deepctr_torch": "deepctr-torch==0.3.0",
    "denoising_diffusion_pytorch": "denoising-diffusion-pytorch==2.3.4",
    "diffusers": "diffusers==0.42.1",
    "espnet2": "espnet==202611",
    "facexlib": "facexlib==0.3.0",
    "kornia": "kornia==0.9.0",
    "lightly": "lightly==1.6.0",
    "monai": "monai==1.6.1",
    "neuralforecast": "neuralforecast==3.3.0",
    "pyiqa": "pyiqa==0.1.16",
    "pypots": "pypots==1.5",
    "pytorch_tabnet": "pytorch-tabnet==4.1.0",
    "pytorch_toolbelt": "pytorch-toolbelt==0.8.0",
    "pytorchcv": "pytorchcv==0.0.74",
    "recbole": "recbole==1.2.1",
    "segmentation_models_pytorch": "segmentation-models-pytorch==0.6.0",
    "spandrel": "spandrel==0.4.2",
    "spandrel_extra_arches": "spandrel-extra-arches==0.2.0",
    "speechbrain": "speechbrain==1.1.2",
    "torch_rechub": "torch-rechub==0.9.0",
    "torchgan": "torchgan==0.1.0",
    "ultralytics": "ultralytics==8.4.190",
    "vit_pytorch": "vit-pytorch==1.26.11",
    "x_transformers": "x-transformers==2.31.10",
}
HELPERS = {"einops": "einops==0.8.2"}  # called in `forward`, so a stand-in will not do

_CLASS = re.compile(r"^class (\w+)\(.+?(?=^[^\s)]|\Z)", re.MULTILINE | re.DOTALL)
_PROCESSES = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")


def fetch(folder):
    if missing := [pin for name, pin in (PACKAGES | HELPERS).items() if not (folder / name).exists()]:
        options = ["--no-deps", "--no-compile", "--only-binary=:all:", "--ignore-requires-python", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *missing], check=True)


def lot(*parts):
    """A number in [0, 1) that depends only on its arguments, so that a sample is the same on any machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6]) / 2**48


def classes(folder):
    """For each package, "module:Class" for its classes with a `forward`. Copies of a class count once."""
    found, seen = {}, set()
    for package in PACKAGES:
        for file in sorted((folder / package).rglob("*.py")):
            module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            for match in _CLASS.finditer(file.read_text(errors="replace")):
                if (
                    "def forward(self" in (text := "".join(match[0].split()).replace("def", "def "))
                    and text not in seen
                ):
                    seen.add(text)
                    found.setdefault(package, []).append(f"{module}:{match[1]}")
    return found


class _Anything(type):
    """Whatever is imported from a missing package. It serves as a base class, a decorator or an annotation."""

    def __getattr__(cls, name):
        if name.startswith("_") or "_stands_in" not in vars(cls):
            raise AttributeError(name)
        return anything()

    def __call__(cls, *args, **kwargs):
        if "_stands_in" not in vars(cls):
            return super().__call__(*args, **kwargs)
        Absent.uses += 1
        return args[0] if len(args) == 1 and isinstance(args[0], type | types.FunctionType) else anything()

    def __getitem__(cls, key):
        return cls

    def __iter__(cls):
        return iter(())


def anything():
    return _Anything("Anything", (), {"_stands_in": True})


class Absent(types.ModuleType):
    uses = 0  # a `forward` that calls a stand-in is not the code that its authors wrote
    __version__ = "99.0"
    __all__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything()


class _Forgiving(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        with contextlib.suppress(Exception, SystemExit):  # what it has defined so far may be enough
            super().exec_module(module)


class _Finder:
    def __init__(self, folder):
        self.folder = str(folder)

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and name.partition(".")[0] in PACKAGES:
            if (spec.origin or "").endswith(".py"):
                spec.loader = _Forgiving(name, spec.origin)
            return spec
        others = (finder for finder in sys.meta_path if finder is not self)
        if spec is not None or not self._is_asked_by_corpus() or any(f.find_spec(name, path) for f in others):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def _is_asked_by_corpus(self):
        """Installed libraries must still find that their optional dependencies are missing."""
        frame = sys._getframe(2)
        while frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
            if frame.f_code.co_name == "_handle_fromlist":
                return False
            frame = frame.f_back
        return frame.f_code.co_filename.startswith(self.folder)

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def open_to_imports(folder):
    """Make the corpus importable in this process, which from now on can reach no network."""
    folder = str(folder)

    def refuse(event, args):
        if event.startswith("socket.") and event != "socket.gethostname":
            raise RuntimeError("the sweep uses no network")  # after an OSError, libraries wait and try again
        if event in _PROCESSES and any(file.startswith(folder) for file in _files_on_stack()):
            raise RuntimeError("the sweep's modules start no processes")

    sys.addaudithook(refuse)
    sys.path.append(folder)
    sys.meta_path.insert(0, _Finder(folder))


def _files_on_stack():
    """From the innermost frame out to the compiler's, which does start processes."""
    frame, ours = sys._getframe(), str(Path(__file__).parents[3] / "compiler")
    while frame is not None and not frame.f_code.co_filename.startswith(ours):
        yield frame.f_code.co_filename
        frame = frame.f_back


def load(name):
    module, _, kind = name.partition(":")
    return getattr(importlib.import_module(module), kind)
