// Serves a call that is just like a recent one. Eager decoding waits for the host, so each microsecond here shows.
#pragma once

#include "owned.h"

// As their namesakes in runtime/inline_cache.py.
PyObject* call_cached(PyObject*, PyObject* const* arguments, Py_ssize_t count);
PyObject* bind_run(PyObject*, PyObject* parameters);

// without_exceptions(check) -> check, giving False where it would throw a C++ exception.
PyObject* without_exceptions(PyObject*, PyObject* check);
