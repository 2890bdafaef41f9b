#pragma once

#include "ledger.hpp"
#include "radiance/check/scenario.hpp"
#include "radiance/fixtures/fixture.hpp"

namespace radiance::scenario {

/// A step, as the server sees it.
struct Turn {
  const Step& step;
  std::vector<Placed> batch;
  /// What its values are drawn from: a request's name and how many turns that has had. So dropping the steps of others
  /// keeps them.
  std::string request;
  Index number = 0;
};

/// What a server keeps from step to step, and how it makes each kernel's call from that.
class Serving {
 public:
  virtual ~Serving() = default;

  /// Gives the members that the step calls, in order.
  virtual std::vector<std::size_t> begin(const Turn& turn) = 0;
  /// Nothing if the kernel serves no mode that the step needs.
  virtual std::optional<Fixture> call_of(const Turn& turn, std::size_t member) = 0;
  /// Keeps what a kernel left.
  virtual void collect(const Turn& turn, const Call& call) = 0;
  /// Stands in for the kernels that did not do their part.
  virtual void end(const Turn& /*turn*/) {}
  /// Where the step's requests lie, for the report of a failure.
  virtual std::vector<std::string> describe(const Turn& turn, std::size_t member) const = 0;
};

/// For kernels whose state is one slot for each request.
std::unique_ptr<Serving> serve_slots(const Schedule& schedule, const KernelGroup& kernel_group,
                                     const std::vector<Turn>& turns);
/// For kernels that write and read a paged cache.
std::unique_ptr<Serving> serve_pages(const Schedule& schedule, const std::vector<Turn>& turns);

/// The settings with another seed, which `purpose` and `key` pick.
Case reseeded(const Case& settings, std::string_view purpose, Index key);
/// Puts a tensor in place of an operand that was drawn, in the layout that the settings give it.
void replace(const Fixture& drawn, const std::string& operand, const Tensor& tensor, Capture& capture);
/// Puts the model's unchanging weights in place of those that were drawn.
void keep_weights(const Op& op, const Tensors& model, Capture& capture);
/// As a server's `destination.copy_(source)`.
void convert(const Tensor& source, const Tensor& destination);

}  // namespace radiance::scenario
