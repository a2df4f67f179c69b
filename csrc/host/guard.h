// Runs a guard's steps. hf_fastnorm/trace/guard.py says what they mean.
#pragma once

#include "owned.h"

// compile_guard(steps, argument_count, keywords, operand_slots, MISSING) -> operands(function, args, kwargs)
PyObject* compile_guard(PyObject*, PyObject* parameters);

// remembering(operands, fleeting) -> operands, for one module's calls (guard_memory.cpp)
PyObject* remembering(PyObject*, PyObject* parameters);
