#include "command.hpp"

namespace radiance::cli {

void add_golden(const Command& /*root*/) {}

}  // namespace radiance::cli
