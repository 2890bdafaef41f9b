#pragma once

#include <nanobind/nanobind.h>

namespace radiance::python {

/// Running, replaying and recording Python kernels. Reports are given as JSON.
void bind_session(nanobind::module_& module);

}  // namespace radiance::python
