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

/// Empty unless the op keeps its state in slots.
std::vector<StateUse> state_uses(const Op& op);
/// Whether the op continues live requests, as opposed to taking prompts.
bool decodes(const Op& op);

/// The operands that are pools of pages.
std::vector<Operand> paged_caches(const Op& op);
/// Whether the op finds its sequences' pages through a table.
bool reads_pages(const Op& op);
/// Whether it reads pages, or puts new tokens into them.
bool is_paged(const Op& op);
/// The new tokens' rows that the op puts into a cache: k for k_cache.
std::optional<Operand> rows_of(const Op& op, const std::string& cache);

inline bool carries_state(const Op& op) { return is_paged(op) || !state_uses(op).empty(); }
/// Whether the op comes first in a line-up, and so sets its sizes.
inline bool leads(const Op& op) { return is_paged(op) ? reads_pages(op) : decodes(op); }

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
