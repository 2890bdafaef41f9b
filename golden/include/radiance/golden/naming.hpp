#pragma once

#include <string>

#include "radiance/core/error.hpp"

namespace radiance {

/// Runs `work`, and puts `subject` in front of the message of an InputError.
template <class Work>
auto naming(const std::string& subject, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError(subject + ": " + error.what());
  }
}

}  // namespace radiance
