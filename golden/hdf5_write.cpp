#include <charconv>

#include "hdf5.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::hdf5 {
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
hid_t storage_type(Format format) {
  if (format == Format::f32) return H5T_IEEE_F32LE;
  if (format == Format::f64) return H5T_IEEE_F64LE;
  if (format == Format::i32) return H5T_STD_I32LE;
  if (format == Format::i64) return H5T_STD_I64LE;
  return info(format).bytes == 2 ? H5T_STD_U16LE : H5T_STD_U8LE;
}

void write_tensors(hid_t file, const char* name, const Tensors& tensors, const Capture& capture) {
  const Handle group(H5Gcreate2(file, name, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), doing);
  for (const auto& [operand, tensor] : tensors) {
    const std::vector<hsize_t> extents(tensor.shape.begin(), tensor.shape.end());
    const Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr), doing);
    const hid_t type = storage_type(tensor.format);
    const Handle dataset(H5Dcreate2(group, operand.c_str(), type, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), doing);
    checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, (tensor.is_dense() ? tensor : tensor.clone()).data),
            doing);
    write_text(dataset, "dtype", std::string(radiance::name(tensor.format)));
    if (capture.strides.contains(operand)) write_integers(dataset, "strides", capture.strides.at(operand));
  }
}

}  // namespace

void write(const Capture& capture, const std::filesystem::path& path) {
  const auto held = lock();
  const Handle file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT), doing);
  write_text(file, "op", capture.op);
  write_setting(file, "format_version", std::to_string(capture_format_version));
  for (const auto& [name, settings] : {std::pair{"params", &capture.params}, {"meta", &capture.meta}}) {
    const Handle group(H5Gcreate2(file, name, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), doing);
    for (const auto& [key, value] : *settings) write_setting(group, key, value);
  }
  write_tensors(file, "inputs", capture.inputs, capture);
  write_tensors(file, "outputs", capture.outputs, capture);
  checked(H5Fflush(file, H5F_SCOPE_GLOBAL), doing);
}

}  // namespace radiance::hdf5
