// What an op's own self-test file is written with. families/FAMILY/OP.cpp defines `void files::OP(OpFile& file)`, and
// the build finds it by its name.
#pragma once

#include "../kernels/host.hpp"
#include "table.hpp"

namespace radiance::selftest {

/// Shows that a recipe step admits one kernel, and still refuses another.
struct StepTrial {
  std::string step;
  Kernel admitted;
  Kernel refused;
  std::string others;     ///< The recipe's other steps.
  bool is_needed = true;  ///< Whether the admitted kernel fails without the step.
  Narrowing narrowing;    ///< Cases in which the step shows.
};

struct OpFile {
  std::string op;
  HostBody plain;
  Subjects subjects;
  /// One for each of the op's own steps. One for a step of every op replaces the usual trial.
  std::vector<StepTrial> trials;

  Subject& add(const char* name, HostBody body, const Habits& habits, std::optional<Kind> kind = {});
  StepTrial& add_trial(const char* step, HostBody admitted, HostBody refused);
};

std::vector<OpFile> op_files();

/// Adds kernels that differ in their knobs. The default knobs must make a right one, which is added as OP/plain.
template <class Knobs>
class Variants {
 public:
  using Body = void (*)(const Host&, const Knobs&);

  Variants(OpFile& file, Body body) : file_(file), body_(body) {
    file.plain = with({});
    legal("plain", {});
  }

  Subject& fault(Kind kind, const char* name, const Knobs& knobs, const Habits& habits = {}) const {
    return file_.add(name, with(knobs), habits, kind);
  }
  Subject& legal(const char* name, const Knobs& knobs, const Habits& habits = {}) const {
    return file_.add(name, with(knobs), habits);
  }
  StepTrial& step(const char* name, const Knobs& admitted, const Knobs& refused) const {
    return file_.add_trial(name, with(admitted), with(refused));
  }

 private:
  HostBody with(const Knobs& knobs) const {
    return [body = body_, knobs](const Host& host) { body(host, knobs); };
  }

  OpFile& file_;
  Body body_;
};

}  // namespace radiance::selftest
