// Runs programs on the CPU.
#include <cstring>

#include "../cpu/interpreter.h"
#include "launch.h"

namespace {

struct CpuBinding : Binding {
  std::vector<Job> jobs;
  bool wants_threads;
  Owned thread_count;  // torch.get_num_threads

  bool run(void* filled) const override {
    char* const* addresses = static_cast<char* const*>(filled);
    bool done;
    if (wants_threads) {
      const Owned answer(PyObject_CallNoArgs(thread_count.get()));
      if (!answer) return false;
      const int threads = static_cast<int>(PyLong_AsLong(answer.get()));
      PyThreadState* state = PyEval_SaveThread();
      done = run_jobs(jobs, addresses, threads);
      PyEval_RestoreThread(state);
    } else {
      done = run_jobs(jobs, addresses, 1);
    }
    if (!done) PyErr_NoMemory();
    return done;
  }
};

// Returns false unless `bytes` holds a whole number of items.
template <class Item>
bool unpack(PyObject* bytes, std::vector<Item>& items) {
  const std::size_t size = PyBytes_Size(bytes);
  if (size % sizeof(Item)) return false;
  items.resize(size / sizeof(Item));
  if (size) std::memcpy(items.data(), PyBytes_AsString(bytes), size);
  return true;
}

struct LoopsByText : Catalogue {
  Owned loops{PyDict_New()};

  void add(const char* text, Loop loop) override {
    if (!loops) return;
    const Owned address(PyLong_FromVoidPtr(reinterpret_cast<void*>(loop)));
    if (!address || PyDict_SetItemString(loops.get(), text, address.get())) loops.reset();
  }
};

}  // namespace

// cpu_loops(capability) gives {text: address} for what torch.backends.cpu.get_cpu_capability() names.
PyObject* cpu_loops(PyObject*, PyObject* parameters) {
  const char* capability;
  if (!PyArg_ParseTuple(parameters, "s", &capability)) return nullptr;
  auto list_loops = baseline::list_loops;
#if defined(__x86_64__)
  if (!std::strcmp(capability, "AVX2")) list_loops = avx2::list_loops;
  if (!std::strcmp(capability, "AVX512")) list_loops = avx512::list_loops;
#endif
  LoopsByText catalogue;
  list_loops(catalogue);
  return catalogue.loops.release();
}

// bind_cpu(header, instructions, [(levels, strides, constants), ...], addresses, pointers, thread_count)
PyObject* bind_cpu(PyObject*, PyObject* parameters) {
  Header header;
  Index levels[kMostLevels];
  PyObject *code, *jobs, *addresses, *pointers, *thread_count;
  if (!PyArg_ParseTuple(parameters, "(LLLL)SO!SSO", &header.batch_rows, &header.scratch_bytes, &header.shared_count,
                        &header.row_values, &code, &PyList_Type, &jobs, &addresses, &pointers, &thread_count)) {
    return nullptr;
  }
  std::vector<Instruction> instructions;
  if (!unpack(code, instructions)) return out_of_date();

  auto binding = std::make_unique<CpuBinding>();
  for (Py_ssize_t index = 0; index < PyList_Size(jobs); ++index) {
    PyObject *packed_strides, *packed_constants;
    if (!PyArg_ParseTuple(PyList_GetItem(jobs, index), "(LLLL)SS", &levels[0], &levels[1], &levels[2], &levels[3],
                          &packed_strides, &packed_constants)) {
      return nullptr;
    }
    std::vector<Strides> strides;
    std::vector<float> constants;
    if (!unpack(packed_strides, strides) || !unpack(packed_constants, constants)) return out_of_date();
    if (kFirstGiven + strides.size() > kMostBases) return out_of_date();
    binding->jobs.emplace_back(header, instructions, levels, std::move(strides), std::move(constants));
  }
  binding->wants_threads = useful_threads(binding->jobs) > 1;
  binding->thread_count.reset(Py_NewRef(thread_count));
  return make_launch(std::move(binding), addresses, pointers);
}
