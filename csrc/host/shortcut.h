// The steps of a repeated call, which in Python take the host several times as long. No function has state.
#pragma once

#include "owned.h"

// allocate_and_launch(allocators, launch, tensors): as in backends/plan.py.
PyObject* allocate_and_launch(PyObject*, PyObject* const* arguments, Py_ssize_t count);

// without_exceptions(check): the same function of torch's, but it says False where it would throw a C++ exception.
PyObject* without_exceptions(PyObject*, PyObject* check);

// take_shortcut(shortcuts, module, inputs, calls): see patching/shortcut.py.
PyObject* take_shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count);
