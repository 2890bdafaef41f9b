#pragma once

#include "radiance/core/cut.hpp"
#include "radiance/core/drawing.hpp"
#include "radiance/core/usage.hpp"

namespace radiance {

/// A way in which index operands arrange an op's data, such as packed sequences or a paged cache. It owns those
/// operands, the axes that they govern and some settings of the case line, and nothing else knows what they mean.
///
/// An op's structures are asked in the order declared, so each can build on the answers of those before it.
class Structure {
 public:
  virtual ~Structure() = default;

  // Generated cases.

  virtual std::vector<SettingSpec> settings() const { return {}; }
  /// Draws its settings, and gives the sizes among them that the generator may turn.
  virtual std::vector<Knob> draw(Drawing& /*drawing*/) const { return {}; }
  /// The classes of its settings.
  virtual std::vector<Trait> traits() const { return {}; }
  /// After `draw`: makes its settings those of a server with this many requests in flight.
  virtual void serve(Drawing& /*drawing*/, Index /*load*/) const {}
  /// Leaves operands enough rows for a huge pitch to reach far, and few enough to be cheap.
  virtual void keep_rows_few(Drawing& /*drawing*/) const {}
  /// Runs once the sizes are settled.
  virtual void finish(Drawing& /*drawing*/) const {}
  /// Sizes its axes, given the free ones. Throws an InputError if the settings contradict each other.
  virtual void plan(const Op& op, const Settings& settings, Sizes& sizes) const = 0;
  /// The elements of one of its operands.
  virtual std::vector<double> indices(const OperandSpec& operand, const Shape& shape, const Settings& settings,
                                      const Sizes& sizes, Random random) const = 0;
  /// Changes its settings to those of a smaller call that fits buffers of these sizes.
  virtual void vary(Settings& /*settings*/, const Sizes& /*sizes*/, Random /*random*/) const {}
  virtual void add_features(const Settings& /*settings*/, Features& /*features*/) const {}
  virtual std::vector<Probe> probes(const Settings& /*settings*/) const { return {}; }

  // Calls.

  /// Checks its operands, sizes those of its axes that are in no shape, and enters what it knows of the batch. Throws
  /// an InputError that names the cause.
  virtual void bind(const Op& op, const Capture& capture, Sizes& sizes, Batch& batch) const = 0;
  /// Each leaves `usage` alone if it has no say over the operand.
  virtual void reads(const Call& /*call*/, Operand /*operand*/, Usage& /*usage*/) const {}
  virtual void writes(const Call& /*call*/, Operand /*operand*/, Usage& /*usage*/) const {}
  /// Names a position along one of its axes. Empty if the axis's item and the number say it all.
  virtual std::string describe(const Call& /*call*/, Operand /*operand*/, Axis /*axis*/, Index /*position*/) const {
    return "";
  }
  /// The value in its index operands that stands for no position.
  virtual Index null_index(const Call& /*call*/) const { return -1; }

  // Parts of calls.

  virtual void cut(const Call& /*call*/, const Portion& /*portion*/, Cut& /*cut*/) const {}
  virtual std::vector<Carry> carries(const Op& /*op*/) const { return {}; }
  /// Sets its operands so that `rest` goes on from where the only sequence of `head` ended. Throws Decline if it
  /// cannot.
  virtual void resume(const Call& /*head*/, Capture& /*rest*/) const {}
};

/// Null if the op has no structure of this kind.
template <class Kind>
const Kind* find_structure(const Op& op) {
  for (const auto& structure : op.structures) {
    if (const auto* found = dynamic_cast<const Kind*>(structure.get())) return found;
  }
  return nullptr;
}

}  // namespace radiance
