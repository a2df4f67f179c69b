#include "shortcut.h"

namespace {

// `Shortcut` and `Plan` in runtime/shortcut.py.
enum ShortcutField { kGuard, kModeProbes, kRecent, kShortcutFields };
enum PlanField { kLabel, kRun, kAttach, kModes, kMatches, kPlanFields };

bool is_tuple_of(PyObject* object, Py_ssize_t size) { return PyTuple_Check(object) && PyTuple_Size(object) == size; }

// If not, an error may be set.
bool serves(PyObject* plan, PyObject* mode_probes, PyObject* operands) {
  const Owned alike(PyObject_Call(PyTuple_GetItem(plan, kMatches), operands, nullptr));
  if (alike.get() != Py_True) return false;
  PyObject* modes = PyTuple_GetItem(plan, kModes);
  for (Py_ssize_t index = 0, count = PyTuple_Size(mode_probes); index < count; ++index) {
    const Owned mode(PyObject_CallNoArgs(PyTuple_GetItem(mode_probes, index)));
    if (!mode || PyObject_RichCompareBool(mode.get(), PyTuple_GetItem(modes, index), Py_EQ) != 1) return false;
  }
  return true;
}

bool count_call(PyObject* calls, PyObject* label) {
  PyObject* before = PyDict_GetItemWithError(calls, label);
  const Owned after(PyLong_FromLongLong(before ? PyLong_AsLongLong(before) + 1 : 1));
  return after && PyDict_SetItem(calls, label, after.get()) == 0;
}

PyObject* follow(PyObject* plan, PyObject* operands, PyObject* calls) {
  PyObject *run = PyTuple_GetItem(plan, kRun), *attach = PyTuple_GetItem(plan, kAttach);
  Owned result(run == Py_None ? Py_NewRef(Py_None) : PyObject_CallFunctionObjArgs(run, operands, nullptr));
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

}  // namespace

PyObject* take_shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 5 || !PyDict_Check(arguments[1])) return out_of_date();
  PyObject *shortcut = arguments[0], *calls = arguments[1];
  if (shortcut == Py_None) Py_RETURN_NOTIMPLEMENTED;
  if (!is_tuple_of(shortcut, kShortcutFields)) return out_of_date();
  const Owned operands(PyObject_CallFunctionObjArgs(PyTuple_GetItem(shortcut, kGuard), arguments[2], arguments[3],
                                                    arguments[4], nullptr));
  if (!operands) return nullptr;
  if (operands.get() == Py_None) Py_RETURN_NOTIMPLEMENTED;

  PyObject* recent = PyTuple_GetItem(shortcut, kRecent);
  for (Py_ssize_t index = 0; index < PyList_Size(recent) && !PyErr_Occurred(); ++index) {
    const Owned plan(Py_NewRef(PyList_GetItem(recent, index)));  // another thread may drop it from the list
    if (!is_tuple_of(plan.get(), kPlanFields)) return out_of_date();
    if (serves(plan.get(), PyTuple_GetItem(shortcut, kModeProbes), operands.get())) {
      return follow(plan.get(), operands.get(), calls);
    }
  }
  if (!Owned(none_unless_interrupted())) return nullptr;
  Py_RETURN_NOTIMPLEMENTED;
}

PyObject* allocate_and_launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 4 || !PyTuple_Check(arguments[0]) || !PyTuple_Check(arguments[3])) return out_of_date();
  PyObject *allocators = arguments[0], *launch = arguments[1], *operands = arguments[3];
  const Py_ssize_t given = PyTuple_Size(operands), all = given + PyTuple_Size(allocators);

  const Owned tensors(PyTuple_New(all));
  if (!tensors) return nullptr;
  for (Py_ssize_t index = 0; index < all; ++index) {
    PyObject* tensor = index < given ? Py_NewRef(PyTuple_GetItem(operands, index))
                                     : PyObject_CallNoArgs(PyTuple_GetItem(allocators, index - given));
    if (!tensor) return nullptr;
    PyTuple_SetItem(tensors.get(), index, tensor);
  }
  const Owned ran(PyObject_Call(launch, tensors.get(), nullptr));
  if (!ran) return nullptr;
  if (ran.get() != Py_True) Py_RETURN_NONE;
  return arguments[2] == Py_True ? Py_NewRef(PyTuple_GetItem(tensors.get(), given))
                                 : PyTuple_GetSlice(tensors.get(), given, all);
}

PyObject* without_exceptions(PyObject*, PyObject* check) {
  if (!PyCFunction_Check(check) || PyCFunction_GetFlags(check) != (METH_VARARGS | METH_KEYWORDS)) {
    return PyErr_Format(PyExc_TypeError, "expected a C function that takes a tuple and a dict");
  }
  return PyCFunction_NewEx(&check_method, check, nullptr);
}
