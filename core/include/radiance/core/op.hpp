#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "radiance/core/random.hpp"
#include "radiance/core/region.hpp"
#include "radiance/core/settings.hpp"

namespace radiance {

class Call;
class Frame;
class Structure;
class Graph;
struct Capture;

/// Handles into an Op. They are small values, so a misspelt name is a compile error.
struct Axis {
  int id = -1;
};
struct Param {
  int id = -1;
};

/// The value of each axis of an op.
struct Sizes {
  std::vector<Index> values;
  Settings params;  ///< Of the call, for the formulas that depend on one.

  Index operator[](Axis axis) const { return values[axis.id]; }
};
using Formula = std::function<Index(const Sizes&)>;

/// Ties a free axis to other free axes, or to parameters.
struct AxisRule {
  std::string text;  ///< What the size must be: "at most experts".
  Formula nearest;   ///< The allowed size that is closest to the present one.
};

/// An axis is derived from others, or owned by a structure, or else free: a setting of the case line.
struct AxisSpec {
  std::string name;
  std::string item;  ///< What a report calls one position: "channel".
  std::string doc;
  Index min = 1;  ///< Binds every call, as does `multiple`.
  Index max = 1;  ///< Binds the generator only.
  Index multiple = 1;
  std::vector<Index> edges;  ///< Sizes where kernels change tile or path. The generator draws at and around them.
  double on_edge = 0.3;      ///< How often it draws an edge itself.
  Formula formula;           ///< Of a derived axis.
  Formula infer;             ///< Recovers an axis that appears in no shape from those that do.
  /// Of a derived axis that packs others: its pieces end to end, each in C order.
  std::vector<std::vector<Axis>> parts;
  std::optional<AxisRule> rule;  ///< Binds every call.
  const Structure* owner = nullptr;

  bool is_free() const { return !formula && owner == nullptr; }
};

/// Holds when `setting` has one of `values`, or when no setting is named.
struct Condition {
  std::string setting;
  std::vector<std::string> values;
};

/// One shape that an operand can have.
struct Form {
  std::vector<Axis> axes;
  Condition when;

  /// Where the axis is in the shape, if it is.
  std::optional<Index> find(Axis axis) const;
};

/// A state is updated in place, so a call has it among both its inputs and its outputs.
enum class Direction : std::uint8_t { input, output, state };

/// The layouts that serving gives an operand. Each includes those before it.
enum class Strides : std::uint8_t {
  dense,       ///< Dense, though perhaps unaligned.
  pitched,     ///< Free outer strides; the last axis is contiguous. A vector has a free stride.
  transposed,  ///< The last two axes may be swapped in memory.
  any,         ///< The innermost stride is free too.
};

/// What a fill function may use to draw one row of an operand.
struct Draw {
  const Settings& settings;
  const Sizes& sizes;
  Format format;
  const Shape& index;  ///< Of the row's first element.
  Index position;      ///< Of the token within its sequence; 0 for an operand without tokens.
  Random shared;       ///< The same for every row and operand of the case.
  Random operand;      ///< The same for every row of this operand.
  Random random;       ///< This row's own.
};
/// Writes the values of one row. They are rounded to the operand's format; a format of one byte takes its codes.
using Fill = std::function<void(Draw&, std::span<double>)>;

struct OperandSpec {
  std::string name;
  std::string doc;
  Direction direction = Direction::input;
  std::vector<Form> forms;
  /// Of generated cases: a format, or a choice whose value is one (or names another choice).
  std::string format;
  Strides strides = Strides::pitched;
  Fill fill;
  bool optional = false;
  Condition present;                 ///< When generated cases carry an optional operand.
  const Structure* owner = nullptr;  ///< Of an index operand that a structure draws and checks.
  /// Of an output: a value past the format's range becomes its largest, not an infinity or NaN.
  bool saturates = false;
  /// Of an integer operand: the axis whose positions it holds. An input is checked against it, and needs no fill.
  std::optional<Axis> indexes;
  bool distinct = false;  ///< Generated cases give no position of `indexes` twice.
  /// Of a cache: generated cases may also swap its second and third axes in memory, and leave a gap after each row.
  bool permutes = false;
  bool opt_in = false;  ///< As for a parameter. It is optional, and a kernel that takes it serves NAME=yes.
};

/// A setting of generated cases with listed values. The first is the simplest; repeats are drawn more often.
struct ChoiceSpec {
  std::string name;
  std::string doc;
  std::vector<std::string> values;
  bool steers_values = false;  ///< It changes only the inputs' values, and the first choice lets most of them matter.
};

enum class ParamType : std::uint8_t { word, integer, real };

/// A scalar of the op. `values` are what the generator draws, the default first; a word has no others
/// unless `parse` takes them.
struct ParamSpec {
  std::string name;
  std::string doc;
  ParamType type = ParamType::word;
  std::vector<std::string> values;
  std::function<double(const Sizes&)> automatic;  ///< What the value "auto" means.
  Settings synonyms;
  /// Of free text: its usual spelling, which has no blanks. Throws an InputError if the text means nothing.
  std::function<std::string(const std::string&)> parse;
  /// For a parameter that was added after the op's release: a kernel gets only its default, unless it serves others.
  bool opt_in = false;
};

/// One departure from plain arithmetic, in which everything is f32 until the output is rounded to nearest even.
struct StepSpec {
  std::string name;
  std::string doc;
  /// If set: whether the step can change anything in a call. It saves trying recipes that cannot differ.
  std::function<bool(const Call&)> matters;
};

/// The sizes of a served model on one rank, by name.
using Model = std::map<std::string, Index>;

/// Everything that the oracle knows of an op. Generation, shrinking, judging, file I/O and the docs all walk this.
struct Op {
  std::string name;
  std::string summary;
  std::string formula;
  std::vector<AxisSpec> axes;
  std::vector<OperandSpec> operands;
  std::vector<ParamSpec> params;
  std::vector<ChoiceSpec> choices;
  std::vector<StepSpec> steps;
  /// Recipes that mainstream kernels are known to use, in the order tried. Other steps must be asked for.
  std::vector<std::string> recipes = {"plain"};
  std::vector<std::shared_ptr<const Structure>> structures;
  /// If set: throws an InputError for a call that breaks a rule which the rest of the declaration cannot state.
  std::function<void(const Call&)> validate;
  /// Whether every right kernel gives a non-finite result where exact arithmetic does.
  bool propagates_nan = false;
  /// Whether the bounds of a first pass may lie within the true ones, so that its failures prove nothing.
  bool has_narrow_first_pass = false;
  /// Work beyond touching the operands, in the same unit as one element.
  Formula work;
  /// The settings that make a case model-shaped. `tokens` is the length of a prefill.
  std::function<Narrowing(const Model&, Index tokens)> preset;
  std::function<void(Frame&)> reference;
  /// Of a traced function: the graph of a call, which its capture then carries.
  std::function<std::shared_ptr<const Graph>(const Capture&)> graph;

  const OperandSpec& operator[](Operand operand) const { return operands[operand.id]; }
  const AxisSpec& operator[](Axis axis) const { return axes[axis.id]; }
  std::optional<Operand> find_operand(std::string_view wanted) const;
  std::optional<Axis> find_axis(std::string_view wanted) const;
  const ParamSpec* find_param(std::string_view wanted) const;
  /// The first axis of the first result. An input that lacks it is a weight, whose values must not depend on its size.
  std::optional<Axis> batch_axis() const;
  /// Of a pool: the structure's operand that holds positions along its first axis.
  std::optional<Operand> table_of(const OperandSpec& pool) const;
  /// The formats that generated cases give the operand. A recorded call may use others of the same domain.
  std::vector<Format> formats_of(const OperandSpec& operand) const;
  /// The setting of each opt-in parameter and operand, with the one value that kernels get unless they serve others.
  Narrowing opt_in_defaults() const;
};

bool holds(const Condition& condition, const Settings& settings);
/// The first form whose condition holds.
const Form& form_of(const OperandSpec& operand, const Settings& settings);
Shape shape_of(const Form& form, const Sizes& sizes);
/// "[tokens, channels]"
std::string to_string(const Op& op, const Form& form);

}  // namespace radiance
