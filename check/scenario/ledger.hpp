#pragma once

#include "radiance/check/schedule.hpp"

namespace radiance::scenario {

/// One sequence of a step, as its kernels see it.
struct Placed {
  SequencePlan plan;
  Index seat = 0;    ///< A seat is a request's share of every pool.
  Index cached = 0;  ///< The tokens that its request has kept from earlier steps.
};

/// The scheduler's books: which requests are live, where they sit, and what their last step accepted.
class Ledger {
 public:
  struct Request {
    Index seat = 0;
    Index accepted = 1;
    Index tokens = 0;
  };

  /// Enters a step, and returns its batch. Throws an InputError for a step that no server could take.
  std::vector<Placed> advance(const Step& step);

  const std::map<std::string, Request>& requests() const { return requests_; }

 private:
  Placed place(Action action, const Entry& entry);

  std::map<std::string, Request> requests_;
  std::vector<Index> vacated_;
  Index seats_ = 0;
};

}  // namespace radiance::scenario
