#include <algorithm>
#include <array>
#include <charconv>

#include "hdf5.hpp"
#include "radiance/golden/graph_text.hpp"

namespace radiance::golden {
namespace {

constexpr std::string_view doing = "write the capture";

void write_attribute(hid_t object, const std::string& name, hid_t type, hid_t space, const void* value) {
  checked(H5Awrite(Handle(H5Acreate2(object, name.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT), doing), type, value),
          doing);
}

void write_text(hid_t object, const std::string& name, const std::string& text) {
  const Handle type(H5Tcopy(H5T_C_S1), doing);
  H5Tset_size(type, H5T_VARIABLE);
  H5Tset_cset(type, H5T_CSET_UTF8);
  const char* const characters = text.c_str();
  write_attribute(object, name, type, Handle(H5Screate(H5S_SCALAR), doing), static_cast<const void*>(&characters));
}

// A setting that is a number is stored as one, as h5py would.
void write_setting(hid_t object, const std::string& name, const std::string& text) {
  const auto write_number = [&](auto number, hid_t type) {
    std::array<char, 32> printed{};
    std::from_chars(text.data(), text.data() + text.size(), number);
    if (std::string(printed.data(), std::to_chars(printed.begin(), printed.end(), number).ptr) != text) return false;
    write_attribute(object, name, type, Handle(H5Screate(H5S_SCALAR), doing), &number);
    return true;
  };
  if (!write_number(Index{}, H5T_NATIVE_INT64) && !write_number(double{}, H5T_NATIVE_DOUBLE))
    write_text(object, name, text);
}

void write_integers(hid_t object, const std::string& name, const std::vector<Index>& values) {
  const hsize_t count = values.size();
  write_attribute(object, name, H5T_NATIVE_INT64, Handle(H5Screate_simple(1, &count, nullptr), doing), values.data());
}

// Formats that HDF5 lacks are raw bits.
hid_t new_storage_type(Format format) {
  if (format == Format::f16) {
    // The type that h5py knows as float16.
    const hid_t half = H5Tcopy(H5T_IEEE_F32LE);
    H5Tset_fields(half, 15, 10, 5, 0, 10);
    H5Tset_size(half, 2);
    H5Tset_ebias(half, 15);
    return half;
  }
  if (format == Format::f32) return H5Tcopy(H5T_IEEE_F32LE);
  if (format == Format::f64) return H5Tcopy(H5T_IEEE_F64LE);
  if (format == Format::i8) return H5Tcopy(H5T_STD_I8LE);
  if (format == Format::i32) return H5Tcopy(H5T_STD_I32LE);
  if (format == Format::i64) return H5Tcopy(H5T_STD_I64LE);
  return H5Tcopy(info(format).bytes == 2 ? H5T_STD_U16LE : H5T_STD_U8LE);
}

void ask_for_compression(hid_t creation, const Tensor& tensor) {
  // A chunk index takes over 2 kB.
  if (tensor.bytes() < 4096) return;
  std::vector<hsize_t> chunk(tensor.shape.size());
  hsize_t room = (4 << 20) / tensor.element_bytes();
  for (std::size_t axis = chunk.size(); axis-- > 0; room /= chunk[axis]) {
    chunk[axis] = std::min<hsize_t>(room, tensor.shape[axis]);
  }
  checked(H5Pset_chunk(creation, static_cast<int>(chunk.size()), chunk.data()), doing);
  checked(H5Pset_shuffle(creation), doing);
  checked(H5Pset_deflate(creation, 6), doing);
}

hid_t write_tensor(hid_t file, const std::string& key, const Tensor& tensor, Purpose purpose) {
  allow_work_on(tensor.bytes());
  const std::vector<hsize_t> extents(tensor.shape.begin(), tensor.shape.end());
  const Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr), doing);
  const Handle type(new_storage_type(tensor.format), doing);
  const Handle creation(H5Pcreate(H5P_DATASET_CREATE), doing);
  H5Pset_obj_track_times(creation, false);
  if (purpose == Purpose::fixture) ask_for_compression(creation, tensor);
  const hid_t dataset = checked(H5Dcreate2(file, key.c_str(), type, space, H5P_DEFAULT, creation, H5P_DEFAULT), doing);
  checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, (tensor.is_dense() ? tensor : tensor.clone()).data),
          doing);
  checked(H5Dflush(dataset), doing);
  write_text(dataset, "dtype", std::string(name(tensor.format)));
  return dataset;
}

void write_group(hid_t file, const char* name, const Settings& settings = {}) {
  const Handle group(H5Gcreate2(file, name, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), doing);
  for (const auto& [key, value] : settings) write_setting(group, key, value);
}

void write_file(const Capture& capture, const std::filesystem::path& path, Purpose purpose) {
  // The format of HDF5 1.8 is compact, allows attributes over 64 kB, and opens in every later release.
  const Handle access(H5Pcreate(H5P_FILE_ACCESS), doing);
  H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18);
  const hid_t file = checked(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access), doing);
  write_text(file, "op", capture.op);
  write_setting(file, "format_version", std::to_string(format_version_of(capture)));
  if (capture.graph) write_text(file, "graph", to_text(*capture.graph));
  write_group(file, "params", capture.params);
  write_group(file, "meta", capture.meta);
  write_group(file, "inputs");
  write_group(file, "outputs");
  for_each_operand(capture, [&](const std::string& key, const std::string& operand, const Tensor& tensor) {
    const Handle dataset(write_tensor(file, key, tensor, purpose), doing);
    if (capture.strides.contains(operand)) write_integers(dataset, "strides", capture.strides.at(operand));
    if (!capture.pool_rests.contains(operand)) return;
    const PoolRest& rest = capture.pool_rests.at(operand);
    const bool is_before = key.starts_with("inputs/");
    if (is_before) write_integers(dataset, "kept_slots", rest.kept_slots);
    write_text(dataset, "rest_checksum", is_before ? rest.checksum_before : rest.checksum_after);
  });
  checked(H5Fclose(file), doing);
}

}  // namespace

void write_hdf5(const Capture& capture, const std::filesystem::path& path, Purpose purpose) {
  run_in_child([&](int) {
    write_file(capture, path, purpose);
    return std::string();
  });
}

}  // namespace radiance::golden
