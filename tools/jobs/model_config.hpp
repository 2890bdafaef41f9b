#pragma once

#include "radiance/reference/models.hpp"

namespace radiance {

/// The unsharded sizes of a built-in model, or of the one that a Hugging Face config.json describes. `name` may be that
/// file or its folder. Throws an InputError that names the file and the key at fault.
Model load_model(const std::string& name);

}  // namespace radiance
