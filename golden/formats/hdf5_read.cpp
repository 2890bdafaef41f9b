// The child process surveys the file and expands what is compressed. The parent maps the rest where it lies.
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <utility>

#include "hdf5.hpp"
#include "radiance/core/error.hpp"

namespace radiance::golden {
namespace {

struct Dataset {
  std::string key;
  StoredType type;
  Shape shape;
  std::uint64_t bytes = 0;
  std::uint64_t offset = 0;  ///< In the scratch file if it is expanded, else in the HDF5 file.
  bool is_expanded = false;
};

struct Survey {
  std::vector<std::string> keys;
  Attributes attributes;
  std::vector<Dataset> datasets;
};

// A survey travels to the parent as a list of texts, each after its length.
std::string serialised(const Survey& survey) {
  std::string message;
  const auto put = [&](std::initializer_list<std::string_view> texts) {
    for (const std::string_view text : texts) {
      const std::uint64_t size = text.size();
      message.append(reinterpret_cast<const char*>(&size), sizeof size).append(text);
    }
  };
  for (const std::string& key : survey.keys) put({"key", key});
  for (const auto& [owner, attributes] : survey.attributes) {
    for (const auto& [name, value] : attributes) put({"attribute", owner, name, value});
  }
  for (const auto& [key, type, shape, bytes, offset, is_expanded] : survey.datasets) {
    const Shape numbers{type.kind,
                        type.bytes,
                        static_cast<Index>(type.format),
                        type.big_endian ? 1 : 0,
                        static_cast<Index>(offset),
                        static_cast<Index>(bytes)};
    put({is_expanded ? "expanded" : "mapped", key, join_integers(numbers), join_integers(shape)});
  }
  return message;
}

Container deserialised(const Reply& reply, const Bytes& file) {
  std::uint64_t at = 0;
  const auto take = [&] {
    const Bytes text = reply.message.part(at + 8, reply.message.number(at, 8, "the survey"), "the survey");
    at += 8 + text.size;
    return std::string(text.text());
  };
  Container container;
  while (at < reply.message.size) {
    const std::string record = take();
    const std::string key = take();
    if (record == "key") {
      container.keys.push_back(key);
    } else if (record == "attribute") {
      const std::string name = take();
      container.attributes[key][name] = take();
    } else {
      const Shape numbers = parse_integers(take(), key);
      const StoredType type{static_cast<StoredType::Kind>(numbers.at(0)), numbers.at(1),
                            static_cast<Format>(numbers.at(2)), numbers.at(3) != 0};
      const Bytes& source = record == "expanded" ? reply.scratch : file;
      container.tensors[key] = {type, parse_integers(take(), key), source.part(numbers.at(4), numbers.at(5), key)};
    }
  }
  return container;
}

// Reads an attribute or a small dataset, converted to the given type.
using ReadAs = std::function<herr_t(hid_t type, void* values)>;

std::vector<std::string> read_strings(hid_t type, std::size_t count, const ReadAs& read, const std::string& doing) {
  std::vector<std::string> pieces;
  if (H5Tis_variable_str(type) > 0) {
    std::vector<char*> texts(count);
    checked(read(type, static_cast<void*>(texts.data())), doing);
    for (char* text : texts) {
      pieces.emplace_back(text != nullptr ? text : "");
      H5free_memory(text);
    }
    return pieces;
  }
  const std::size_t width = H5Tget_size(type);
  std::string texts(count * width, '\0');
  checked(read(type, texts.data()), doing);
  for (std::size_t i = 0; i < count; ++i) {
    std::string piece = texts.substr(i * width, width);
    piece.resize(std::min(piece.find('\0'), piece.size()));
    piece.resize(piece.find_last_not_of(' ') + 1);
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

template <class Number>
std::vector<std::string> read_numbers(hid_t native, std::size_t count, const ReadAs& read, const std::string& doing) {
  std::vector<Number> numbers(count);
  checked(read(native, numbers.data()), doing);
  std::vector<std::string> pieces;
  for (const Number number : numbers) pieces.push_back(fmt::format("{}", number));
  return pieces;
}

// Numbers become text, and the elements of an array are joined by commas.
std::string value_text(hid_t type, hid_t space, const ReadAs& read, const std::string& doing) {
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return "null";
  const auto count = static_cast<std::size_t>(checked(H5Sget_simple_extent_npoints(space), doing));
  if (count == 0) return "";
  if (H5Tget_size(type) > limit::header_bytes / count) {
    throw InputError(fmt::format("cannot {}: it is over the limit of {} MiB", doing, limit::header_bytes >> 20));
  }
  const H5T_class_t kind = H5Tget_class(type);
  if (kind == H5T_STRING) return join(read_strings(type, count, read, doing), ",");
  if (kind == H5T_FLOAT) return join(read_numbers<double>(H5T_NATIVE_DOUBLE, count, read, doing), ",");
  // A checksum needs all 64 bits.
  if (kind == H5T_INTEGER && H5Tget_sign(type) == H5T_SGN_NONE) {
    return join(read_numbers<std::uint64_t>(H5T_NATIVE_UINT64, count, read, doing), ",");
  }
  if (kind == H5T_INTEGER || kind == H5T_ENUM)
    return join(read_numbers<Index>(H5T_NATIVE_INT64, count, read, doing), ",");
  return "(neither text nor a number)";
}

Settings read_attributes(hid_t object, const std::string& owner) {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  checked(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &names),
          "list the attributes of /" + owner);
  Settings attributes;
  for (const std::string& name : names) {
    const std::string doing = fmt::format("read the attribute {} of /{}", name, owner);
    const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT), doing);
    const ReadAs read = [&](hid_t type, void* values) { return H5Aread(attribute, type, values); };
    attributes[name] =
        value_text(Handle(H5Aget_type(attribute), doing), Handle(H5Aget_space(attribute), doing), read, doing);
  }
  return attributes;
}

StoredType stored_type(hid_t type, const std::string& key) {
  const auto bytes = static_cast<Index>(H5Tget_size(type));
  const H5T_class_t kind = H5Tget_class(type);
  StoredType stored{.bytes = bytes, .big_endian = bytes > 1 && H5Tget_order(type) == H5T_ORDER_BE};
  if (kind == H5T_ENUM && bytes == 1) {
    stored.kind = StoredType::boolean;
  } else if (kind == H5T_INTEGER) {
    stored.kind = H5Tget_sign(type) == H5T_SGN_NONE ? StoredType::unsigned_integer : StoredType::signed_integer;
  } else if (kind == H5T_FLOAT) {
    // HDF5 cannot say what an 8-bit float does with its top codes, so those stay opaque.
    std::size_t exponent_bits = 0;
    std::size_t mantissa_bits = 0;
    H5Tget_fields(type, nullptr, nullptr, &exponent_bits, nullptr, &mantissa_bits);
    for (const Format format : {Format::bf16, Format::f16, Format::f32, Format::f64}) {
      const FormatInfo& known = info(format);
      if (known.bytes == bytes && std::cmp_equal(known.exponent_bits, exponent_bits) &&
          std::cmp_equal(known.mantissa_bits, mantissa_bits) && std::cmp_equal(known.bias, H5Tget_ebias(type))) {
        return {StoredType::real, bytes, format, stored.big_endian};
      }
    }
    if (bytes > 1) throw InputError(fmt::format("{} is a {}-byte float of an unknown layout", key, bytes));
  } else if (kind != H5T_OPAQUE && kind != H5T_BITFIELD) {
    throw InputError(fmt::format("{} does not hold numbers, but strings, records or the like", key));
  }
  return stored;
}

void check_storage(hid_t creation, const std::string& key) {
  if (H5Pget_layout(creation) == H5D_VIRTUAL || H5Pget_external_count(creation) > 0) {
    throw InputError(fmt::format("{} has virtual or external storage; other files are never opened", key));
  }
  for (int i = 0; i < H5Pget_nfilters(creation); ++i) {
    std::array<char, 32> name{};
    const H5Z_filter_t filter =
        H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, name.size() - 1, name.data(), nullptr);
    if (H5Zfilter_avail(filter) <= 0) {
      throw InputError(fmt::format("{} is compressed with {} (filter {}), which HDF5 does not have built in; use gzip",
                                   key, name.data(), filter));
    }
  }
}

class Surveyor {
 public:
  Surveyor(hid_t file, std::uint64_t file_bytes, const Wanted& wanted)
      : file_(file), file_bytes_(file_bytes), wanted_(wanted), links_(H5Pcreate(H5P_LINK_ACCESS), "open it") {
    const auto refuse = [](const char*, const char*, const char*, const char*, unsigned*, hid_t, void*) { return -1; };
    H5Pset_elink_cb(links_, refuse, nullptr);
  }

  Survey survey(int scratch) {
    visit_group(file_, "", 0);
    allow_work_on(expanded_);
    if (ftruncate(scratch, static_cast<off_t>(expanded_)) != 0) throw_system_error("expand it");
    const Bytes memory = map_range(scratch, 0, expanded_, MAP_SHARED);
    for (const Dataset& entry : survey_.datasets) {
      if (!entry.is_expanded) continue;
      const std::string doing = "read " + entry.key;
      const Handle dataset(H5Oopen(file_, entry.key.c_str(), links_), doing);
      // With the file's own type as the target, HDF5 converts nothing.
      const Handle type(H5Dget_type(dataset), doing);
      checked(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, memory.data + entry.offset), doing);
    }
    return std::move(survey_);
  }

 private:
  bool is_capture() { return survey_.attributes[""].contains("op"); }

  void visit_group(hid_t group, const std::string& path, int depth) {
    if (depth > limit::nesting) throw InputError(fmt::format("its groups nest over {} deep", limit::nesting));
    survey_.attributes[path] = read_attributes(group, path);
    using Links = std::vector<std::pair<std::string, H5L_type_t>>;
    Links links;
    const auto collect = [](hid_t, const char* name, const H5L_info_t* link, void* list) -> herr_t {
      static_cast<Links*>(list)->emplace_back(name, link->type);
      return 0;
    };
    checked(H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &links), "list /" + path);
    entries_ += links.size();
    if (entries_ > limit::entries) throw InputError(fmt::format("it has over {} entries", limit::entries));
    for (const auto& [name, kind] : links) {
      const std::string key = path.empty() ? name : path + "/" + name;
      const bool is_external = kind != H5L_TYPE_HARD && kind != H5L_TYPE_SOFT;
      // A link that nobody asks for may lead nowhere, or in a circle.
      const bool is_spare_link = kind != H5L_TYPE_HARD && !wanted_(key) &&
                                 !contains({"inputs", "outputs", "params"}, key.substr(0, key.find('/')));
      if (is_spare_link && (is_external || H5Oexists_by_name(group, name.c_str(), links_) <= 0)) continue;
      if (is_external) throw InputError(fmt::format("{} is an external link; other files are never opened", key));
      const Handle object(H5Oopen(group, name.c_str(), links_), "open " + key);
      if (H5Iget_type(object) == H5I_GROUP && !(is_spare_link && is_capture() && depth > 0))
        visit_group(object, key, depth + 1);
      if (H5Iget_type(object) == H5I_DATASET) visit_dataset(object, path, name, key);
    }
  }

  void visit_dataset(hid_t dataset, const std::string& group, const std::string& name, const std::string& key) {
    // A parameter saved as a dataset must not silently give way to its default.
    const bool is_setting = (group == "params" || key == "params") && is_capture();
    if (!is_setting) survey_.keys.push_back(key);
    if (!is_setting && !wanted_(key)) return;
    const std::string doing = "read " + key;
    const Handle creation(H5Dget_create_plist(dataset), doing);
    check_storage(creation, key);
    const Handle type(H5Dget_type(dataset), doing);
    const Handle space(H5Dget_space(dataset), doing);
    if (is_setting) {
      const ReadAs read = [&](hid_t as, void* values) {
        return H5Dread(dataset, as, H5S_ALL, H5S_ALL, H5P_DEFAULT, values);
      };
      survey_.attributes[group][name] = value_text(type, space, read, doing);
    } else if (H5Sget_simple_extent_type(space) != H5S_NULL) {
      survey_.attributes[key] = read_attributes(dataset, key);
      std::vector<hsize_t> extents(checked(H5Sget_simple_extent_ndims(space), doing));
      H5Sget_simple_extent_dims(space, extents.data(), nullptr);
      locate(dataset, H5Pget_layout(creation), {key, stored_type(type, key), Shape(extents.begin(), extents.end())});
    }
  }

  void locate(hid_t dataset, H5D_layout_t layout, Dataset entry) {
    entry.bytes = checked_bytes(entry.shape, entry.type.bytes, entry.key);
    const hsize_t stored = layout == H5D_CHUNKED ? 0 : H5Dget_storage_size(dataset);
    if (stored != 0 && stored != entry.bytes) {
      throw InputError(fmt::format("it is damaged: {} has shape {}, which takes {} bytes, but {} are stored", entry.key,
                                   to_string(entry.shape), entry.bytes, stored));
    }
    if (layout == H5D_CONTIGUOUS && stored != 0) {
      entry.offset = H5Dget_offset(dataset);
    } else if (entry.bytes > 0) {
      entry.is_expanded = true;
      entry.offset = round_up(static_cast<Index>(expanded_), 64);
      expanded_ = entry.offset + entry.bytes;
      check_expansion(expanded_, file_bytes_, fmt::format("{} {}", entry.key, to_string(entry.shape)));
    }
    survey_.datasets.push_back(std::move(entry));
  }

  hid_t file_;
  std::uint64_t file_bytes_;
  const Wanted& wanted_;
  Handle links_;
  Survey survey_;
  std::uint64_t entries_ = 0;
  std::uint64_t expanded_ = 0;
};

}  // namespace

Container read_hdf5(const Bytes& file, const std::filesystem::path& path, const Wanted& wanted) {
  const auto survey = [&](int scratch) {
    const Handle opened(H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT), "open it as HDF5");
    return serialised(Surveyor(opened, file.size, wanted).survey(scratch));
  };
  // The wait goes to mapping the file's pages, which would else be done while it is judged. A fault maps 64 KiB.
  std::uint64_t mapped = 0;
  const auto map_more = [&] {
    for (const std::uint64_t end = std::min(file.size, mapped + (1 << 20)); mapped < end; mapped += 64 << 10)
        [[maybe_unused]]
      const std::byte touched = *static_cast<const volatile std::byte*>(file.data + mapped);
    return mapped < file.size;
  };
  return deserialised(run_in_child(survey, map_more), file);
}

}  // namespace radiance::golden
