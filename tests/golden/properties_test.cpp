#include <rapidcheck.h>

#include "samples.hpp"

namespace radiance::test {
namespace {

template <class Property>
void check_seeded(int cases, const Property& property) {
  rc::detail::TestParams params;
  params.seed = 20'250'101;
  params.maxSuccess = cases;
  const rc::detail::TestResult result = rc::detail::checkTestable(property, rc::detail::TestMetadata(), params);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

Index below(Index limit) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<Index>(0, limit)); }

Tensor any_tensor(Shape shape) {
  for (Index axes = below(3); axes > 0; --axes) shape.push_back(below(40));
  Tensor tensor = Tensor::allocate(all_formats()[below(std::ssize(all_formats()))].format, shape);
  Random random(below(1000));
  for (Index i = 0; i < tensor.bytes(); ++i) tensor.data[i] = static_cast<std::byte>(random.bits());
  return tensor;
}

Capture any_capture() {
  return {.op = "any",
          .params = {{"eps", "1e-06"}, {"null_slot", "-1"}, {"activation", "silu"}},
          .meta = {{"source", "\"quoted\" <b>\\ \xC3\xA9\n"}, {"version", "2.10"}, {"step", "007"}},
          .inputs = {{"x", any_tensor({})}, {"pool", any_tensor({2, 3})}},
          .outputs = {{"pool", any_tensor({2, 3})}},
          .strides = {{"pool", {8192, 1}}},
          .pool_rests = {{"pool", {{0, below(1'000'000)}, "18446744073709551615", "00ff"}}}};
}

std::string any_path(const TemporaryFolder& folder) { return folder / (below(2) == 0 ? "c.h5" : "c.safetensors"); }

TEST(FileProperty, ACaptureComesBackBitForBit) {
  const TemporaryFolder folder;
  check_seeded(60, [&] {
    const Capture written = any_capture();
    const std::string path = any_path(folder);
    write_capture(written, path, Existing::replace, below(2) == 0 ? Purpose::recording : Purpose::fixture);
    const Capture read = read_capture(path);
    const auto& [slots, before, after] = read.pool_rests.at("pool");
    const PoolRest& rest = written.pool_rests.at("pool");
    RC_ASSERT(same_tensors(read.inputs, written.inputs) && same_tensors(read.outputs, written.outputs));
    RC_ASSERT(read.params == written.params && read.meta == written.meta && read.strides == written.strides);
    RC_ASSERT(slots == rest.kept_slots && before == rest.checksum_before && after == rest.checksum_after);
  });
}

TEST(FileProperty, ATruncatedFileIsRefused) {
  const TemporaryFolder folder;
  check_seeded(60, [&] {
    const std::string path = any_path(folder);
    write_capture(any_capture(), path, Existing::replace);
    std::filesystem::resize_file(path, below(static_cast<Index>(std::filesystem::file_size(path))));
    RC_ASSERT_THROWS_AS(read_capture(path), InputError);
  });
}

TEST(FileProperty, ADamagedFileIsReadWholeOrRefused) {
  const TemporaryFolder folder;
  write_capture(right_capture("skinny_gemm m=2 n=3 k=8"), folder / "c.safetensors");
  // The format that h5py writes has no checksums, so damage reaches deep into the library.
  const std::vector<std::string> samples{read_file(source_dir() / "tests/golden/version1.h5"),
                                         read_file(folder / "c.safetensors"), npy("<f4", "(1, 2)", "abcdefgh", true)};
  int refused = 0;
  check_seeded(400, [&] {
    std::string contents = samples[below(std::ssize(samples))];
    for (Index edits = 1 + below(8); edits > 0; --edits)
      contents[below(std::ssize(contents))] = static_cast<char>(below(256));
    try {
      for (const auto& [key, tensor] : read_tensors(save(folder / "damaged", contents))) {
        RC_ASSERT(same_bits(tensor, tensor.clone()));
      }
    } catch (const InputError&) {
      ++refused;
    }
  });
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace radiance::test
