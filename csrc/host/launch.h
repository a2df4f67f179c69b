// Starts kernels with less overhead than Python can. Tensors are only ever asked for their `data_ptr()`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "owned.h"

// `Pointer` in backends/interface.py.
struct Pointer {
  std::int64_t tensor, position, offset, mask;
};

// A kernel with arguments that lack only the tensors' addresses, which each call brings.
struct Binding {
  static constexpr std::size_t kMostBytes = 4096;

  std::string arguments;
  std::vector<Pointer> pointers;

  virtual ~Binding() = default;
  // Takes a copy of `arguments` with the addresses in it. Returns false with a Python error set.
  virtual bool run(void* filled) const = 0;
};

// The Python function launch(*tensors), as `Launch` in backends/interface.py. `arguments` and `pointers` are bytes.
PyObject* make_launch(std::unique_ptr<Binding> binding, PyObject* arguments, PyObject* pointers);

PyObject* bind_cpu(PyObject*, PyObject* parameters);    // cpu_launch.cpp
PyObject* bind_cuda(PyObject*, PyObject* parameters);   // cuda_launch.cpp
PyObject* cpu_loops(PyObject*, PyObject* parameters);   // cpu_launch.cpp
PyObject* bind_graph(PyObject*, PyObject* parameters);  // graph_launch.cpp

// product_launch.cpp
PyObject* product_loop(PyObject*, PyObject* parameters);
PyObject* multiply(PyObject*, PyObject* const* arguments, Py_ssize_t count);
PyObject* repeat_pages(PyObject*, PyObject* parameters);
