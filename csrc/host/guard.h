// Runs a guard's steps. hf_fastnorm/runtime/guard.py says what they mean.
#pragma once

#include "owned.h"

// compile_guard(steps, argument_count, keywords, operand_slots, MISSING) -> operands(function, args, kwargs)
PyObject* compile_guard(PyObject*, PyObject* parameters);

// As calling `compiled`, which `compile_guard` returned, for a call without keywords: `given` holds the function and
// its arguments. Gives the tuple `first` followed by the operands, or None, or null after an interrupt.
Owned guarded_operands(PyObject* compiled, PyObject* const* given, Py_ssize_t count, PyObject* first);
