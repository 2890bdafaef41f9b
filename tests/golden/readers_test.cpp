#include <sys/stat.h>

#include "samples.hpp"

namespace radiance::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Values = std::vector<double>;

class Files : public ::testing::Test {
 protected:
  Tensor tensor(const std::string& contents, const std::string& suffix = "") {
    return read_tensor(save(folder / "tensor", contents) + suffix);
  }
  std::string refusal(const std::string& contents, const std::string& suffix = "") {
    return complaint([&] { tensor(contents, suffix); });
  }

  TemporaryFolder folder;
};

TEST_F(Files, NpyInEitherByteOrderAndEitherAxisOrder) {
  EXPECT_EQ(tensor(npy(">f2", "(2,)", "\x3C\x00\xC0\x00"s)).values(), (Values{1, -2}));
  EXPECT_EQ(tensor(npy("<f2", "(2,)", "\x00\x3C\x00\xC0"s)).values(), (Values{1, -2}));
  const Tensor columns = tensor(npy("|u1", "(2, 3)", "\1\4\2\5\3\6", true));
  EXPECT_EQ(columns.values(), (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_TRUE(columns.is_dense());
  EXPECT_EQ(tensor(npy("|i1", "()", "\xFF")).values(), Values{-1});
}

TEST_F(Files, SixteenBitsAreBf16OnlyWhenSomethingSaysSo) {
  const std::string one = "\x80\x3F";
  EXPECT_EQ(tensor(npy("<V2", "(1,)", one)).format, Format::bf16);
  EXPECT_EQ(tensor(npy("<i2", "(1,)", one), ":torch.bfloat16").values(), Values{1});
  EXPECT_TRUE(mentions(refusal(npy("<u2", "(1,)", one)), "uint16 with no dtype"));
  EXPECT_TRUE(mentions(refusal(npy("<f2", "(1,)", one), ":bf16"), "stored as f16"));
}

TEST_F(Files, WidenedValuesAreNarrowedButNeverRounded) {
  const Tensor narrowed = tensor(npy("<f4", "(2,)", "\0\0\x80\x3F\0\0\xC1\x7F"s), ":bf16");
  EXPECT_EQ(bytes_of(narrowed), "\x80\x3F\xC1\x7F");
  EXPECT_TRUE(mentions(refusal(npy("<f4", "(1,)", "\1\0\x80\x3F"s), ":bf16"), "not exact in bf16"));
  EXPECT_TRUE(mentions(refusal(npy("<i8", "(1,)", little_endian(1ULL << 32, 8)), ":i32"), "not exact in i32"));
}

TEST_F(Files, RawBytesMustFillTheirShape) {
  EXPECT_EQ(tensor("\x80\x3F\x00\x40"s, ":bf16:2x1").values(), (Values{1, 2}));
  EXPECT_TRUE(mentions(refusal("abcd", ":bf16:3"), "takes 6 bytes, but the file has 4"));
  EXPECT_TRUE(mentions(refusal("abcd"), "FILE:DTYPE:SHAPE"));
}

TEST_F(Files, KeysSelectTensorsEvenAfterAColonInTheName) {
  const std::string path = save(folder / "12:30.safetensors", safetensors(R"({
      "a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
      "b": {"dtype": "F4", "shape": [2], "data_offsets": [1, 2]}})",
                                                                          "\7\x21"));
  EXPECT_EQ(read_tensor(path + ":a").values(), Values{7});
  EXPECT_EQ(read_tensor(path, {"c", "b"}).shape, Shape{1});
  EXPECT_EQ(read_tensors(path).size(), 2);
  EXPECT_FALSE(is_capture(path));
  EXPECT_TRUE(mentions(complaint([&] { read_tensor(path); }), "its keys are a, b"));
  EXPECT_TRUE(mentions(complaint([&] { read_tensor(path + ":c"); }), "no tensor 'c'"));
}

TEST_F(Files, BrokenFilesNameTheCause) {
  const auto entry = [](std::string_view shape, std::string_view offsets) {
    return fmt::format(R"({{"x": {{"dtype": "F32", "shape": {}, "data_offsets": {}}}}})", shape, offsets);
  };
  const std::vector<std::pair<std::string, std::string>> files{
      {"", "empty"},
      {npy("<f4", "(3,)", "abcd"), "truncated"},
      {npy("<f4", "(4294967296, 4294967296)", "abcd"), "too large"},
      {npy("<f4", "(1099511627776, 0)", ""), "too large"},
      {npy("<f4", "(-1,)", "abcd"), "impossible shape"},
      {npy("|O", "(1,)", "\x80\x04"), "pickled"},
      {npy("<c8", "(1,)", "abcdefgh"), "'<c8'"},
      {"\x80\x02\x8a\x0a a legacy torch.save", "radiance_oracle convert"},
      {"PK\3\4 and nothing more", "zip directory"},
      {"\x89HDF\r\n\x1a\n and nothing more", "HDF5"},
      {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
      {little_endian(1ULL << 40, 8) + "{}", "truncated"},
      {safetensors("{oops"), "not a valid JSON"},
      {safetensors("{\"x\":" + std::string(100'000, '[')), "nests"},
      {safetensors(entry("[1]", "[0, 400]"), "abcd"), "truncated"},
      {safetensors(entry("[2]", "[0, 4]"), "abcd"), "takes 8 bytes"},
      {safetensors(entry("[1]", "[4, 8]"), "abcdefgh"), "gap"},
      {safetensors(entry("[1.5]", "[0, 4]"), "abcd"), "whole numbers"},
      {safetensors(R"({"__metadata__": {"op": "l2norm", "format_version": "3"}})"), "format_version 3"},
  };
  for (const auto& [contents, cause] : files) EXPECT_TRUE(mentions(refusal(contents), cause));
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(mentions(complaint([&] { read_capture(folder / "pipe"); }), "not a regular file"));
}

TEST_F(Files, ACompactedPoolNeedsASlotNumberForEachSlot) {
  Capture capture = right_capture("causal_conv1d_update channels=4");
  capture.pool_rests["conv_state"] = {{0, 5, 9, 11, 12, 13, 14}, "a", "a"};
  write_capture(capture, folder / "call.h5");
  EXPECT_TRUE(mentions(complaint([&] { read_capture(folder / "call.h5"); }), "lists 7 kept slots"));
}

TEST_F(Files, FoldersAreListedInNaturalOrderWithoutHiddenFiles) {
  fs::create_directories(folder / "rank2");
  fs::create_directories(folder / "rank10");
  fs::create_directory_symlink(folder.path(), folder / "rank2/loop");
  const std::vector<fs::path> expected{folder / "rank2/9.safetensors", folder / "rank2/010.h5",
                                       folder / "rank2/11.hdf5", folder / "rank10/1.h5"};
  for (const fs::path& path : expected) save(path, "");
  for (const char* name : {".12.h5", "notes.txt"}) save(folder / name, "");
  EXPECT_EQ(find_captures({folder.path()}), expected);
}

TEST_F(Files, AFailedOrRefusedWriteLeavesWhatWasThere) {
  const std::string path = save(folder / "call.h5", "precious");
  EXPECT_TRUE(mentions(complaint([&] { write_capture(right_capture("l2norm"), path); }), "exists already"));
  const auto fail = [](const fs::path& temporary) { throw InputError(save(temporary, "half")); };
  EXPECT_THROW(write_atomically(path, Existing::replace, fail), InputError);
  EXPECT_EQ(read_file(path), "precious");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Files, RecordingsArePrivateAndFixturesFollowTheUmask) {
  const mode_t earlier = umask(022);
  write_capture(right_capture("l2norm"), folder / "recording.h5");
  write_capture(right_capture("l2norm"), folder / "fixture.h5", Existing::refuse, Purpose::fixture);
  umask(earlier);
  EXPECT_EQ(fs::status(folder / "recording.h5").permissions(), fs::perms{0600});
  EXPECT_EQ(fs::status(folder / "fixture.h5").permissions(), fs::perms{0644});
}

}  // namespace
}  // namespace radiance::test
