// hf_fastnorm._native: the steps of a call that Python is too slow for. It links neither torch nor CUDA.
#include "guard.h"
#include "inline_cache.h"
#include "launch.h"

namespace {

// A new, empty subclass of dict. Unlike one that Python makes, it inherits dict's own `in` and `[]`.
PyObject* dict_subclass(PyObject*, PyObject*) {
  static PyType_Slot slots[] = {{}};
  static PyType_Spec spec = {"hf_fastnorm.Namespace", 0, 0, Py_TPFLAGS_DEFAULT, slots};
  return PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(&PyDict_Type));
}

PyMethodDef methods[] = {{"bind_cpu", catching<bind_cpu>, METH_VARARGS, nullptr},
                         {"bind_cuda", catching<bind_cuda>, METH_VARARGS, nullptr},
                         {"cpu_loops", catching<cpu_loops>, METH_VARARGS, nullptr},
                         {"compile_guard", catching<compile_guard>, METH_VARARGS, nullptr},
                         {"without_exceptions", without_exceptions, METH_O, nullptr},
                         {"bind_graph", catching<bind_graph>, METH_VARARGS, nullptr},
                         {"remembering", catching<remembering>, METH_VARARGS, nullptr},
                         {"bind_run", catching<bind_run>, METH_VARARGS, nullptr},
                         {"dict_subclass", dict_subclass, METH_NOARGS, nullptr},
                         {"product_loop", product_loop, METH_VARARGS, nullptr},
                         {"repeat_pages", repeat_pages, METH_VARARGS, nullptr},
                         fast_method("multiply", multiply),
                         fast_method("call_cached", call_cached),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
