// Runs matrix products on torch's threads, and lends their check a large weight that takes little memory.
#include <algorithm>
#include <cstring>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "../cpu/product.h"
#include "calls.h"
#include "launch.h"

namespace {

bool run_share(ProductLoop* loop, const Product& product, const ProductOperands& operands, Index share, Index shares) {
  struct alignas(64) CacheLine {
    float values[16];
  };
  thread_local std::vector<CacheLine> scratch;
  const Index panels = (product.outputs + kWidestPanel - 1) / kWidestPanel;
  const auto start = [&](Index share) { return std::min(panels * share / shares * kWidestPanel, product.outputs); };
  if (start(share) == start(share + 1)) return true;
  try {
    scratch.resize(std::max<std::size_t>(scratch.size(), scratch_size(product) / 16));
  } catch (const std::bad_alloc&) {
    return false;
  }
  return loop(product, operands, start(share), start(share + 1), scratch.data()->values);
}

bool run(ProductLoop* loop, const Product& product, const ProductOperands& operands, [[maybe_unused]] int threads) {
#if defined(_OPENMP)
  if (threads > 1) {
    bool done = true;
#pragma omp parallel num_threads(threads) reduction(&& : done)
    done = run_share(loop, product, operands, omp_get_thread_num(), omp_get_num_threads());
    return done;
  }
#endif
  return run_share(loop, product, operands, 0, 1);
}

}  // namespace

// product_loop(capability) gives the address of the loop for what torch.backends.cpu.get_cpu_capability() names, or 0.
// Without torch's threads ours would be the slower.
PyObject* product_loop(PyObject*, PyObject* parameters) {
  const char* capability;
  if (!PyArg_ParseTuple(parameters, "s", &capability)) return nullptr;
  ProductLoop* loop = nullptr;
#if defined(__x86_64__) && defined(_OPENMP)
  if (!std::strcmp(capability, "AVX2")) loop = avx2::multiply;
  if (!std::strcmp(capability, "AVX512")) loop = avx512::multiply;
#endif
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(loop));
}

// multiply(loop, product, threads, input, weight, bias, result) takes addresses, and says whether the result is whole.
PyObject* multiply(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 7 || !PyBytes_Check(arguments[1])) return out_of_date();
  if (static_cast<std::size_t>(PyBytes_Size(arguments[1])) <= sizeof(Product)) return out_of_date();
  const auto address = [&](int index) { return static_cast<char*>(PyLong_AsVoidPtr(arguments[index])); };
  ProductLoop* const loop = reinterpret_cast<ProductLoop*>(address(0));
  const Product& product = *reinterpret_cast<const Product*>(PyBytes_AsString(arguments[1]));
  const int threads = static_cast<int>(PyLong_AsLong(arguments[2]));
  const ProductOperands operands = {address(3), address(4), address(5), address(6)};
  if (PyErr_Occurred()) return nullptr;
  PyThreadState* state = PyEval_SaveThread();
  const bool done = run(loop, product, operands, threads);
  PyEval_RestoreThread(state);
  return PyBool_FromLong(done);
}

// repeat_pages(address, size, period) makes a mapping of the caller's show the same `period` bytes over and over.
PyObject* repeat_pages(PyObject*, PyObject* parameters) {
  Index address, size, period;
  if (!PyArg_ParseTuple(parameters, "LLL", &address, &size, &period)) return nullptr;
#if defined(__linux__)
  const int file = memfd_create("hf_fastnorm", MFD_CLOEXEC);
  bool done = file >= 0 && ftruncate(file, period) == 0;
  for (Index at = 0; done && at < size; at += period) {
    done = mmap(reinterpret_cast<void*>(address + at), std::min(period, size - at), PROT_READ | PROT_WRITE,
                MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED;
  }
  if (!done) PyErr_SetFromErrno(PyExc_OSError);
  if (file >= 0) close(file);
  return done ? Py_NewRef(Py_None) : nullptr;
#else
  return PyErr_Format(PyExc_OSError, "only Linux can repeat pages");
#endif
}
