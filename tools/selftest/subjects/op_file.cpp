#include "op_file.hpp"

namespace radiance::selftest {

// The build defines OP_FILES as OP(name) for each file.
namespace files {
#define OP(name) void name(OpFile& file);
OP_FILES
#undef OP
}  // namespace files

std::vector<OpFile> op_files() {
  std::vector<OpFile> all;
#define OP(name) files::name(all.emplace_back(OpFile{#name}));
  OP_FILES
#undef OP
  return all;
}

Subject& OpFile::add(const char* name, HostBody body, const Habits& habits, std::optional<Kind> kind) {
  return subjects.emplace_back(Subject{host_kernel(op, name, std::move(body), habits), kind});
}

StepTrial& OpFile::add_trial(const char* step, HostBody admitted, HostBody refused) {
  return trials.emplace_back(StepTrial{step, host_kernel(op, "admitted", std::move(admitted), {}),
                                       host_kernel(op, "refused", std::move(refused), {})});
}

}  // namespace radiance::selftest
