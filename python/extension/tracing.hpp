#pragma once

#include <nanobind/nanobind.h>

namespace radiance::python {

/// What radiance_oracle.tracing builds graphs and ops with.
void bind_tracing(nanobind::module_& module);
void bind_traced_op(nanobind::module_& module);

}  // namespace radiance::python
