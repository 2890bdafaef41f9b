// Paths of the decode kernels that generated cases do not reach.
#include <algorithm>

#include "radiance/check/execute.hpp"
#include "radiance/device/backend.hpp"
#include "radiance/gtest.hpp"
#include "radiance/reference/catalog.hpp"
#include "support.hpp"

namespace radiance::test {
namespace {

const std::string served_heads = " key_size=128 value_size=128 key_heads=2 ratio=3";

Fixture fixture_of(const std::string& line) { return make_fixture(parse_case(find_op(case_op_name(line)), line)); }

const Kernel& kernel_named(const Backend& backend, const std::string& name) {
  return *std::ranges::find(backend.kernels, name, &Kernel::name);
}

void expect_pass_on_emulator(const std::string& op, const std::string& settings) {
  const Backend backend = open_backend("emulator");
  const Verdict verdict = try_kernel(fixture_of(op + settings), kernel_named(backend, op), *backend.device);
  EXPECT_EQ(verdict.status, Status::pass) << op;
  EXPECT_FALSE(contains(verdict.marks, mark::law_not_tested)) << join(verdict.notes, "; ");
}

// Six sequences take wide bands, and one alone takes narrow ones.
TEST(DecodePath, BandsOfBothSizesGiveTheSameBits) {
  expect_pass_on_emulator("gdn_decode", served_heads + " lengths=1,1,1,1,1,1 law=batch");
  expect_pass_on_emulator("gdn_fused_update", served_heads + " taps=4 lengths=1,1,1,1,1,1 law=batch");
}

TEST(DecodePath, MoreSequencesThanAGridHasLayers) {
  std::string lengths = "1";
  for (int i = 0; i < 65535; ++i) lengths += ",0";
  expect_pass_on_emulator("gdn_decode", " key_size=1 value_size=1 mode=varlen lengths=" + lengths + ",2");
}

Tensor on_device(Device& device, const Tensor& host) {
  const std::shared_ptr<std::byte> memory = device.allocate(host.bytes());
  device.upload(memory.get(), host.data, host.bytes());
  device.synchronize();
  return {host.format, host.shape, host.strides, memory.get(), memory};
}

Tensor integers(const std::vector<double>& values) {
  return Tensor::from_values(Format::i32, {static_cast<Index>(values.size())}, values);
}

// A conv update of two taps admits the next kernel at once, and copies its last token into its state much later. So it
// serves as a slow producer of any 32-bit words.
Launch slow_copy(Device& device, const Tensor& source, const Tensor& destination) {
  constexpr Index tokens = 4000;
  const Index count = source.size();
  const auto repeated = [&](const Shape& shape, const Shape& strides) {
    const Tensor copy = on_device(device, source);
    return Tensor{Format::f32, shape, strides, copy.data, copy.owner};
  };
  return {.operands = {{"x", repeated({tokens, count}, {0, 1})},
                       {"out", repeated({tokens, count}, {0, 1})},
                       {"weight", repeated({count, 2}, {1, 0})},
                       {"conv_state", {Format::f32, {1, count, 1}, {count, 1, 1}, destination.data, {}}},
                       {"cu_seqlens", on_device(device, integers({0, tokens}))},
                       {"slot", on_device(device, integers({0}))}},
          .params = {{"null_slot", "-1"}, {"pad_rows", "free"}, {"activation", "none"}},
          .stream = device.stream()};
}

// When the kernel starts, the operand holds its entries in another order, or slots outside the pool.
void expect_pass_with_late(const Backend& backend, const std::string& op, const std::string& settings,
                           const std::string& operand) {
  Device& device = *backend.device;
  const Fixture fixture = fixture_of(op + served_heads + settings);
  const Tensor slots = fixture.call.capture().inputs.at(operand).clone();
  std::vector<double> rotated = slots.values();
  std::ranges::rotate(rotated, rotated.begin() + 1);
  for (const Tensor& stale : {integers(rotated), integers(std::vector<double>(rotated.size(), 2e9))}) {
    const Kernel& kernel = kernel_named(backend, op);
    Kernel after_producer = kernel;
    after_producer.launch = [&](const Launch& call) {
      const Launch producer = slow_copy(device, slots, call[operand]);
      device.upload(call[operand].data, stale.data, stale.bytes());
      device.deliver_uploads();
      kernel_named(backend, "causal_conv1d_update").launch(producer);
      kernel.launch(call);
      device.synchronize();
    };
    EXPECT_EQ(try_kernel(fixture, after_producer, device).status, Status::pass) << op << settings << ", " << operand;
  }
}

// Only CUDA launches overlap.
TEST(LateSlots, AreHeeded) {
  RADIANCE_OPEN_OR_SKIP(backend, open_backend("cuda"));
  for (const std::string lengths : {" lengths=1,1,1", " lengths=1,1p,1,1,1,1,1,1"}) {
    expect_pass_with_late(backend, "gdn_decode", lengths, "slot");
    expect_pass_with_late(backend, "gdn_fused_update", " taps=4" + lengths, "slot");
    expect_pass_with_late(backend, "gdn_fused_update", " taps=4" + lengths, "conv_slot");
  }
}

}  // namespace
}  // namespace radiance::test
