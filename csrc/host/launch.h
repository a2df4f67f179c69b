// Runs the CPU kernels, and launches the CUDA ones with less overhead than Python can.
// Tensors are asked for `data_ptr()`; driver functions arrive as addresses.
#pragma once

#include "owned.h"

// bind_*(details, arguments, slots, alignment_masks, ask) -> launch
PyObject* bind_cpu(PyObject*, PyObject* parameters);
PyObject* bind_cuda(PyObject*, PyObject* parameters);
