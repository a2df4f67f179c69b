#include "cpython.h"

#include <dlfcn.h>

#include <utility>

std::uint64_t dict_changes = 1;

namespace {

int count_change(int, PyObject*, PyObject*, PyObject*) {
  ++dict_changes;
  return 0;
}

template <class Function>
Function* from_python(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

bool watch_dict(PyObject* dict) {
  static const auto add_watcher = from_python<int(decltype(count_change)*)>("PyDict_AddWatcher");
  static const auto watch = from_python<int(int, PyObject*)>("PyDict_Watch");
  static const int watcher = add_watcher && watch ? add_watcher(count_change) : -1;
  const bool watched = watcher >= 0 && watch(watcher, dict) == 0;
  PyErr_Clear();
  return watched;
}

FunctionPart function_part(PyObject* descriptor) {
  static constexpr std::pair<const char*, const char*> kGetters[] = {
      {"function.__code__", "PyFunction_GetCode"},
      {"function.__defaults__", "PyFunction_GetDefaults"},
      {"function.__kwdefaults__", "PyFunction_GetKwDefaults"}};
  const Owned name(PyObject_GetAttrString(descriptor, "__qualname__"));
  PyErr_Clear();
  for (const auto& [qualified, getter] : kGetters) {
    if (name && !PyUnicode_CompareWithASCIIString(name.get(), qualified))
      return from_python<PyObject*(PyObject*)>(getter);
  }
  return nullptr;
}
