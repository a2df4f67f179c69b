#include "changes.h"

#include <dlfcn.h>

std::uint64_t dict_changes = 1;

namespace {

int count_change(int, PyObject*, PyObject*, PyObject*) {
  ++dict_changes;
  return 0;
}

// Looked up at run time, since these are outside the limited API that lets one build serve all versions.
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
