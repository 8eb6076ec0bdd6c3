"""Calling generated C functions from Python in about 0.1 µs, where ctypes takes ten times as long.

The trampoline is a CPython function written against a few names of the stable ABI, so it needs no Python headers.
Beside it is the check that a host program makes of its tensors first.
"""

import ctypes
from collections.abc import Callable
from importlib import resources

from compiler.bridge.shim import address_of, thread_count_address
from compiler.bridge.tensor_fields import tensor_fields
from compiler.runtime import admission
from compiler.toolchain.extension import python_function

_LAUNCH = """
extern "C" {
long PyLong_AsLong(void*);
void* PyLong_AsVoidPtr(void*);
void* PyLong_FromLong(long);
long PyTuple_Size(void*);
void* PyTuple_GetItem(void*, long);
void* PyCFunction_GetSelf(void*);
void* PyErr_Occurred();
void* PyErr_NoMemory();
int PyErr_CheckSignals();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
void* malloc(unsigned long);
void free(void*);

// A new thread learns what torch.set_num_threads was given when it first asks torch.
int (*ask_thread_count)();

static bool run(void* function, const long* words) {
  void* thread = PyEval_SaveThread();
  if (ask_thread_count) ask_thread_count();
  const int failed = ((int (*)(const long*))function)(words);
  PyEval_RestoreThread(thread);
  if (failed) PyErr_NoMemory();
  return !failed;
}

static void* launch(void* address, void* const* arguments, long count) {
  long words[count + 1];
  for (long i = 0; i < count; ++i) words[i] = PyLong_AsLong(arguments[i]);
  void* const function = PyLong_AsVoidPtr(address);
  return !PyErr_Occurred() && run(function, words) ? PyLong_FromLong(0) : nullptr;
}

// Each of `launches` is a tuple: a `launch`, and its arguments. All are read first, while they are in the cache.
static void* in_turn(void*, void* const* launches, long count) {
  long size = 1;
  for (long i = 0; i < count; ++i) size += 1 + PyTuple_Size(launches[i]);
  long *const words = (long*)malloc(size * sizeof(long)), *end = words;
  if (!words) return PyErr_NoMemory();
  for (long i = 0; i < count; ++i) {
    const long length = *end++ = PyTuple_Size(launches[i]);
    *end++ = (long)PyLong_AsVoidPtr(PyCFunction_GetSelf(PyTuple_GetItem(launches[i], 0)));
    for (long word = 1; word < length; ++word) *end++ = PyLong_AsLong(PyTuple_GetItem(launches[i], word));
  }
  bool goes_on = !PyErr_Occurred();
  for (const long* at = words; goes_on && at < end; at += 1 + at[0])
    goes_on = run((void*)at[1], at + 2) && PyErr_CheckSignals() == 0;
  free(words);
  return goes_on ? PyLong_FromLong(0) : nullptr;
}

// A PyMethodDef with METH_FASTCALL.
struct Method { const char* name; void* function; int flags; const char* doc; };
Method launch_method = {"launch", (void*)launch, 0x80, nullptr};
Method in_turn_method = {"in_turn", (void*)in_turn, 0x80, nullptr};
}
"""
# libtorch's names are not global in the process, so sound.h gets pointers that are called the same.
_SHIM = {
    "aoti_torch_get_dim": "int32_t (*{})(Tensor, int64_t*)",
    "aoti_torch_get_sizes": "int32_t (*{})(Tensor, int64_t**)",
    "aoti_torch_get_strides": "int32_t (*{})(Tensor, int64_t**)",
    "aoti_torch_get_dtype": "int32_t (*{})(Tensor, int32_t*)",
    "aoti_torch_get_storage_offset": "int32_t (*{})(Tensor, int64_t*)",
    "aoti_torch_get_storage_size": "int32_t (*{})(Tensor, int64_t*)",
    "aoti_torch_get_data_ptr": "int32_t (*{})(Tensor, void**)",
    "aoti_torch_dtype_element_size": "unsigned long (*{})(int32_t)",
}
_SOUND = """
static void* sound(void* handle_offset, void* const* tensors, long count) {
  const long offset = PyLong_AsLong(handle_offset);
  long checked = 0;
  while (checked < count && host::is_sound((char*)tensors[checked] + offset)) ++checked;
  return PyLong_FromLong(checked == count);
}
extern "C" { Method sound_method = {"sound", (void*)sound, 0x80, nullptr}; }
"""
SOURCE = "\n".join(
    [
        _LAUNCH,
        "typedef long long int64_t; typedef int int32_t; typedef void* Tensor;",
        *(f"{declaration.format(f'ce_{name}')};\n#define {name} ce_{name}" for name, declaration in _SHIM.items()),
        resources.files("compiler.codegen.host").joinpath("include/sound.h").read_text(encoding="utf-8"),
        _SOUND,
    ]
)


class _Address(int):
    """Of a function. It keeps the function's library loaded."""

    library: ctypes.CDLL


def launcher(trampoline: ctypes.CDLL, library: ctypes.CDLL, function: str) -> Callable[..., int]:
    """A callable of ints for `int function(const int64_t* words)`. `trampoline` is `SOURCE`, built."""
    ctypes.c_void_p.in_dll(trampoline, "ask_thread_count").value = thread_count_address()
    address = _Address(ctypes.addressof(ctypes.c_char.in_dll(library, function)))
    address.library = library
    return python_function(trampoline, "launch_method", address)


def in_turn(trampoline: ctypes.CDLL) -> Callable[..., object]:
    """`host.in_turn`, for functions that `launcher` has made."""
    return python_function(trampoline, "in_turn_method", None)


def soundness_check(trampoline: ctypes.CDLL) -> Callable[..., object]:
    """`admission.sound`, ten times as quick where C can find a tensor's fields."""
    if (fields := tensor_fields()) is None:
        return admission.sound
    for name in _SHIM:
        ctypes.c_void_p.in_dll(trampoline, f"ce_{name}").value = address_of(name)
    return python_function(trampoline, "sound_method", fields.handle_offset)
