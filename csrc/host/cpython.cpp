#include "cpython.h"

#include <dlfcn.h>

#include <cstring>
#include <utility>

namespace {

std::uint64_t watched_changes = 0;

// How a dict starts in Python 3.10 and 3.11, whose layouts are final.
struct VersionedDict {
  PyObject head;
  Py_ssize_t used;
  std::uint64_t version;
};

int count_change(int, PyObject*, PyObject*, PyObject*) {
  ++watched_changes;
  return 0;
}

template <class Function>
Function* from_python(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

const std::uint64_t* changes_of(PyObject* dict) {
  static const bool has_version =
      !std::strncmp(Py_GetVersion(), "3.10.", 5) || !std::strncmp(Py_GetVersion(), "3.11.", 5);
  if (has_version) return &reinterpret_cast<VersionedDict*>(dict)->version;

  static const auto add_watcher = from_python<int(decltype(count_change)*)>("PyDict_AddWatcher");
  static const auto watch = from_python<int(int, PyObject*)>("PyDict_Watch");
  static const int watcher = add_watcher && watch ? add_watcher(count_change) : -1;
  const bool watched = watcher >= 0 && watch(watcher, dict) == 0;
  PyErr_Clear();
  return watched ? &watched_changes : nullptr;
}

bool counts_all_dicts_as_one() {
  static const bool answer = changes_of(Owned(PyDict_New()).get()) == &watched_changes;
  return answer;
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
