// Counts changes to the dicts of classes and Python modules, so that a guard need not search them at each call.
#pragma once

#include <cstdint>

#include "owned.h"

// Goes up before any watched dict changes. It starts at 1.
extern std::uint64_t dict_changes;

// False if this Python cannot tell of changes: before 3.12, or with too many other watchers.
bool watch_dict(PyObject* dict);
