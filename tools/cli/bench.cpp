#include "command.hpp"

namespace radiance::cli {

void add_bench(const Command& /*root*/) {}

}  // namespace radiance::cli
