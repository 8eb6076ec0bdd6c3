// Library calls that the stable shim cannot make: it has no form for a Scalar, or for a number in a tensor's place.
// This file takes seconds to build, because it needs torch's C++ headers. It is the same for every model.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace host {
namespace {

c10::Scalar scalar(const Argument& argument) {
  if (argument.kind == Argument::REAL) return argument.real;
  if (argument.kind == Argument::COMPLEX) return c10::complex<double>(argument.real, argument.imaginary);
  return argument.kind == Argument::FLAG ? c10::Scalar(argument.integer != 0) : c10::Scalar(argument.integer);
}

c10::IValue boxed(const Argument& argument, const c10::TypePtr& type) {
  switch (argument.kind) {
    case Argument::NONE:
      return {};
    case Argument::SOME:
      return boxed(*argument.items(), type->containedType(0));
    case Argument::LIST: {
      c10::impl::GenericList items(type->containedType(0));
      for (i64 i = 0; i < argument.integer; ++i) items.push_back(boxed(argument.items()[i], type->containedType(0)));
      return items;
    }
    case Argument::TENSOR:
      return *reinterpret_cast<at::Tensor*>(argument.tensor());
    case Argument::TEXT:
      return std::string(static_cast<const char*>(argument.pointer), argument.integer);
    case Argument::CPU:
      return c10::Device(c10::kCPU);
    default:
      if (type->kind() != c10::TypeKind::TensorType) return scalar(argument);
      return at::native::wrapped_scalar_tensor(scalar(argument));
  }
}

}  // namespace

const char* call_boxed(const Call& call) {
  thread_local std::string message;
  try {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(call.name, call.overload);
    torch::jit::Stack stack;
    for (const Argument& argument : call.arguments) {
      stack.push_back(boxed(argument, op.schema().arguments()[stack.size()].type()));
    }
    op.callBoxed(&stack);
    for (const Result& result : call.results) {
      const c10::IValue& returned = stack.at(result.position);
      const c10::IValue value = returned.isList() ? returned.toList().get(result.item) : returned;
      *result.place = reinterpret_cast<Tensor>(new at::Tensor(value.toTensor()));
    }
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace host
