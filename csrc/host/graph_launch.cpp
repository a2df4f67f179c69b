// Launches a CUDA graph, as `_Launcher.play` in replay/cuda/graph.py does.
#include <algorithm>
#include <cstring>
#include <mutex>

#include "calls.h"
#include "launch.h"

namespace {

constexpr std::uintptr_t kAlignment = 256;  // as in replay/cuda/layouts.py

// Packed by replay/cuda/copies.py.
struct CopyNode {
  void *node, *parameters;
  std::uintptr_t* outer;  // the addresses among its arguments that lie outside the graph
  std::size_t count;
};

// Packed by replay/cuda/graph.py.
struct Handles {
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*get_device)(int*);
  int (*is_capturing)(void* stream, int* status);
  int (*set_parameters)(void* executable, void* node, const void* parameters);
  int (*launch)(void* executable, void* stream);
  void *context, *stream, *executable;
  std::intptr_t device;
};

// Makes the graph's context current for a while, if another GPU's is, or none.
class InContext {
 public:
  explicit InContext(const Handles& handles) : handles_(handles) {
    handles.get_context(&before_);
    if (before_ == handles.context) return;
    int device;
    is_green = before_ && !handles.get_device(&device) && device == handles.device;
    handles.set_context(handles.context);
  }
  ~InContext() {
    if (before_ != handles_.context) handles_.set_context(before_);
  }

  bool is_green = false;  // the one before: it has only a share of the graph's GPU

 private:
  const Handles& handles_;
  void* before_ = nullptr;
};

struct InPlace {
  std::size_t place;
  std::uintptr_t address;
};

// It borrows its objects from a tuple that is kept beside it.
struct Graph {
  Handles handles;
  std::vector<CopyNode> in, out;
  std::vector<std::size_t> copied;
  std::vector<std::uintptr_t> staged;  // where the graph keeps those inputs
  std::vector<InPlace> in_place;
  std::vector<Thunk> allocators;
  Thunk current_stream;
  PyObject* finish;
  std::mutex launching;    // held from pointing its nodes to the launch
  bool is_broken = false;  // its nodes may point anywhere, so it never runs again

  // Whether its stream is current, and not being captured. An error may be set if not.
  bool has_its_stream() const {
    int capturing = 0;
    const Owned stream(current_stream());
    if (!stream || PyLong_AsVoidPtr(stream.get()) != handles.stream) return false;
    return !handles.is_capturing(handles.stream, &capturing) && !capturing;
  }

  // Gives the driver's error, or 0.
  int point(const std::vector<CopyNode>& nodes, const std::uintptr_t* addresses) const {
    for (const CopyNode& node : nodes) {
      if (!std::equal(addresses, addresses + node.count, node.outer)) {
        std::copy_n(addresses, node.count, node.outer);
        if (const int error = handles.set_parameters(handles.executable, node.node, node.parameters)) return error;
      }
      addresses += node.count;
    }
    return 0;
  }

  bool launch(const std::uintptr_t* sources, const std::uintptr_t* targets) {
    const std::lock_guard lock(launching);
    is_broken = is_broken || point(in, sources) || point(out, targets);
    is_broken = is_broken || handles.launch(handles.executable, handles.stream);
    return !is_broken;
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
  const InContext context(handles);
  if (context.is_green || !graph.has_its_stream()) return none_unless_interrupted();
  for (const auto& [place, address] : graph.in_place) {
    if (place >= count || address_of(inputs[place]) != address) return none_unless_interrupted();
  }
  std::vector<std::uintptr_t> addresses(graph.copied.size() + graph.allocators.size());
  std::uintptr_t *sources = addresses.data(), *targets = sources + graph.copied.size();
  for (std::size_t index = 0; index < graph.copied.size(); ++index) {
    sources[index] = graph.copied[index] < count ? address_of(inputs[graph.copied[index]]) : 0;
    if (!sources[index] || (sources[index] - graph.staged[index]) % kAlignment) return none_unless_interrupted();
  }
  Owned made(PyTuple_New(graph.allocators.size()));
  for (std::size_t index = 0; made && index < graph.allocators.size(); ++index) {
    PyObject* tensor = graph.allocators[index]();
    if (!tensor) return nullptr;
    PyTuple_SetItem(made.get(), index, tensor);
    targets[index] = address_of(tensor);
  }
  if (PyErr_Occurred()) return nullptr;

  PyThreadState* state = PyEval_SaveThread();  // a launch blocks while the GPU's queue is full
  const bool has_run = graph.launch(sources, targets);
  PyEval_RestoreThread(state);
  if (!has_run) Py_RETURN_NONE;
  if (graph.finish == Py_None) return made.release();
  const Owned given(tuple_of(inputs, count));
  return given ? PyObject_CallFunctionObjArgs(graph.finish, made.get(), given.get(), nullptr) : nullptr;
}

PyMethodDef play_method = fast_method("play", catching<play>);

template <class Item>
std::vector<Item> unpacked(PyObject* bytes) {
  const auto* first = reinterpret_cast<const Item*>(PyBytes_AsString(bytes));
  return {first, first + PyBytes_Size(bytes) / sizeof(Item)};
}

}  // namespace

// bind_graph(handles, nodes_in, nodes_out, copied, in_place, allocators, finish, current_stream, owner) -> play
PyObject* bind_graph(PyObject*, PyObject* parameters) {
  auto graph = std::make_unique<Graph>();
  PyObject *handles, *in, *out, *copied, *in_place, *allocators, *current_stream, *owner;
  if (!PyArg_ParseTuple(parameters, "SSSSSO!OOO", &handles, &in, &out, &copied, &in_place, &PyTuple_Type, &allocators,
                        &graph->finish, &current_stream, &owner)) {
    return nullptr;
  }
  graph->in = unpacked<CopyNode>(in);
  graph->out = unpacked<CopyNode>(out);
  graph->copied = unpacked<std::size_t>(copied);
  graph->in_place = unpacked<InPlace>(in_place);
  for (const CopyNode& node : graph->in) graph->staged.insert(graph->staged.end(), node.outer, node.outer + node.count);
  for (Py_ssize_t index = 0; index < PyTuple_Size(allocators); ++index) {
    graph->allocators.emplace_back(PyTuple_GetItem(allocators, index));
  }
  if (PyBytes_Size(handles) != sizeof(Handles) || graph->staged.size() != graph->copied.size()) return out_of_date();
  std::memcpy(&graph->handles, PyBytes_AsString(handles), sizeof(Handles));
  graph->current_stream = Thunk(current_stream);

  const Owned capsule(PyCapsule_New(graph.get(), nullptr, [](PyObject* self) { delete graph_in(self); }));
  if (!capsule) return nullptr;
  graph.release();
  const Owned pair(PyTuple_Pack(2, capsule.get(), parameters));
  return pair ? PyCFunction_NewEx(&play_method, pair.get(), nullptr) : nullptr;
}
