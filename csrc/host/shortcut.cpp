#include "shortcut.h"

#include <array>

#include "../cpu/job.h"
#include "guard.h"

namespace {

// `Shortcuts` and `Shortcut` in patching/shortcut.py.
enum ShortcutsField { kGuard, kArgumentCount, kInputCount, kModeProbes, kRecent, kShortcutsFields };
enum ShortcutField { kModes, kMatches, kRun, kAttach, kLabel, kShortcutFields };
constexpr Py_ssize_t kMostArguments = 2;  // of a norm's `forward`, after the module
constexpr Py_ssize_t kModeCount = 4;      // MODE_PROBES in backends/routing.py

bool is_tuple_of(PyObject* object, Py_ssize_t size) {
  return PyTuple_Check(object) && PyTuple_GET_SIZE(object) == size;
}

// The inputs, then the module's parameters. None if the guard does not hold; null after an error.
Owned operands_for(PyObject* shortcuts, PyObject* module, PyObject* inputs) {
  static PyObject* const forward_name = PyUnicode_InternFromString("forward");
  const Py_ssize_t given = PyLong_AsSsize_t(PyTuple_GET_ITEM(shortcuts, kInputCount));
  const Py_ssize_t arguments = PyLong_AsSsize_t(PyTuple_GET_ITEM(shortcuts, kArgumentCount));
  if (arguments > given || arguments > kMostArguments) return Owned(out_of_date());
  const Owned forward(PyObject_GetAttr(reinterpret_cast<PyObject*>(Py_TYPE(module)), forward_name));
  if (!forward || !is_tuple_of(inputs, given)) return Owned(none_unless_interrupted());

  PyObject* call[2 + kMostArguments] = {forward.get(), module};
  for (Py_ssize_t index = 0; index < arguments; ++index) call[2 + index] = PyTuple_GET_ITEM(inputs, index);
  return guarded_operands(PyTuple_GET_ITEM(shortcuts, kGuard), call, 2 + arguments, inputs);
}

using Modes = std::array<Owned, kModeCount>;

// If not, an error may be set.
bool serves(PyObject* shortcut, const Modes& modes, PyObject* tensors) {
  for (Py_ssize_t index = 0; index < kModeCount; ++index) {
    PyObject *mode = modes[index].get(), *needed = PyTuple_GET_ITEM(PyTuple_GET_ITEM(shortcut, kModes), index);
    if (mode != needed && PyObject_RichCompareBool(mode, needed, Py_EQ) != 1) return false;
  }
  const Owned alike(PyObject_Call(PyTuple_GET_ITEM(shortcut, kMatches), tensors, nullptr));
  return alike.get() == Py_True;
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

bool count_call(PyObject* calls, PyObject* label) {
  PyObject* before = PyDict_GetItemWithError(calls, label);
  const Owned after(PyLong_FromLongLong(before ? PyLong_AsLongLong(before) + 1 : 1));
  return after && PyDict_SetItem(calls, label, after.get()) == 0;
}

PyObject* take(PyObject* shortcut, PyObject* tensors, PyObject* calls) {
  Owned results(PyObject_CallOneArg(PyTuple_GET_ITEM(shortcut, kRun), tensors));
  if (!results || results.get() == Py_None) return results.release();
  if (!count_call(calls, PyTuple_GET_ITEM(shortcut, kLabel))) return nullptr;
  PyObject* attach = PyTuple_GET_ITEM(shortcut, kAttach);
  return attach == Py_None ? results.release()
                           : PyObject_CallFunctionObjArgs(attach, tensors, results.get(), calls, nullptr);
}

}  // namespace

PyObject* allocate_and_launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(arguments[0])) return out_of_date();
  PyObject *allocators = arguments[0], *launch = arguments[1];
  const Owned tensors(PySequence_Tuple(arguments[2]));
  if (!tensors) return nullptr;
  const Py_ssize_t given = PyTuple_GET_SIZE(tensors.get()), made = PyTuple_GET_SIZE(allocators);
  if (given + made > kSlots) return out_of_date();

  PyObject* operands[kSlots];
  for (Py_ssize_t index = 0; index < given; ++index) operands[index] = PyTuple_GET_ITEM(tensors.get(), index);
  Owned results(PyList_New(made));
  if (!results) return nullptr;
  for (Py_ssize_t index = 0; index < made; ++index) {
    PyObject* result = PyObject_CallNoArgs(PyTuple_GET_ITEM(allocators, index));
    if (!result) return nullptr;
    PyList_SET_ITEM(results.get(), index, operands[given + index] = result);
  }

  const Owned ran(PyObject_Vectorcall(launch, operands, given + made, nullptr));
  if (!ran) return nullptr;
  return ran.get() == Py_True ? results.release() : Py_NewRef(Py_None);
}

PyObject* without_exceptions(PyObject*, PyObject* check) {
  if (!PyCFunction_Check(check) || PyCFunction_GetFlags(check) != (METH_VARARGS | METH_KEYWORDS)) {
    return PyErr_Format(PyExc_TypeError, "expected a C function that takes a tuple and a dict");
  }
  return PyCFunction_NewEx(&check_method, check, nullptr);
}

PyObject* take_shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 4 || !PyDict_Check(arguments[3])) return out_of_date();
  PyObject *shortcuts = arguments[0], *module = arguments[1], *inputs = arguments[2], *calls = arguments[3];
  if (shortcuts == Py_None) Py_RETURN_NONE;
  if (!is_tuple_of(shortcuts, kShortcutsFields)) return out_of_date();
  Owned tensors = operands_for(shortcuts, module, inputs);
  if (!tensors || tensors.get() == Py_None) return tensors.release();

  PyObject* probes = PyTuple_GET_ITEM(shortcuts, kModeProbes);
  if (!is_tuple_of(probes, kModeCount)) return out_of_date();
  Modes modes;
  for (Py_ssize_t index = 0; index < kModeCount; ++index) {
    modes[index].reset(PyObject_CallNoArgs(PyTuple_GET_ITEM(probes, index)));
    if (!modes[index]) return nullptr;
  }

  PyObject* recent = PyTuple_GET_ITEM(shortcuts, kRecent);
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(recent) && !PyErr_Occurred(); ++index) {
    PyObject* shortcut = PyTuple_GET_ITEM(recent, index);
    if (!is_tuple_of(shortcut, kShortcutFields)) return out_of_date();
    if (serves(shortcut, modes, tensors.get())) {
      return take(shortcut, tensors.get(), calls);
    }
  }
  return none_unless_interrupted();
}
