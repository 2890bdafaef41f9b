// How an op carries state from call to call, read from its declaration.
#pragma once

#include "radiance/core/kernel.hpp"
#include "radiance/fixtures/case.hpp"
#include "radiance/reference/lengths.hpp"

namespace radiance::scenario {

struct StateUse {
  std::string pool;  ///< Names the axes of one slot. Ops that agree on it share the pool.
  Operand read;
  Operand written;

  /// If not, the op takes initial_state and gives final_state, and the server copies them from and to the pool.
  bool in_place() const { return read.id == written.id; }
};

/// Empty if the op carries no state.
std::vector<StateUse> state_uses(const Op& op);
/// Whether the op continues live requests, as opposed to taking prompts.
bool decodes(const Op& op);

/// The settings for one batch: `settings` with those lengths, in a mode that has the operands which they need. Nothing
/// if the kernel serves no such mode.
std::optional<Case> case_for(Case settings, const Narrowing& serves, std::vector<SequencePlan> sequences,
                             bool speculates);

/// Whether a partner's setting must equal that of the line-up's first kernel.
bool is_shared(const Op& partner, const std::string& setting);
/// The value of each setting of `partner` that follows from the first kernel's.
Settings shared_settings(const Case& first, const Op& partner);
/// What the first kernel serves, narrowed to what its partners can follow. Throws an InputError if that is nothing.
Narrowing jointly_served(const std::vector<const Kernel*>& kernel_group);
/// The part of the narrowing that applies to the op.
Narrowing restricted_to(const Op& op, Narrowing narrowing);

}  // namespace radiance::scenario
