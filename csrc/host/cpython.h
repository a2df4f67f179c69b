// What makes guards faster, but is outside the limited API that lets one build serve all versions of Python.
// It is looked up at run time, and a guard does without what is missing.
#pragma once

#include <cstdint>

#include "owned.h"

// A number that goes up whenever this dict changes, so that a guard need not search a class's at each call.
// It lasts as long as the dict does. Null if this Python cannot tell.
const std::uint64_t* changes_of(PyObject* dict);

// Whether `changes_of` gives one number for all dicts, which also goes up when one of them is freed.
bool counts_all_dicts_as_one();

// Borrows a part of a Python function. It gives null for None.
using FunctionPart = PyObject* (*)(PyObject*);

// The getter that does what this descriptor does, or null. A descriptor also runs any audit hooks, which took
// 0.3 µs a read on a machine that had one.
FunctionPart function_part(PyObject* descriptor);
