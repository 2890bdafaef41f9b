#include "command.hpp"

namespace radiance::cli {

void add_same_bits(const Command& /*root*/) {}

}  // namespace radiance::cli
