// A serving schedule: what a server asks of its stateful kernels, step by step.
#pragma once

#include "radiance/fixtures/case.hpp"
#include "radiance/reference/lengths.hpp"

namespace radiance {

enum class Action : std::uint8_t { prefill, decode, verify, free };

/// One sequence of a step's batch.
struct Entry {
  std::string request;  ///< Empty for a sequence that only pads the batch.
  Index tokens = 1;
  Index accepted = 1;  ///< How many tokens of a verify step the request keeps.
};

struct Step {
  Action action = Action::prefill;
  std::vector<Entry> entries;
  Index extra_rows = 0;

  /// "verify a=4/2 b=3/3 pad=0 extra_rows=1"
  std::string text() const;
};

/// A kernel that takes part, with its sizes, formats and layouts. The steps supply the lengths.
struct Member {
  std::string kernel;
  Case settings;
};

struct Schedule {
  std::vector<Member> members;
  std::vector<Step> steps;

  /// A line for each member and each step, with `separator` between them.
  std::string text(std::string_view separator = "; ") const;
};

/// Lines end at a newline or a semicolon, and # starts a comment. Throws an InputError that names the line.
Schedule parse_schedule(std::string_view text);

}  // namespace radiance
