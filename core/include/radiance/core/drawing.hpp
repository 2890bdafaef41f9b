// What the generator and the shrinker share with the structures that draw a part of each case.
#pragma once

#include "radiance/core/op.hpp"

namespace radiance {

struct SettingSpec {
  std::string name;
  std::string doc;
  std::string simplest;
  std::vector<std::string> values;  ///< What the generator picks from, if that is a list.
  bool is_closed = false;           ///< No other value is allowed.
  std::string range;                ///< What the generator draws, in words, if that differs from op to op.
  std::string meaning;              ///< What a report says when the simplest value makes a failing case pass.
  /// Of a setting with a syntax of its own: the usual spelling of a value, or an InputError; and the values that are
  /// one step simpler, the boldest first.
  std::function<std::string(const std::string&)> canonical;
  std::function<std::vector<std::string>(const std::string&)> simpler;
};

/// A case while it is drawn.
struct Drawing {
  Settings& settings;
  const Narrowing& narrowing;
  Random random;
  Random aside{0};        ///< Two words of `random` that are kept for the structures, whether or not they use them.
  Index turn = 0;         ///< Rises by one from case to case.
  std::string stretched;  ///< The knob that this case takes to its end, if any.

  bool is_open(const std::string& name) const { return settings.contains(name) && !narrowing.contains(name); }
  /// Each leaves a setting that is not open as it is.
  void set(const std::string& name, const std::string& value) {
    if (is_open(name)) settings[name] = value;
  }
  void set(const std::string& name, Index value) { set(name, std::to_string(value)); }
};

/// A size that the generator turns up to find faults, and down to fit its budget.
struct Knob {
  std::string name;
  /// How many times its least value the size is, or its largest value would be.
  std::function<Index(bool at_largest)> room;
  std::function<void()> enlarge;
  std::function<void()> halve;
  std::function<bool()> stretch;  ///< Takes the size to its end, if this case allows that.
  bool has_own_turn = false;      ///< Else it takes turns with the others at being stretched.
};

/// When a trait is drawn: before the structures draw, after that, or once the sizes are settled.
enum class Stage : std::uint8_t { settings, structures, layouts };

/// One way in which cases differ, such as a format or the size of an axis. A series meets every pair of classes.
struct Trait {
  struct Class {
    std::string name;  ///< As a report lists it: "x unaligned".
    Condition needs;
    std::function<bool(const Settings&, const Sizes&)> includes;
    /// The sizes are known only at the stage `layouts`.
    std::function<void(Drawing&, const Sizes&)> draw;
    bool is_awkward = false;  ///< It takes a tuned kernel off its fast path.
  };

  std::string setting;  ///< The one that it draws.
  Stage stage = Stage::structures;
  std::string knob;            ///< The one that would take a case out of its class, if any.
  std::vector<Class> classes;  ///< A case is in the first that includes it, if any does.
};

/// A change to a failing case, and what it means if the case then passes.
struct Probe {
  std::string setting;
  std::string value;
  std::string note;
  /// Of a change that completes partial tiles: where those lie, and the note if no other place is wrong.
  std::optional<Axis> axis;
  std::vector<Span> tails;
  std::string note_if_only_tails;
};

/// By name, whether a case has each feature that its op's cases can have.
using Features = std::map<std::string, bool>;
void add_size_features(const std::string& name, const std::vector<Index>& edges, const std::vector<Index>& sizes,
                       Features& features);

/// At an edge, just beside one, or anywhere; never past `most`.
Index draw_size(Random& random, const AxisSpec& axis, Index most);
/// From `least` toward `value`, halving the distance each time.
std::vector<Index> smaller_numbers(Index value, Index least, Index multiple = 1);

}  // namespace radiance
