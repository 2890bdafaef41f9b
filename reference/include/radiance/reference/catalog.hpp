#pragma once

#include "radiance/reference/models.hpp"

namespace radiance {

/// The built-in ops, then those that were added.
std::vector<const Op*> all_ops();
/// Throws an InputError that lists the ops.
const Op& find_op(std::string_view name);
/// Adds an op of the user's own. Throws an InputError if the name is taken.
const Op& add_op(Op op);
/// Likewise, but an added op of the same name gives way. References to that one stay valid.
const Op& replace_op(Op op);

}  // namespace radiance
