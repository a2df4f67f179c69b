// Launches a replayed segment's CUDA graph, as `Graph._play` in replay/cuda/graph.py does.
#include <algorithm>
#include <cstring>

#include "calls.h"
#include "launch.h"

namespace {

constexpr std::size_t kMostCopies = 16;     // as in csrc/cuda/copies.cu
constexpr std::uintptr_t kAlignment = 256;  // as in replay/cuda/layouts.py

struct CopyNode {
  void *node, *parameters;
  std::uintptr_t* outer;  // the addresses among its arguments that lie outside the graph
};

// Packed by replay/cuda/graph.py.
struct Handles {
  int (*get_context)(void**);
  int (*is_capturing)(void* stream, int* status);
  int (*set_parameters)(void* executable, void* node, const void* parameters);
  int (*launch)(void* executable, void* stream);
  void *context, *stream, *executable;
  CopyNode in, out;
};

struct Weight {
  std::size_t place;
  std::uintptr_t address;
};

// It borrows its objects from a tuple that is kept beside it.
struct Graph {
  Handles handles;
  std::vector<std::size_t> moving;
  std::vector<Weight> weights;
  std::vector<Thunk> allocators;
  Thunk current_stream;
  PyObject* finish;
  bool is_launching = false;  // in some thread, which has let go of the interpreter meanwhile

  // If not, an error may be set.
  bool is_in_place() const {
    void* context = nullptr;
    int capturing = 0;
    const Owned stream(current_stream());
    if (!stream || PyLong_AsVoidPtr(stream.get()) != handles.stream) return false;
    if (handles.get_context(&context) || context != handles.context) return false;
    return !handles.is_capturing(handles.stream, &capturing) && !capturing;
  }

  int point(const CopyNode& node, const std::uintptr_t* addresses, std::size_t count) const {
    if (std::equal(addresses, addresses + count, node.outer)) return 0;
    std::copy_n(addresses, count, node.outer);
    return handles.set_parameters(handles.executable, node.node, node.parameters);
  }
};

// 0, perhaps with an error set, if it has none.
std::uintptr_t address_of(PyObject* tensor) {
  const Owned answer(data_ptr(tensor));
  return answer ? reinterpret_cast<std::uintptr_t>(PyLong_AsVoidPtr(answer.get())) : 0;
}

Graph* graph_in(PyObject* capsule) { return static_cast<Graph*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* play(PyObject* self, PyObject* const* inputs, Py_ssize_t signed_count) {
  Graph& graph = *graph_in(PyTuple_GetItem(self, 0));
  const Handles& handles = graph.handles;
  const std::size_t count = signed_count;
  if (!graph.is_in_place()) return none_unless_interrupted();
  for (const auto& [place, address] : graph.weights) {
    if (place >= count || address_of(inputs[place]) != address) return none_unless_interrupted();
  }
  std::uintptr_t sources[kMostCopies], targets[kMostCopies];
  for (std::size_t index = 0; index < graph.moving.size(); ++index) {
    sources[index] = graph.moving[index] < count ? address_of(inputs[graph.moving[index]]) : 0;
    if (!sources[index] || (sources[index] - handles.in.outer[index]) % kAlignment) return none_unless_interrupted();
  }
  Owned made(PyTuple_New(graph.allocators.size()));
  for (std::size_t index = 0; made && index < graph.allocators.size(); ++index) {
    PyObject* tensor = graph.allocators[index]();
    if (!tensor) return nullptr;
    PyTuple_SetItem(made.get(), index, tensor);
    targets[index] = address_of(tensor);
  }
  if (PyErr_Occurred()) return nullptr;
  if (graph.is_launching) Py_RETURN_NONE;

  int error = graph.point(handles.in, sources, graph.moving.size());
  if (!error) error = graph.point(handles.out, targets, graph.allocators.size());
  if (!error) {
    graph.is_launching = true;
    PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
    error = handles.launch(handles.executable, handles.stream);
    PyEval_RestoreThread(state);
    graph.is_launching = false;
  }
  if (error) {
    graph.handles.context = nullptr;  // its nodes may point anywhere now, so it never runs again
    Py_RETURN_NONE;
  }
  if (graph.finish == Py_None) return made.release();
  const Owned given(tuple_of(inputs, count));
  return given ? PyObject_CallFunctionObjArgs(graph.finish, made.get(), given.get(), nullptr) : nullptr;
}

PyMethodDef play_method = fast_method("play", play);

template <class Item>
std::vector<Item> unpacked(PyObject* bytes) {
  const auto* first = reinterpret_cast<const Item*>(PyBytes_AsString(bytes));
  return {first, first + PyBytes_Size(bytes) / sizeof(Item)};
}

}  // namespace

// bind_graph(handles, moving, weights, allocators, finish, current_stream, owner) -> play
PyObject* bind_graph(PyObject*, PyObject* parameters) {
  auto graph = std::make_unique<Graph>();
  PyObject *handles, *moving, *weights, *allocators, *current_stream, *owner;
  if (!PyArg_ParseTuple(parameters, "SSSO!OOO", &handles, &moving, &weights, &PyTuple_Type, &allocators, &graph->finish,
                        &current_stream, &owner)) {
    return nullptr;
  }
  graph->moving = unpacked<std::size_t>(moving);
  graph->weights = unpacked<Weight>(weights);
  for (Py_ssize_t index = 0; index < PyTuple_Size(allocators); ++index) {
    graph->allocators.emplace_back(PyTuple_GetItem(allocators, index));
  }
  const std::size_t copies = std::max(graph->moving.size(), graph->allocators.size());
  if (PyBytes_Size(handles) != sizeof(Handles) || copies > kMostCopies) return out_of_date();
  std::memcpy(&graph->handles, PyBytes_AsString(handles), sizeof(Handles));
  graph->current_stream = Thunk(current_stream);

  const Owned capsule(PyCapsule_New(graph.get(), nullptr, [](PyObject* self) { delete graph_in(self); }));
  if (!capsule) return nullptr;
  graph.release();
  const Owned pair(PyTuple_Pack(2, capsule.get(), parameters));
  return pair ? PyCFunction_NewEx(&play_method, pair.get(), nullptr) : nullptr;
}
