// What the file formats have in common. Each reader reports what its file says; `to_tensor` and `to_capture` decide
// what that means, so a spelling that one format accepts is accepted by all.
#pragma once

#include "bytes.hpp"
#include "radiance/golden/files.hpp"

namespace radiance::golden {

namespace limit {
inline constexpr std::uint64_t tensor_bytes = std::uint64_t{64} << 30;
/// Of all the tensors that are read from one file and cannot be used where they lie.
inline constexpr std::uint64_t expanded_bytes = std::uint64_t{2} << 30;
inline constexpr std::uint64_t header_bytes = 16 << 20;
inline constexpr std::uint64_t entries = 10'000;
inline constexpr std::size_t rank = 16;
inline constexpr int nesting = 16;
}  // namespace limit

struct StoredType {
  enum Kind : std::uint8_t { real, signed_integer, unsigned_integer, boolean, opaque };

  Kind kind = opaque;
  Index bytes = 1;
  Format format = Format::f32;  ///< Of a real.
  bool big_endian = false;

  static StoredType of(Format format);
};

struct StoredTensor {
  StoredType type;
  Shape shape;
  Bytes data;
  bool fortran_order = false;
};

using Attributes = std::map<std::string, Settings, std::less<>>;

/// What a capture says of an operand whose bytes lie in a file of their own.
struct SharedWeight {
  std::string sha256;
  Index crc32 = 0;
  std::string dtype;
  Shape shape;
};

struct Container {
  std::vector<std::string> keys;                             ///< Of every tensor in the file.
  std::map<std::string, StoredTensor, std::less<>> tensors;  ///< Those that were wanted.
  Attributes attributes;                                     ///< By the key of their owner. The root's is "".
  std::map<std::string, SharedWeight> weights;               ///< By key.
};

/// Says which keys to load. A tensor that is not wanted costs nothing, and may be of any type.
using Wanted = std::function<bool(std::string_view key)>;

/// Whether a file with these contents is HDF5, safetensors or npy.
bool has_tensor_signature(std::string_view text);
bool has_tensor_name(const std::filesystem::path& path);

/// Tells the format from the contents. HDF5 is opened again by its path.
Container read_container(const Bytes& file, const std::filesystem::path& path, const Wanted& wanted);
Container read_hdf5(const Bytes& file, const std::filesystem::path& path, const Wanted& wanted);
Container read_safetensors(const Bytes& file, const Wanted& wanted);
Container read_npz(const Bytes& file, const Wanted& wanted);
StoredTensor read_npy(const Bytes& file, const std::string& name);

/// `capture` is the file that names the weight.
StoredTensor read_weight(const std::filesystem::path& capture, const std::string& key, const SharedWeight& weight);
bool is_weight_file(const std::filesystem::path& path);

void write_hdf5(const Capture& capture, const std::filesystem::path& path, Purpose purpose);
void write_safetensors(const Capture& capture, const std::filesystem::path& path);

/// Whether a file of version 2 has this attribute at its root. In version 1 the name was free.
bool has_new_field(const Container& container, std::string_view name);
/// Moves the root's JSON texts (params, meta, strides, dtypes, pools) to where HDF5 keeps the same facts, and lists the
/// weights.
void unpack_json_attributes(Container& container);

/// Throws an InputError if the shape is negative or past a limit.
std::uint64_t checked_bytes(const Shape& shape, Index element_bytes, std::string_view name);
/// Throws an InputError unless a file of this size may expand to that many bytes.
void check_expansion(std::uint64_t expanded, std::uint64_t file_bytes, std::string_view name);
[[noreturn]] void refuse_pickle();

/// A dense little-endian tensor. `dtype` is what the file or the user declares it to be, or empty.
Tensor to_tensor(const StoredTensor& stored, const std::string& name, std::string_view dtype);
Tensor to_tensor(const Container& container, const std::string& key);
/// Whether the format gives this attribute of the root a meaning.
bool is_capture_field(std::string_view name);
bool is_operand_key(std::string_view key);
Capture to_capture(const Container& container);

/// Visits each tensor of a capture with its key, such as "inputs/x", and its operand's name.
void for_each_operand(const Capture& capture,
                      const std::function<void(const std::string& key, const std::string& name, const Tensor&)>& visit);

}  // namespace radiance::golden
