#pragma once

#include "card.hpp"
#include "module.hpp"

namespace radiance::gpu {

/// It opens its context on first use.
std::shared_ptr<Device> make_device(driver::Driver driver, Card card, decltype(Module::scatter) scatter);

}  // namespace radiance::gpu
