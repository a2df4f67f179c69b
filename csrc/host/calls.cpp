#include "calls.h"

namespace {

// Null, with no error set, if there is none.
Owned attribute(PyObject* owner, const char* name) {
  Owned found(owner ? PyObject_GetAttrString(owner, name) : nullptr);
  PyErr_Clear();
  return found;
}

bool is_partial(PyObject* callable) {
  static PyObject* partial = nullptr;
  if (!partial) partial = attribute(Owned(PyImport_ImportModule("functools")).get(), "partial").release();
  return reinterpret_cast<PyObject*>(Py_TYPE(callable)) == partial;
}

}  // namespace

Thunk::Thunk(PyObject* callable) : callable_(callable) {
  if (!is_partial(callable)) return;
  const Owned function = attribute(callable, "func"), arguments = attribute(callable, "args");
  const Owned keywords = attribute(callable, "keywords");
  if (!function || !arguments || !keywords || !PyCFunction_Check(function.get()) || PyDict_Size(keywords.get())) return;
  const int flags = PyCFunction_GetFlags(function.get());
  if (flags == METH_VARARGS) {
    argument_ = arguments.get();
  } else if (flags == METH_O && PyTuple_Size(arguments.get()) == 1) {
    argument_ = PyTuple_GetItem(arguments.get(), 0);
  } else {
    return;
  }
  code_ = PyCFunction_GetFunction(function.get());
  self_ = PyCFunction_GetSelf(function.get());
}

PyObject* data_ptr(PyObject* tensor) {
  // Torch's own method and the class that defines it, as the first tensor shows them.
  static PyCFunction code = nullptr;
  static PyTypeObject* base = nullptr;
  if (code && PyObject_TypeCheck(tensor, base)) return code(tensor, nullptr);

  const Owned method(PyObject_GetAttrString(tensor, "data_ptr"));
  if (!method) return nullptr;
  if (!code && PyCFunction_Check(method.get()) && PyCFunction_GetFlags(method.get()) == METH_NOARGS) {
    const Owned descriptor = attribute(reinterpret_cast<PyObject*>(Py_TYPE(tensor)), "data_ptr");
    Owned owner = attribute(descriptor.get(), "__objclass__");
    if (owner && PyType_Check(owner.get()) && PyCFunction_GetSelf(method.get()) == tensor) {
      base = reinterpret_cast<PyTypeObject*>(owner.release());
      code = PyCFunction_GetFunction(method.get());
    }
  }
  return PyObject_CallNoArgs(method.get());
}
