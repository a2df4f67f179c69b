// Calls that go straight to a function written in C. The limited API's own ways cost 20 to 40 ns more each, and a
// module's call makes a dozen.
#pragma once

#include "owned.h"

// function(*arguments)
inline PyObject* call(PyObject* function, PyObject* const* arguments, Py_ssize_t count) {
  if (PyCFunction_CheckExact(function)) {
    const int flags = PyCFunction_GetFlags(function);
    const PyCFunction code = PyCFunction_GetFunction(function);
    PyObject* self = PyCFunction_GetSelf(function);
    if (flags == METH_FASTCALL)
      return reinterpret_cast<FastFunction>(reinterpret_cast<void*>(code))(self, arguments, count);
    if (flags == METH_NOARGS && count == 0) return code(self, nullptr);
  }
  if (count == 0) return PyObject_CallNoArgs(function);
  const Owned packed(tuple_of(arguments, count));
  return packed ? PyObject_Call(function, packed.get(), nullptr) : nullptr;
}

// A callable that takes no arguments: mostly a `functools.partial` of a C function, which is taken apart once.
// It borrows from the callable, which its owner must keep.
class Thunk {
 public:
  Thunk() = default;
  explicit Thunk(PyObject* callable);

  PyObject* operator()() const { return code_ ? code_(self_, argument_) : PyObject_CallNoArgs(callable_); }

 private:
  PyObject *callable_ = nullptr, *self_ = nullptr, *argument_ = nullptr;
  PyCFunction code_ = nullptr;
};

// tensor.data_ptr()
PyObject* data_ptr(PyObject* tensor);
