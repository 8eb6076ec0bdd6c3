// Runs the steps of an entry's guards. native.py describes the code, and writes it.
// It uses a few names of CPython's and libtorch's stable interfaces, so no header is needed.
typedef long long i64;
struct Object { int references, more; Object* type; };  // a negative count marks an immortal object

extern "C" {
extern Object PyDict_Type, PyUnicode_Type, PyLong_Type, _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
void Py_DecRef(Object*);
char* PyBytes_AsString(Object*);
char* PyByteArray_AsString(Object*);
Object* PyTuple_New(long);
Object* PyTuple_GetItem(Object*, long);
int PyTuple_SetItem(Object*, long, Object*);
Object* PyDict_GetItemWithError(Object*, Object*);
int PyDict_Contains(Object*, Object*);
int PySequence_Contains(Object*, Object*);
Object* PyObject_GetItem(Object*, Object*);
Object* PyObject_GetAttr(Object*, Object*);
Object* PyObject_Vectorcall(Object*, Object* const*, unsigned long, Object*);
Object* PyObject_RichCompare(Object*, Object*, int);
int PyObject_IsTrue(Object*);
Object* PyErr_Occurred();
Object* PyErr_NoMemory();
void* malloc(unsigned long);
void free(void*);
}

namespace {

enum Op { END, ITEM, ATTRIBUTE, CALL, TYPE, SAME, DIFFERENT, EQUAL, TRUE, FALSE, HAS, LACKS, TENSOR };

// As in bridge/tensor_fields.py.
struct TensorFields {
  i64 handle_offset, keys_offset, ignored_keys;
  int (*get_dtype)(void*, int*), (*get_dim)(void*, i64*);
  int (*get_sizes)(void*, const i64**), (*get_strides)(void*, const i64**);
};

struct Header {
  TensorFields fields;
  i64 constant_count, variable_count;
};

// The sizes and the strides follow. A negative rank leaves the geometry to other guards.
struct Facts {
  i64 keys, dtype, rank;
};

bool matches(const TensorFields& fields, Object* tensor, const Facts& facts) {
  char** const handle = (char**)((char*)tensor + fields.handle_offset);
  int dtype;
  if ((*(i64*)(*handle + fields.keys_offset) | fields.ignored_keys) != facts.keys) return false;
  if (fields.get_dtype(handle, &dtype) || dtype != facts.dtype) return false;
  if (facts.rank < 0) return true;
  i64 rank;
  const i64 *sizes, *strides, *const expected = (const i64*)(&facts + 1);
  if (fields.get_dim(handle, &rank) || rank != facts.rank) return false;
  if (fields.get_sizes(handle, &sizes) || fields.get_strides(handle, &strides)) return false;
  for (i64 dim = 0; dim < rank; ++dim)
    if (sizes[dim] != expected[dim] || strides[dim] != expected[rank + dim]) return false;
  return true;
}

Object* held(Object* x) { return x->references += x->references >= 0, x; }
void release(Object* x) { x->references > 1 ? void(--x->references) : Py_DecRef(x); }

// These give 1, 0, or -1 with an exception set.
int truth(Object* x) { return x == &_Py_TrueStruct ? 1 : x == &_Py_FalseStruct ? 0 : PyObject_IsTrue(x); }
int contains(Object* a, Object* b) { return (a->type == &PyDict_Type ? PyDict_Contains : PySequence_Contains)(a, b); }
int equal(Object* a, Object* b) {
  if (a == b && (a->type == &PyLong_Type || a->type == &PyUnicode_Type)) return 1;
  Object* const result = PyObject_RichCompare(a, b, 2);
  const int is_true = result ? truth(result) : -1;
  Py_DecRef(result);
  return is_true;
}

Object* item(Object* owner, Object* key) {
  if (owner->type != &PyDict_Type) return PyObject_GetItem(owner, key);
  Object* const found = PyDict_GetItemWithError(owner, key);
  return found ? held(found) : nullptr;
}

// Where a read found its value the last time, and what that value pointed to. A model's run empties the caches, and
// each step would then wait for memory. So these are fetched some reads ahead. They may be stale: nothing reads them.
struct Hint { const char *value, *inside; };
constexpr int reads_ahead = 8;  // as in native.py
constexpr int dict_keys_offset = 32, dict_values_offset = 40;

void fetch_ahead(Hint* hint, Object* read) {
  const Hint later = hint[reads_ahead];
  __builtin_prefetch(later.value), __builtin_prefetch(later.value + 47);
  if (later.inside)
    for (int line = 0; line < 6; ++line) __builtin_prefetch(later.inside + 64 * line);
  *hint = {(const char*)read, nullptr};
  if (read->type != &PyDict_Type) return;
  const char* const values = *(char**)((char*)read + dict_values_offset);  // apart, where objects share their keys
  hint->inside = values ? values : *(char**)((char*)read + dict_keys_offset);
}

// Each read puts a new reference in `*next`. Gives the code after END, or null at the first step that fails.
const int* run(const TensorFields& fields, const int* code, Object* const* values, Object**& next, Hint* hint) {
  for (Object** const first = next;; code += 3) {
    Object *const a = values[code[1]], *const b = values[code[2]], *read = nullptr;
    switch (code[0]) {
      case END: return code + 3;
      case TYPE: if (a->type == b) continue; break;
      case SAME: if (a == b) continue; break;
      case DIFFERENT: if (a != b) continue; break;
      case EQUAL: if (equal(a, b) == 1) continue; break;
      case TRUE: if (truth(a) == 1) continue; break;
      case FALSE: if (truth(a) == 0) continue; break;
      case HAS: if (contains(a, b) == 1) continue; break;
      case LACKS: if (contains(a, b) == 0) continue; break;
      case TENSOR:
        if (next != first && next[-1] == a) hint[-1].inside = *(char**)((char*)a + fields.handle_offset);
        if (matches(fields, a, *(const Facts*)PyBytes_AsString(b))) continue;
        break;
      case ITEM: read = item(a, b); break;
      case ATTRIBUTE: read = PyObject_GetAttr(a, b); break;
      case CALL: {
        const int count = code[3];
        Object* arguments[count + 1];
        for (int i = 0; i < count; ++i) arguments[i] = values[code[4 + i]];
        read = PyObject_Vectorcall(a, arguments, count, nullptr);
        code += 1 + count;
      }
    }
    if (!read) return nullptr;
    *next++ = read;
    fetch_ahead(hint++, read);
  }
}

// `self` is a tuple that starts with the program's bytes and its hints, and keeps its constants alive.
Object* check(Object* self, Object* const* roots, long root_count) {
  const Header& program = *(const Header*)PyBytes_AsString(PyTuple_GetItem(self, 0));
  const i64 count = program.constant_count + root_count + program.variable_count;
  Object** const values = (Object**)malloc(sizeof(Object*) * count);
  if (!values) return PyErr_NoMemory();
  Object* const* const constants = (Object* const*)(&program + 1);
  __builtin_memcpy(values, constants, sizeof(Object*) * program.constant_count);
  __builtin_memcpy(values + program.constant_count, roots, sizeof(Object*) * root_count);
  Object **const first = values + program.constant_count + root_count, **next = first;
  Object* result = nullptr;
  Hint* const hints = (Hint*)PyByteArray_AsString(PyTuple_GetItem(self, 1));
  if (const int* wanted = run(program.fields, (const int*)(constants + program.constant_count), values, next, hints)) {
    result = PyTuple_New(wanted[0]);
    for (int i = 0; result && i < wanted[0]; ++i) PyTuple_SetItem(result, i, held(values[wanted[1 + i]]));
  } else if (!PyErr_Occurred()) {
    result = held(&_Py_NoneStruct);
  }
  while (next != first) release(*--next);
  free(values);
  return result;
}

}  // namespace

// A PyMethodDef with METH_FASTCALL.
struct Method { const char* name; void* function; int flags; const char* doc; };
extern "C" { Method check_method = {"check", (void*)check, 0x80, nullptr}; }
