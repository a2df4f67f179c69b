// hf_fastnorm._native: the steps of a call that Python is too slow for. It links neither torch nor CUDA.
#include "launch.h"
#include "shortcut.h"

namespace {

PyMethodDef methods[] = {{"bind_cpu", bind_cpu, METH_VARARGS, nullptr},
                         {"bind_cuda", bind_cuda, METH_VARARGS, nullptr},
                         fast_method("allocate_and_launch", allocate_and_launch),
                         fast_method("take_shortcut", take_shortcut),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
