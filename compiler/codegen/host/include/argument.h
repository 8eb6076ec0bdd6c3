// The arguments and results of a library call, in a form that both ways of calling the dispatcher can read.
#include <stdint.h>

#include <initializer_list>

struct AtenTensorOpaque;

namespace host {

using i64 = int64_t;
using Tensor = AtenTensorOpaque*;

// Lists and optionals point at temporaries, so an Argument lasts only to the end of the expression that made it.
struct Argument {
  enum Kind { NONE, SOME, LIST, TENSOR, INTEGER, REAL, COMPLEX, FLAG, TEXT, CPU } kind;
  i64 integer;          // also the length of a list or a text
  const void* pointer;  // the tensor, the text, or the items
  double real, imaginary;

  const Argument* items() const { return static_cast<const Argument*>(pointer); }
  Tensor tensor() const { return static_cast<Tensor>(const_cast<void*>(pointer)); }
};

// The op's return value number `position`, or item `item` of it if it is a list, goes to `*place`.
struct Result {
  Tensor* place;
  int position, item;
};

struct Call {
  const char *name, *overload;
  std::initializer_list<Argument> arguments;
  const char* returns;  // a letter for each: T a tensor, ? an optional one, L a list of them, - a number
  std::initializer_list<Result> results;
};

// Gives null, or the reason why the call failed.
using Dispatch = const char* (*)(const Call&);

}  // namespace host
