/* Runs a model that compiler.export wrote, with no Python. It takes a model with one float32 input.
 *
 *     cc run_exported.c -o run_exported -I$CE_INCLUDE -L$TORCH/lib -Wl,-rpath,$TORCH/lib -ltorch_cpu -ldl
 *     ./run_exported ./model.so 4 3 224 224 < input.f32 > outputs.bin
 *
 * The numbers are the input's shape. Its elements are read from standard input, row-major, and the elements of each
 * output are written to standard output in the same way. docs/export.md says where the two folders are.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exported_model.h"

typedef struct AtenTensorOpaque* Tensor;

/* From libtorch's C shim. C++ programs can include <torch/csrc/inductor/aoti_torch/c/shim.h> for these. */
int32_t aoti_torch_dtype_float32(void);
int32_t aoti_torch_device_type_cpu(void);
size_t aoti_torch_dtype_element_size(int32_t dtype);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                 int32_t device, int32_t index, Tensor* made);
int32_t aoti_torch_copy_(Tensor to, Tensor from, int32_t non_blocking);
int32_t aoti_torch_get_data_ptr(Tensor tensor, void** data);
int32_t aoti_torch_get_dim(Tensor tensor, int64_t* rank);
int32_t aoti_torch_get_sizes(Tensor tensor, int64_t** sizes);
int32_t aoti_torch_get_dtype(Tensor tensor, int32_t* dtype);
int32_t aoti_torch_delete_tensor_object(Tensor tensor);

static void require(int holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "run_exported: %s\n", message);
  exit(1);
}

static void* open_library(const char* path) {
  char mark[sizeof CE_FILE_MARK - 1];
  FILE* file = fopen(path, "rb");
  require(file != NULL, "cannot read the model");
  int whole = !fseek(file, -(long)sizeof mark, SEEK_END) && fread(mark, sizeof mark, 1, file);
  fclose(file);
  require(whole && !memcmp(mark, CE_FILE_MARK, sizeof mark), "the file is truncated, or is not an exported model");
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) require(0, dlerror());
  return library;
}

/* A new row-major tensor. Gives the address and the number of its elements too. */
static Tensor new_tensor(int64_t rank, const int64_t* sizes, int32_t dtype, void** data, size_t* count) {
  int64_t strides[rank + 1];
  Tensor tensor;
  *count = 1;
  for (int64_t dim = rank; dim-- > 0; *count *= sizes[dim]) strides[dim] = *count;
  require(!aoti_torch_empty_strided(rank, sizes, strides, dtype, aoti_torch_device_type_cpu(), -1, &tensor),
          "cannot allocate a tensor");
  aoti_torch_get_data_ptr(tensor, data);
  return tensor;
}

/* An output has the strides that eager would give it, so it is copied to row-major order first. */
static void write_output(const char* name, Tensor output) {
  int64_t rank, *sizes;
  int32_t dtype;
  void* data;
  size_t count;
  aoti_torch_get_dim(output, &rank);
  aoti_torch_get_sizes(output, &sizes);
  aoti_torch_get_dtype(output, &dtype);
  Tensor dense = new_tensor(rank, sizes, dtype, &data, &count);
  aoti_torch_copy_(dense, output, 0);
  require(fwrite(data, aoti_torch_dtype_element_size(dtype), count, stdout) == count, "cannot write the output");
  fprintf(stderr, "%s: %zu elements\n", name, count);
  aoti_torch_delete_tensor_object(dense);
}

#define FIND(library, name) ((__typeof__(&name))dlsym(library, #name))

int main(int argc, char** argv) {
  require(argc >= 2, "usage: run_exported ./MODEL.so SIZE... < INPUT > OUTPUTS");
  void* library = open_library(argv[1]);
  const char* (*last_error)(void) = FIND(library, ce_last_error);
  ce_model* model;
  if (FIND(library, ce_open)(argv[1], &model)) require(0, last_error());

  int64_t rank = argc - 2, sizes[argc];
  for (int64_t dim = 0; dim < rank; ++dim) sizes[dim] = atoll(argv[dim + 2]);
  void* data;
  size_t count;
  Tensor input = new_tensor(rank, sizes, aoti_torch_dtype_float32(), &data, &count);
  require(fread(data, sizeof(float), count, stdin) == count, "the input has too few elements");

  size_t output_count = FIND(library, ce_output_count)();
  Tensor outputs[output_count + 1];
  if (FIND(library, ce_run)(model, &input, 1, outputs, output_count)) require(0, last_error());
  for (size_t i = 0; i < output_count; ++i) {
    write_output(FIND(library, ce_output_name)(i), outputs[i]);
    aoti_torch_delete_tensor_object(outputs[i]);
  }
  aoti_torch_delete_tensor_object(input);
  FIND(library, ce_close)(model);
  return 0;
}
