#include "command.hpp"

namespace radiance::cli {

void add_replay(const Command& /*root*/) {}

}  // namespace radiance::cli
