#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "hdf5.hpp"
#include "radiance/core/error.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::hdf5 {
namespace {

// Numbers become text, and the elements of an array are joined by commas.
std::string attribute_text(hid_t attribute, const std::string& doing) {
  const Handle type(H5Aget_type(attribute), doing);
  const Handle space(H5Aget_space(attribute), doing);
  const auto count = static_cast<std::size_t>(checked(H5Sget_simple_extent_npoints(space), doing));
  std::vector<std::string> pieces;
  if (count == 0) return "";
  if (H5Tget_class(type) == H5T_STRING && H5Tis_variable_str(type) > 0) {
    std::vector<char*> texts(count);
    checked(H5Aread(attribute, type, static_cast<void*>(texts.data())), doing);
    for (char* text : texts) {
      pieces.emplace_back(text != nullptr ? text : "");
      H5free_memory(text);
    }
  } else if (H5Tget_class(type) == H5T_STRING) {
    const std::size_t width = H5Tget_size(type);
    std::string texts(count * width, '\0');
    checked(H5Aread(attribute, type, texts.data()), doing);
    for (std::size_t i = 0; i < count; ++i) pieces.emplace_back(texts.substr(i * width, width).c_str());
  } else if (H5Tget_class(type) == H5T_FLOAT) {
    std::vector<double> numbers(count);
    checked(H5Aread(attribute, H5T_NATIVE_DOUBLE, numbers.data()), doing);
    for (const double number : numbers) pieces.push_back(fmt::format("{}", number));
  } else {
    std::vector<Index> numbers(count);
    checked(H5Aread(attribute, H5T_NATIVE_INT64, numbers.data()), doing);
    return join_integers(numbers);
  }
  return join(pieces, ",");
}

Settings read_attributes(hid_t object, const std::string& owner) {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  checked(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &names),
          "list the attributes of " + owner);
  Settings attributes;
  for (const std::string& name : names) {
    const std::string doing = fmt::format("read the attribute {} of {}", name, owner);
    attributes[name] = attribute_text(Handle(H5Aopen(object, name.c_str(), H5P_DEFAULT), doing), doing);
  }
  return attributes;
}

std::optional<Format> stored_format(hid_t type) {
  const std::size_t bytes = H5Tget_size(type);
  if (H5Tget_class(type) == H5T_ENUM && bytes == 1) return Format::boolean;
  if (H5Tget_class(type) == H5T_INTEGER && bytes != 2)
    return bytes == 1 ? Format::u8 : bytes == 4 ? Format::i32 : Format::i64;
  if (H5Tget_class(type) != H5T_FLOAT || bytes == 1) return std::nullopt;
  return bytes == 2 ? Format::f16 : bytes == 4 ? Format::f32 : Format::f64;
}

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path)
      : file_(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT), "open it as HDF5"),
        size_(std::filesystem::file_size(path)) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    void* const address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (address != MAP_FAILED) mapping_ = {address, [size = size_](void* mapped) { munmap(mapped, size); }};
  }

  Capture read() {
    const Settings root = read_attributes(file_, "the root");
    const Index version =
        root.contains("format_version") ? parse_integer(root.at("format_version"), "format_version") : 1;
    if (version < 1 || version > capture_format_version) {
      throw InputError(
          fmt::format("it has format_version {}, but this release reads up to {}", version, capture_format_version));
    }
    if (!root.contains("op")) throw InputError("the root attribute op is missing");
    capture_.op = root.at("op");
    for (const auto& [name, settings] : {std::pair{"params", &capture_.params}, {"meta", &capture_.meta}}) {
      if (has(name))
        *settings = read_attributes(Handle(H5Oopen(file_, name, H5P_DEFAULT), fmt::format("open {}", name)), name);
    }
    read_group("inputs", capture_.inputs);
    read_group("outputs", capture_.outputs);
    return std::move(capture_);
  }

 private:
  bool has(const char* name) const { return H5Lexists(file_, name, H5P_DEFAULT) > 0; }

  void read_group(const std::string& group, Tensors& tensors) {
    if (!has(group.c_str())) return;
    std::vector<std::string> names;
    const auto collect = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
      static_cast<std::vector<std::string>*>(list)->emplace_back(name);
      return 0;
    };
    checked(
        H5Literate_by_name(file_, group.c_str(), H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &names, H5P_DEFAULT),
        "list " + group);
    for (const std::string& name : names) {
      const std::string path = fmt::format("{}/{}", group, name);
      const Handle dataset(H5Dopen2(file_, path.c_str(), H5P_DEFAULT), "open " + path);
      const Settings attributes = read_attributes(dataset, path);
      tensors[name] = read_tensor(dataset, path, attributes);
      if (attributes.contains("strides"))
        capture_.strides.emplace(name, parse_integers(attributes.at("strides"), "strides of " + path));
    }
  }

  Tensor read_tensor(hid_t dataset, const std::string& path, const Settings& attributes) const {
    const std::string doing = "read " + path;
    const Handle type(H5Dget_type(dataset), doing);
    const Handle space(H5Dget_space(dataset), doing);
    std::vector<hsize_t> extents(checked(H5Sget_simple_extent_ndims(space), doing));
    H5Sget_simple_extent_dims(space, extents.data(), nullptr);
    const Shape shape(extents.begin(), extents.end());
    const std::optional<Format> format =
        attributes.contains("dtype") ? parse_format(attributes.at("dtype")) : stored_format(type);
    if (!format || H5Tget_size(type) != static_cast<std::size_t>(info(*format).bytes)) {
      throw InputError(
          fmt::format("{} needs a dtype attribute that suits its {}-byte elements", path, H5Tget_size(type)));
    }
    // Contiguous data is used where it lies in the file.
    const haddr_t offset = H5Dget_offset(dataset);
    const auto bytes = static_cast<std::size_t>(element_count(shape) * info(*format).bytes);
    if (mapping_ && offset != HADDR_UNDEF && offset <= size_ && bytes <= size_ - offset &&
        H5Tget_order(type) != H5T_ORDER_BE) {
      return {*format, shape, dense_strides(shape), static_cast<std::byte*>(mapping_.get()) + offset, mapping_};
    }
    Tensor tensor = Tensor::allocate(*format, shape);
    checked(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, tensor.data), doing);
    for (std::size_t i = 0; H5Tget_order(type) == H5T_ORDER_BE && i < bytes; i += tensor.element_bytes()) {
      std::reverse(tensor.data + i, tensor.data + i + tensor.element_bytes());
    }
    return tensor;
  }

  Handle file_;
  std::size_t size_;
  std::shared_ptr<void> mapping_;
  Capture capture_;
};

}  // namespace

Capture read(const std::filesystem::path& path) {
  const auto held = lock();
  return Reader(path).read();
}

}  // namespace radiance::hdf5
