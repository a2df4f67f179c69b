#include "inline_cache.h"

#include <vector>

#include "calls.h"

namespace {

// `InlineCache` and `Plan` in runtime/inline_cache.py.
enum InlineCacheField { kGuard, kModeProbes, kRecent, kInlineCacheFields };
enum PlanField { kLabel, kRun, kAttach, kModes, kMatches, kPlanFields };

bool is_tuple_of(PyObject* object, Py_ssize_t size) { return PyTuple_Check(object) && PyTuple_Size(object) == size; }

constexpr Py_ssize_t kModeCount = 7;
using Modes = Owned[kModeCount];

// If not, an error is set.
bool read_modes(PyObject* probes, Modes& modes) {
  for (Py_ssize_t index = 0; index < kModeCount; ++index) {
    modes[index].reset(call(PyTuple_GetItem(probes, index), nullptr, 0));
    if (!modes[index]) return false;
  }
  return true;
}

// If not, an error may be set.
bool serves(PyObject* plan, const Modes& modes, PyObject* operands) {
  PyObject* planned = PyTuple_GetItem(plan, kModes);
  for (Py_ssize_t index = 0; index < kModeCount; ++index) {
    PyObject *now = modes[index].get(), *then = PyTuple_GetItem(planned, index);
    if (now != then && (!then || PyObject_RichCompareBool(now, then, Py_EQ) != 1)) return false;
  }
  return Owned(PyObject_Call(PyTuple_GetItem(plan, kMatches), operands, nullptr)).get() == Py_True;
}

bool count_call(PyObject* calls, PyObject* label) {
  PyObject* before = PyDict_GetItemWithError(calls, label);
  const Owned after(PyLong_FromLongLong(before ? PyLong_AsLongLong(before) + 1 : 1));
  return after && PyDict_SetItem(calls, label, after.get()) == 0;
}

PyObject* follow(PyObject* plan, PyObject* operands, PyObject* calls) {
  PyObject *run = PyTuple_GetItem(plan, kRun), *attach = PyTuple_GetItem(plan, kAttach);
  Owned result(run == Py_None ? Py_NewRef(Py_None) : call(run, &operands, 1));
  if (!result) return nullptr;
  if (run != Py_None && result.get() == Py_None) Py_RETURN_NOTIMPLEMENTED;  // a tensor is not aligned
  if (!count_call(calls, PyTuple_GetItem(plan, kLabel))) return nullptr;
  return attach == Py_None ? result.release()
                           : PyObject_CallFunctionObjArgs(attach, operands, result.get(), calls, nullptr);
}

// Calls the C function itself, since an exception must not unwind through the interpreter's frames.
PyObject* call_check(PyObject* check, PyObject* tensors) {
  const auto function = reinterpret_cast<void*>(PyCFunction_GetFunction(check));
  try {
    return reinterpret_cast<PyCFunctionWithKeywords>(function)(PyCFunction_GetSelf(check), tensors, nullptr);
  } catch (...) {
    Py_RETURN_FALSE;
  }
}

PyMethodDef check_method = {"check", call_check, METH_VARARGS, nullptr};

// What `bind_run` was given. It borrows from a tuple that is kept beside it, where the cycle collector can see that.
struct Run {
  std::vector<Thunk> allocators;
  PyObject* launch;
  bool alone;
};

Run* run_in(PyObject* capsule) { return static_cast<Run*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* allocate_and_launch(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 1 || !PyTuple_Check(arguments[0])) return PyErr_Format(PyExc_TypeError, "expected a tuple of tensors");
  const Run& run = *run_in(PyTuple_GetItem(self, 0));
  const Py_ssize_t given = PyTuple_Size(arguments[0]), all = given + run.allocators.size();
  constexpr Py_ssize_t kFew = 32;  // up to this many tensors need no allocation
  PyObject* few[kFew];
  std::vector<PyObject*> many(all > kFew ? all : 0);
  PyObject** tensors = all > kFew ? many.data() : few;

  Py_ssize_t filled = 0;
  for (; filled < given; ++filled) tensors[filled] = PyTuple_GetItem(arguments[0], filled);
  while (filled < all && (tensors[filled] = run.allocators[filled - given]())) ++filled;
  Owned result(filled == all ? call(run.launch, tensors, all) : nullptr);
  if (result.get() == Py_True) {
    result.reset(run.alone ? Py_NewRef(tensors[given]) : tuple_of(tensors + given, all - given));
  } else if (result) {
    result.reset(Py_NewRef(Py_None));
  }
  while (filled > given) Py_DECREF(tensors[--filled]);
  return result.release();
}

PyMethodDef run_method = fast_method("run", catching<allocate_and_launch>);

}  // namespace

PyObject* call_cached(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 5 || !PyDict_Check(arguments[1])) return out_of_date();
  PyObject *cache = arguments[0], *calls = arguments[1];
  if (cache == Py_None) Py_RETURN_NOTIMPLEMENTED;
  if (!is_tuple_of(cache, kInlineCacheFields)) return out_of_date();
  const Owned operands(call(PyTuple_GetItem(cache, kGuard), arguments + 2, 3));
  if (!operands) return nullptr;
  if (operands.get() == Py_None) Py_RETURN_NOTIMPLEMENTED;

  PyObject *probes = PyTuple_GetItem(cache, kModeProbes), *recent = PyTuple_GetItem(cache, kRecent);
  if (!is_tuple_of(probes, kModeCount)) return out_of_date();
  Modes modes;
  const bool knows_modes = read_modes(probes, modes);
  for (Py_ssize_t index = 0; knows_modes && index < PyList_Size(recent); ++index) {
    const Owned plan(Py_NewRef(PyList_GetItem(recent, index)));  // another thread may drop it from the list
    if (!is_tuple_of(plan.get(), kPlanFields)) return out_of_date();
    if (serves(plan.get(), modes, operands.get())) return follow(plan.get(), operands.get(), calls);
    if (PyErr_Occurred()) break;
  }
  if (!Owned(none_unless_interrupted())) return nullptr;
  Py_RETURN_NOTIMPLEMENTED;
}

PyObject* bind_run(PyObject*, PyObject* parameters) {
  auto run = std::make_unique<Run>();
  PyObject* allocators;
  int alone;
  if (!PyArg_ParseTuple(parameters, "O!Op", &PyTuple_Type, &allocators, &run->launch, &alone)) return nullptr;
  for (Py_ssize_t index = 0; index < PyTuple_Size(allocators); ++index) {
    run->allocators.emplace_back(PyTuple_GetItem(allocators, index));
  }
  run->alone = alone;
  if (alone && run->allocators.empty()) return PyErr_Format(PyExc_ValueError, "there is no result to give alone");

  const Owned capsule(PyCapsule_New(run.get(), nullptr, [](PyObject* self) { delete run_in(self); }));
  if (!capsule) return nullptr;
  run.release();
  const Owned pair(PyTuple_Pack(2, capsule.get(), parameters));
  return pair ? PyCFunction_NewEx(&run_method, pair.get(), nullptr) : nullptr;
}

PyObject* without_exceptions(PyObject*, PyObject* check) {
  if (!PyCFunction_Check(check) || PyCFunction_GetFlags(check) != (METH_VARARGS | METH_KEYWORDS)) {
    return PyErr_Format(PyExc_TypeError, "expected a C function that takes a tuple and a dict");
  }
  return PyCFunction_NewEx(&check_method, check, nullptr);
}
