#include "command.hpp"

namespace radiance::cli {

void add_scenario(const Command& /*root*/) {}

}  // namespace radiance::cli
