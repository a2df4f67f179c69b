// Launches CUDA kernels. The driver's functions arrive as addresses, so the extension does not link CUDA.
#include <cstring>

#include "calls.h"
#include "launch.h"

namespace {

// CUlaunchAttribute.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

// Programmatic dependent launch: the kernel starts while the one before it drains, and waits inside.
constexpr LaunchAttribute kOverlapping{6, {1}};

// CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Packed by backends/cuda/launch.py.
struct CudaKernel {
  int (*launch)(const LaunchConfig*, void* function, void** parameters, void** extra);
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*get_device)(int*);
  void* primary_context;
  void* in_primary_context;  // the kernel, as a CUfunction
  void* in_any_context;      // as a CUkernel, which the driver must look up at each launch
  int device;
  LaunchConfig config;

  // Torch's own work goes to the current context if that is on our device, as a green context is. Ours must follow
  // it there, since the default stream of another context would not wait for it.
  int launch_where_torch_does(const LaunchConfig& filled, void** parameters) const {
    void* current = nullptr;
    get_context(&current);
    if (current == primary_context) return launch(&filled, in_primary_context, parameters, nullptr);
    int current_device;
    if (current && !get_device(&current_device) && current_device == device) {
      return launch(&filled, in_any_context, parameters, nullptr);
    }
    set_context(primary_context);
    const int error = launch(&filled, in_primary_context, parameters, nullptr);
    set_context(current);
    return error;
  }
};

struct CudaBinding : Binding {
  CudaKernel kernel;
  Owned stream_getter;  // a Python function
  Thunk current_stream;

  bool run(void* filled) const override {
    const Owned stream(current_stream());
    if (!stream) return false;
    LaunchConfig config = kernel.config;
    config.stream = PyLong_AsVoidPtr(stream.get());
    config.attributes = &kOverlapping;  // if `attribute_count` says so
    void* parameters[] = {filled};

    PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
    const int error = kernel.launch_where_torch_does(config, parameters);
    PyEval_RestoreThread(state);

    if (error) PyErr_Format(PyExc_RuntimeError, "hf_fastnorm: a kernel launch failed with CUDA driver error %d", error);
    return !error;
  }
};

}  // namespace

// bind_cuda(kernel, arguments, pointers, current_stream) -> launch
PyObject* bind_cuda(PyObject*, PyObject* parameters) {
  PyObject *kernel, *arguments, *pointers, *current_stream;
  if (!PyArg_ParseTuple(parameters, "SSSO", &kernel, &arguments, &pointers, &current_stream)) return nullptr;
  if (PyBytes_Size(kernel) != sizeof(CudaKernel)) return out_of_date();
  auto binding = std::make_unique<CudaBinding>();
  std::memcpy(&binding->kernel, PyBytes_AsString(kernel), sizeof(CudaKernel));
  binding->stream_getter.reset(Py_NewRef(current_stream));
  binding->current_stream = Thunk(current_stream);
  return make_launch(std::move(binding), arguments, pointers);
}
