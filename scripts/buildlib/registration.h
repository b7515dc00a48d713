// Stands in for the header that kernel-builder generates. The build adds TORCH_EXTENSION_NAME.
#pragma once

#include <Python.h>

// The extra level of macro expands `name` before torch pastes and quotes it.
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) \
  STABLE_TORCH_LIBRARY_IMPL(name, key, library)

// An empty module: importing it loads the library, which registers the ops.
#define REGISTER_EXTENSION(name) DEFINE_EMPTY_MODULE(name)
#define DEFINE_EMPTY_MODULE(name)                                               \
  PyMODINIT_FUNC PyInit_##name() {                                              \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, #name, nullptr, 0}; \
    return PyModule_Create(&definition);                                        \
  }
