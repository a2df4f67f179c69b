// The steps of a repeated call, which in Python take the host several times as long. Neither function has state.
#pragma once

#include "owned.h"

// allocate_and_launch(allocators, launch, tensors): as in backends/plan.py.
PyObject* allocate_and_launch(PyObject*, PyObject* const* arguments, Py_ssize_t count);

// take_shortcut(shortcuts, module, inputs, calls): see patching/shortcut.py.
PyObject* take_shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count);
