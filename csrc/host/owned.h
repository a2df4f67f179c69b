// What all of the extension's functions need of Python: references, errors, and a way to be called.
#pragma once

#include <Python.h>

#include <memory>
#include <new>

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
// A reference to a Python object that is given up at the end of its scope.
using Owned = std::unique_ptr<PyObject, Release>;

inline PyObject* tuple_of(PyObject* const* items, Py_ssize_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (Py_ssize_t index = 0; tuple && index < count; ++index) PyTuple_SetItem(tuple, index, Py_NewRef(items[index]));
  return tuple;
}

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

inline PyMethodDef fast_method(const char* name, FastFunction function) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

// `Function`, but out of memory it raises in Python. A C++ exception that reached the interpreter would abort it.
template <auto Function, class... Parameters>
PyObject* catching(Parameters... parameters) {
  try {
    return Function(parameters...);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

inline PyObject* out_of_date() {
  return PyErr_Format(PyExc_TypeError, "hf_fastnorm's compiled extension does not match its Python code: reinstall it");
}

// Says "not this way", since the original code will meet any error for itself. But what a signal handler has raised
// would not come again, so that stays set, and this gives null.
inline PyObject* none_unless_interrupted() {
  if (!PyErr_Occurred()) Py_RETURN_NONE;
  PyObject *raw_type, *raw_error, *raw_traceback;
  PyErr_Fetch(&raw_type, &raw_error, &raw_traceback);
  PyErr_NormalizeException(&raw_type, &raw_error, &raw_traceback);
  const Owned type(raw_type), error(raw_error), traceback(raw_traceback);
  if (!traceback && PyErr_GivenExceptionMatches(type.get(), PyExc_Exception)) Py_RETURN_NONE;  // no Python code ran
  if (traceback) PyException_SetTraceback(error.get(), traceback.get());
  const Owned errors(PyImport_ImportModule("hf_fastnorm.errors"));
  return errors ? PyObject_CallMethod(errors.get(), "raise_if_foreign", "O", error.get()) : nullptr;
}
