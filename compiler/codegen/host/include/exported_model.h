/* The C interface of a library that `compiler.export` wrote. It needs libtorch, and no Python.
 *
 * A tensor is an AtenTensorHandle of libtorch's C shim. A function that returns int gives 0 on success; otherwise
 * ce_last_error() says what went wrong. These names and their meanings are the same in every release.
 */
#ifndef CE_EXPORTED_MODEL_H
#define CE_EXPORTED_MODEL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct AtenTensorOpaque;
typedef struct ce_model ce_model;

/* The last eight bytes of a whole file. Look for them before dlopen, which can crash on a file that was cut short. */
#define CE_FILE_MARK "CEXPORT\n"

enum {
  CE_OK = 0,
  CE_BAD_FILE = 1,      /* unreadable, damaged, or not the file that this code came from */
  CE_WRONG_MACHINE = 2, /* another version of libtorch, or a CPU without a feature that the kernels use */
  CE_BAD_ARGUMENT = 3,  /* the wrong count, dtype, device or shape */
  CE_BAD_DATA = 4,      /* an index out of range, or an integer division by zero */
  CE_LIBRARY_FAILED = 5,
  CE_OUT_OF_MEMORY = 6
};

/* Checks the file, libtorch and the CPU, and reads the weights. `path` is the library's file; NULL finds it. */
int ce_open(const char* path, ce_model** model);

/* The same on weights that the caller has read and checked. They are 64-byte aligned, and outlive the model. */
int ce_open_memory(void* weights, size_t size, ce_model** model);

/* Runs the model. The inputs are borrowed, and may have any strides. The outputs are new, and the caller frees
 * each with aoti_torch_delete_tensor_object. Threads may share a model unless it updates buffers of its own. */
int ce_run(ce_model* model, struct AtenTensorOpaque* const* inputs, size_t input_count,
           struct AtenTensorOpaque** outputs, size_t output_count);

void ce_close(ce_model* model);

/* The tensors among the arguments and results, depth first, with names such as "batch['image']". */
size_t ce_input_count(void);
size_t ce_output_count(void);
const char* ce_input_name(size_t index);
const char* ce_output_name(size_t index);

/* The message of this thread's last failure. */
const char* ce_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
