#include "command.hpp"

namespace radiance::cli {

void add_pack(const Command& /*root*/) {}

}  // namespace radiance::cli
