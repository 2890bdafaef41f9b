#include "command.hpp"

namespace radiance::cli {

void add_merge(const Command& /*root*/) {}

}  // namespace radiance::cli
