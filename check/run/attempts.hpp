// One kernel's cases on their way to the workers and back.
#pragma once

#include "radiance/check/run.hpp"

namespace radiance {

struct Attempt {
  Case tried;  ///< The case that was asked for, or else that case without its gaps.
  Verdict verdict;
  std::vector<std::string> earlier;  ///< Of a failure: the kernel's requests that its process had served before.
  std::string untested;              ///< Why the gaps were taken out, if they were.
};

class Attempts {
 public:
  Attempts(const KernelRun& run, Index number, Workers& workers) : run(run), workers(workers), number_(number) {}

  std::string request(const Case& generated, bool explains = true) const;
  Workers::Ticket submit(const Case& generated, bool explains = true, double time_scale = 1) {
    return workers.submit(request(generated, explains), time_scale);
  }
  Attempt wait(const Case& generated, Workers::Ticket ticket);
  /// With far rows and slots moved so near that no offset can overflow, though unmapped memory still parts them. None
  /// if the case has neither.
  std::optional<Verdict> with_narrow_gaps(const Case& far);
  bool is_unsafe_to_repeat(const Verdict& verdict) const;

  const KernelRun& run;
  Workers& workers;
  bool survives_faults = true;  ///< As the device says.

 private:
  std::vector<std::string> earlier_requests() const;
  void excuse_gaps(Attempt& attempt);

  Index number_;
};

/// What a worker does with a request. `kept` is as for make_fixture.
Verdict serve(const std::vector<KernelRun>& runs, Device& device, const std::string& request,
              std::optional<Fixture>& kept);
std::string case_line_of(const std::string& request);

}  // namespace radiance
