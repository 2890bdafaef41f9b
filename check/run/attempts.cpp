#include "attempts.hpp"

#include <fmt/format.h>

#include "radiance/fixtures/plan.hpp"
#include "radiance/reference/catalog.hpp"

namespace radiance {
namespace {

// A request is the run's number, one of these, and the case line. No case line can give gaps as narrow as the last.
constexpr std::string_view explained = "explained", judged = "judged", narrowed = "narrowed";

Case brought_near(Case far, bool keeps_gaps) {
  if (far.settings.contains("slot_reach") && far.settings.at("slot_reach") != "0")
    far.settings["slot_reach"] = keeps_gaps ? "2^24" : "0";
  for (OperandPlan& operand : plan_case(far).operands) {
    if (!sparse_axis(operand.shape, operand.layout.strides(operand.shape))) continue;
    operand.layout.pitch = 0;
    operand.layout.pad = keeps_gaps ? least_unmapped_gap : 0;
    far.settings[(*far.op)[operand.operand].name + ".layout"] = operand.layout.text();
  }
  return far;
}

}  // namespace

std::string Attempts::request(const Case& generated, bool explains) const {
  return fmt::format("{}\n{}\n{}", number_, explains ? explained : judged, generated.text());
}

std::string case_line_of(const std::string& request) { return request.substr(request.rfind('\n') + 1); }

Verdict serve(const std::vector<KernelRun>& runs, Device& device, const std::string& request,
              std::optional<Fixture>& kept) {
  const std::vector<std::string> parts = split(request, "\n");
  const KernelRun& run = runs[parse_integer(parts[0], "the run")];
  JudgeOptions options = run.options.judge;
  if (parts[1] != explained) options.explain = options.detail = false;
  const Case generated = parse_case(find_op(run.kernel.op), case_line_of(request));
  const Fixture fixture = make_fixture(parts[1] == narrowed ? brought_near(generated, true) : generated, kept);
  return run.twin ? try_same_bits(fixture, run.kernel, *run.twin, device, options)
                  : try_kernel(fixture, run.kernel, device, options);
}

Attempt Attempts::wait(const Case& generated, Workers::Ticket ticket) {
  if (run.options.on_case) run.options.on_case(generated.text());
  Attempt attempt{generated, workers.wait(ticket)};
  if (attempt.verdict.is_wrong()) attempt.earlier = earlier_requests();
  if (attempt.verdict.status == Status::crashed && run.options.excuses_gaps) excuse_gaps(attempt);
  return attempt;
}

bool Attempts::is_unsafe_to_repeat(const Verdict& verdict) const {
  return !survives_faults && (contains(verdict.marks, mark::died) || is_hang(verdict));
}

std::vector<std::string> Attempts::earlier_requests() const {
  std::vector<std::string> requests = workers.earlier_requests();
  std::erase_if(requests, [&](const std::string& request) {
    const std::vector<std::string> parts = split(request, "\n");
    return parts[0] != std::to_string(number_) || parts[1] == narrowed;
  });
  return requests;
}

std::optional<Verdict> Attempts::with_narrow_gaps(const Case& far) {
  if (brought_near(far, false).settings == far.settings) return std::nullopt;
  return workers.run(fmt::format("{}\n{}\n{}", number_, narrowed, far.text()));
}

// A kernel that also dies in a gap too narrow for any offset to wrap, and lives without gaps, has not overflowed.
void Attempts::excuse_gaps(Attempt& attempt) {
  const Case& far = attempt.tried;
  if (!contains(with_narrow_gaps(far).value_or(Verdict()).marks, mark::died)) return;
  const Case near = brought_near(far, false);
  Verdict verdict = workers.run(request(near));
  if (verdict.status == Status::crashed) return;
  const bool has_far_slots = far.settings.contains("slot_reach") && far.settings.at("slot_reach") != "0";
  const char* const untested = has_far_slots ? "touches slots that no sequence owns, so far slots were not tested"
                                             : "touches the gaps between rows, so far offsets were not tested";
  const bool were_asked_for = !run.only.empty() || run.options.generate.narrowing.contains("slot_reach");
  if (were_asked_for && !verdict.is_wrong()) {
    attempt.verdict = {.status = Status::declined, .notes = {fmt::format("it {}", untested)}};
  } else {
    attempt = {near, std::move(verdict), earlier_requests(), untested};
  }
}

}  // namespace radiance
