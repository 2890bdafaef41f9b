#include "command.hpp"

namespace radiance::cli {

void add_selftest(const Command& /*root*/) {}

}  // namespace radiance::cli
