#include "launch.h"

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

#include "../cpu/threads.h"

namespace {

PyObject* data_ptr_name;

// Arguments that lack only their pointers, which each call brings.
struct Binding {
  Arguments arguments;
  std::string slots;            // the slot of each tensor of a call
  std::string alignment_masks;  // address bits that must be clear, for each tensor
  Owned ask;                    // gives the thread count or the stream at each call

  virtual ~Binding() = default;
  virtual bool run(Arguments& filled) const = 0;
};

struct CpuBinding : Binding {
  Options options;

  bool run(Arguments& filled) const override {
    const Job job{options, filled};
    bool done;
    if (useful_threads(job) == 1) {
      done = run_job(job, 1);
    } else {
      const Owned answer(PyObject_CallNoArgs(ask.get()));
      if (!answer) return false;
      const int threads = static_cast<int>(PyLong_AsLong(answer.get()));
      PyThreadState* state = PyEval_SaveThread();
      done = run_job(job, threads);
      PyEval_RestoreThread(state);
    }
    if (!done) PyErr_NoMemory();
    return done;
  }
};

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

// Packed by backends/cuda_launch.py.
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

  bool run(Arguments& filled) const override {
    const Owned stream(PyObject_CallNoArgs(ask.get()));
    if (!stream) return false;
    LaunchConfig config = kernel.config;
    config.stream = PyLong_AsVoidPtr(stream.get());
    config.attributes = &kOverlapping;  // if `attribute_count` says so
    void* parameters[] = {&filled};

    PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
    const int error = kernel.launch_where_torch_does(config, parameters);
    PyEval_RestoreThread(state);

    if (error) PyErr_Format(PyExc_RuntimeError, "hf_fastnorm: a kernel launch failed with CUDA driver error %d", error);
    return !error;
  }
};

Binding* binding_in(PyObject* capsule) { return static_cast<Binding*>(PyCapsule_GetPointer(capsule, nullptr)); }

// launch(*tensors) -> False, with nothing run, if an address is misaligned.
PyObject* launch(PyObject* capsule, PyObject* const* tensors, Py_ssize_t count) {
  const Binding& binding = *binding_in(capsule);
  if (static_cast<std::size_t>(count) != binding.slots.size()) {
    return PyErr_Format(PyExc_TypeError, "expected %zu tensors, got %zd", binding.slots.size(), count);
  }
  Arguments arguments = binding.arguments;  // a copy, so that threads can share the binding
  for (Py_ssize_t index = 0; index < count; ++index) {
    const Owned address(PyObject_CallMethodNoArgs(tensors[index], data_ptr_name));
    if (!address) return nullptr;
    char* data = static_cast<char*>(PyLong_AsVoidPtr(address.get()));
    if (!data && PyErr_Occurred()) return nullptr;
    if (!data || reinterpret_cast<std::uintptr_t>(data) & binding.alignment_masks[index]) Py_RETURN_FALSE;
    arguments.data[static_cast<int>(binding.slots[index])] = data;
  }
  if (!binding.run(arguments)) return nullptr;
  Py_RETURN_TRUE;
}

PyMethodDef launch_method = fast_method("launch", launch);

template <class Struct>
bool unpack(PyObject* bytes, Struct& into) {
  if (PyBytes_GET_SIZE(bytes) != sizeof(Struct)) {
    out_of_date();
    return false;
  }
  std::memcpy(&into, PyBytes_AS_STRING(bytes), sizeof(Struct));
  return true;
}

template <class Concrete, auto Details>
PyObject* bind(PyObject* parameters) {
  if (!data_ptr_name && !(data_ptr_name = PyUnicode_InternFromString("data_ptr"))) return nullptr;
  PyObject *details, *arguments, *slots, *masks, *ask;
  if (!PyArg_ParseTuple(parameters, "SSSSO", &details, &arguments, &slots, &masks, &ask)) return nullptr;
  auto binding = std::make_unique<Concrete>();
  if (!unpack(details, (*binding).*Details) || !unpack(arguments, binding->arguments)) return nullptr;
  binding->slots.assign(PyBytes_AS_STRING(slots), PyBytes_GET_SIZE(slots));
  binding->alignment_masks.assign(PyBytes_AS_STRING(masks), PyBytes_GET_SIZE(masks));
  binding->ask.reset(Py_NewRef(ask));

  const Owned capsule(
      PyCapsule_New(static_cast<Binding*>(binding.get()), nullptr, [](PyObject* self) { delete binding_in(self); }));
  if (!capsule) return nullptr;
  binding.release();
  return PyCFunction_New(&launch_method, capsule.get());
}

}  // namespace

PyObject* bind_cpu(PyObject*, PyObject* parameters) { return bind<CpuBinding, &CpuBinding::options>(parameters); }

PyObject* bind_cuda(PyObject*, PyObject* parameters) { return bind<CudaBinding, &CudaBinding::kernel>(parameters); }
