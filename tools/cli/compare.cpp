#include "command.hpp"

namespace radiance::cli {

void add_compare(const Command& /*root*/) {}

}  // namespace radiance::cli
