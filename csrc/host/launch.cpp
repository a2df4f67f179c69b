#include "launch.h"

#include <cstring>

#include "calls.h"

namespace {

Binding* binding_in(PyObject* capsule) { return static_cast<Binding*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* launch(PyObject* capsule, PyObject* const* tensors, Py_ssize_t count) {
  const Binding& binding = *binding_in(capsule);
  alignas(16) char filled[Binding::kMostBytes];  // a copy, so that threads can share the binding
  std::memcpy(filled, binding.arguments.data(), binding.arguments.size());

  for (const Pointer& pointer : binding.pointers) {
    if (pointer.tensor >= count) return PyErr_Format(PyExc_TypeError, "too few tensors for this kernel: %zd", count);
    const Owned answer(data_ptr(tensors[pointer.tensor]));
    if (!answer) return nullptr;
    char* address = static_cast<char*>(PyLong_AsVoidPtr(answer.get()));
    if (!address && PyErr_Occurred()) return nullptr;
    if (!address || reinterpret_cast<std::uintptr_t>(address) & pointer.mask) Py_RETURN_FALSE;
    address += pointer.offset;
    std::memcpy(filled + pointer.position, &address, sizeof(address));
  }
  if (!binding.run(filled)) return nullptr;
  Py_RETURN_TRUE;
}

PyMethodDef launch_method = fast_method("launch", launch);

}  // namespace

PyObject* make_launch(std::unique_ptr<Binding> binding, PyObject* arguments, PyObject* pointers) {
  const std::size_t argument_bytes = PyBytes_Size(arguments), pointer_bytes = PyBytes_Size(pointers);
  if (argument_bytes > Binding::kMostBytes || pointer_bytes % sizeof(Pointer)) return out_of_date();
  binding->arguments.assign(PyBytes_AsString(arguments), argument_bytes);
  binding->pointers.resize(pointer_bytes / sizeof(Pointer));
  std::memcpy(binding->pointers.data(), PyBytes_AsString(pointers), pointer_bytes);
  for (const Pointer& pointer : binding->pointers) {
    if (pointer.tensor < 0 || pointer.position < 0 || pointer.position + sizeof(void*) > argument_bytes) {
      return out_of_date();
    }
  }

  const Owned capsule(PyCapsule_New(binding.get(), nullptr, [](PyObject* self) { delete binding_in(self); }));
  if (!capsule) return nullptr;
  binding.release();
  return PyCFunction_NewEx(&launch_method, capsule.get(), nullptr);
}
