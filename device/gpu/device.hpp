#pragma once

#include "card.hpp"
#include "module.hpp"

namespace radiance::gpu {

/// It opens its context on first use.
std::shared_ptr<Device> make_device(driver::Driver driver, Card card, Scatter scatter);

}  // namespace radiance::gpu
