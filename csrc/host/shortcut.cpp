#include "shortcut.h"

#include "../cpu/job.h"

namespace {

// `Shortcut` in patching/shortcut.py.
enum Field { kProbes, kAnswers, kRead, kValues, kInputCount, kParameters, kMatches, kRun, kLabel, kFields };

bool is_tuple_of(PyObject* object, Py_ssize_t size) {
  return PyTuple_Check(object) && PyTuple_GET_SIZE(object) == size;
}

bool is_answer(Owned given, PyObject* expected) {
  return given && PyObject_RichCompareBool(given.get(), expected, Py_EQ) == 1;
}

bool nothing_has_changed(PyObject* shortcut, PyObject* module) {
  PyObject *probes = PyTuple_GET_ITEM(shortcut, kProbes), *answers = PyTuple_GET_ITEM(shortcut, kAnswers);
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(probes); ++index) {
    Owned answer(PyObject_CallNoArgs(PyTuple_GET_ITEM(probes, index)));
    if (!is_answer(std::move(answer), PyTuple_GET_ITEM(answers, index))) return false;
  }
  Owned settings(PyObject_CallOneArg(PyTuple_GET_ITEM(shortcut, kRead), module));
  return is_answer(std::move(settings), PyTuple_GET_ITEM(shortcut, kValues));
}

// The inputs, then the module's parameters of these names. Null if one is not there.
Owned with_parameters(PyObject* inputs, PyObject* module, PyObject* names) {
  static PyObject* const attribute = PyUnicode_InternFromString("_parameters");
  const Owned parameters(PyObject_GetAttr(module, attribute));
  if (!parameters) return nullptr;
  const Py_ssize_t given = PyTuple_GET_SIZE(inputs), all = given + PyTuple_GET_SIZE(names);
  Owned tensors(PyTuple_New(all));
  for (Py_ssize_t index = 0; tensors && index < all; ++index) {
    PyObject* tensor = index < given ? Py_NewRef(PyTuple_GET_ITEM(inputs, index))
                                     : PyObject_GetItem(parameters.get(), PyTuple_GET_ITEM(names, index - given));
    if (!tensor) return nullptr;
    PyTuple_SET_ITEM(tensors.get(), index, tensor);
  }
  return tensors;
}

// What the kernel is to run on. Null, perhaps with an error set, if the shortcut is not for this call.
Owned operands_for(PyObject* shortcut, PyObject* module, PyObject* inputs) {
  if (!is_tuple_of(inputs, PyLong_AsSsize_t(PyTuple_GET_ITEM(shortcut, kInputCount)))) return nullptr;
  Owned tensors = with_parameters(inputs, module, PyTuple_GET_ITEM(shortcut, kParameters));
  if (!tensors) return nullptr;
  const Owned alike(PyObject_Call(PyTuple_GET_ITEM(shortcut, kMatches), tensors.get(), nullptr));
  return alike.get() == Py_True && nothing_has_changed(shortcut, module) ? std::move(tensors) : nullptr;
}

bool count_call(PyObject* calls, PyObject* label) {
  PyObject* before = PyDict_GetItem(calls, label);
  const Owned after(PyLong_FromLongLong(before ? PyLong_AsLongLong(before) + 1 : 1));
  return after && PyDict_SetItem(calls, label, after.get()) == 0;
}

PyObject* wrong_arguments() {
  return PyErr_Format(PyExc_TypeError, "hf_fastnorm's compiled extension does not match its Python code: reinstall it");
}

}  // namespace

PyObject* allocate_and_launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(arguments[0])) return wrong_arguments();
  PyObject *allocators = arguments[0], *launch = arguments[1];
  const Owned tensors(PySequence_Tuple(arguments[2]));
  if (!tensors) return nullptr;
  const Py_ssize_t given = PyTuple_GET_SIZE(tensors.get()), made = PyTuple_GET_SIZE(allocators);
  if (given + made > kSlots) return wrong_arguments();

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

PyObject* take_shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 4 || !PyTuple_Check(arguments[0]) || !PyDict_Check(arguments[3])) return wrong_arguments();
  PyObject *shortcuts = arguments[0], *module = arguments[1], *inputs = arguments[2], *calls = arguments[3];

  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(shortcuts); ++index) {
    PyObject* shortcut = PyTuple_GET_ITEM(shortcuts, index);
    if (!is_tuple_of(shortcut, kFields)) return wrong_arguments();
    if (const Owned tensors = operands_for(shortcut, module, inputs)) {
      Owned results(PyObject_CallOneArg(PyTuple_GET_ITEM(shortcut, kRun), tensors.get()));
      const bool ran = results && results.get() != Py_None;
      return ran && !count_call(calls, PyTuple_GET_ITEM(shortcut, kLabel)) ? nullptr : results.release();
    }
    // The long way round meets the same error, and knows what to make of it. An interrupt would not come again.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
  }
  Py_RETURN_NONE;
}
