// NumPy's npy format, and npz, which is a zip archive of npy files.
#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>

#include "container.hpp"
#include "radiance/core/error.hpp"

namespace radiance::golden {
namespace {

// The header is the text of a Python dict with three keys. Returns what follows one of them.
std::string_view after_key(std::string_view header, std::string_view key, const std::string& name) {
  const std::size_t begin = header.find_first_not_of("'\": ", std::min(header.find(key), header.size()) + key.size());
  if (begin == std::string_view::npos) throw InputError(fmt::format("the npy header of {} has no {}", name, key));
  return header.substr(begin);
}

StoredType npy_type(std::string_view rest, const std::string& name) {
  if (rest.starts_with('[')) throw InputError(fmt::format("{} is a structured array, not a tensor", name));
  const std::string_view descr = rest.substr(0, rest.find_first_of("'\""));
  const std::string_view code = descr.substr(std::min(descr.find_first_not_of("<>|="), descr.size()));
  if (code.starts_with('O')) throw InputError(fmt::format("{} holds pickled objects, which are never loaded", name));
  if (code == "bfloat16") return StoredType::of(Format::bf16);
  const std::size_t kind = code.size() == 2 ? std::string_view("fiubV").find(code[0]) : std::string_view::npos;
  if (kind == std::string_view::npos || code[1] < '1' || code[1] > '8') {
    throw InputError(fmt::format("{} has the NumPy type '{}', which is not a tensor's", name, descr.substr(0, 32)));
  }
  StoredType type{static_cast<StoredType::Kind>(kind), code[1] - '0'};
  type.format = type.bytes == 2 ? Format::f16 : type.bytes == 4 ? Format::f32 : Format::f64;
  // ml_dtypes saves some of its 8-bit floats as f1, without saying which.
  if (type.kind == StoredType::real && type.bytes == 1) type.kind = StoredType::opaque;
  type.big_endian = descr.starts_with('>') && type.kind != StoredType::opaque;
  return type;
}

Shape npy_shape(std::string_view rest, const std::string& name) {
  const std::size_t end = rest.find(')');
  if (!rest.starts_with('(') || end > 1024) throw InputError(fmt::format("the npy shape of {} is damaged", name));
  return parse_integers(join(split(rest.substr(1, end - 1), ", L"), ","), "each extent of " + name);
}

struct Member {
  std::string name;
  std::uint64_t flags;
  std::uint64_t method;
  std::uint64_t checksum;
  std::uint64_t size;
  std::uint64_t stored_size;
  std::uint64_t offset;
};

// Fields and offsets are those of PKWARE's APPNOTE, sections 4.3 and 4.5.3.
constexpr std::string_view directory_name = "the zip directory";

Bytes find_directory(const Bytes& file) {
  const std::uint64_t tail = file.size - std::min<std::uint64_t>(file.size, 22 + 0xFFFF);
  const std::size_t found = file.text().substr(tail).rfind("PK\x05\x06");
  if (found == std::string_view::npos) throw InputError("it is truncated or damaged: the zip directory is missing");
  const std::uint64_t end = tail + found;
  const auto field = [&](std::uint64_t offset, Index width) { return file.number(offset, width, directory_name); };
  if (end < 20 || !file.text().substr(end - 20).starts_with("PK\x06\x07")) {
    return file.part(field(end + 16, 4), field(end + 12, 4), directory_name);
  }
  const Bytes zip64 = file.part(field(end - 12, 8), 56, directory_name);
  return file.part(zip64.number(48, 8, directory_name), zip64.number(40, 8, directory_name), directory_name);
}

// The zip64 extra field holds, in order, those values that did not fit in 32 bits.
void read_wide_fields(const Bytes& extra, Member& member) {
  for (std::uint64_t at = 0; at + 4 <= extra.size; at += 4 + extra.number(at + 2, 2, directory_name)) {
    if (extra.number(at, 2, directory_name) != 1) continue;
    std::uint64_t next = at + 4;
    for (std::uint64_t* value : {&member.size, &member.stored_size, &member.offset}) {
      if (*value != 0xFFFFFFFF) continue;
      *value = extra.number(next, 8, directory_name);
      next += 8;
    }
  }
}

std::vector<Member> list_members(const Bytes& file) {
  const Bytes directory = find_directory(file);
  std::vector<Member> members;
  for (std::uint64_t at = 0; at < directory.size;) {
    const auto field = [&](Index offset, Index width) { return directory.number(at + offset, width, directory_name); };
    if (field(0, 4) != 0x02014B50) throw InputError("the zip directory is damaged");
    if (members.size() == limit::entries) throw InputError(fmt::format("it has over {} entries", limit::entries));
    const Bytes name = directory.part(at + 46, field(28, 2), directory_name);
    Member member{
        std::string(name.text()), field(8, 2), field(10, 2), field(16, 4), field(24, 4), field(20, 4), field(42, 4)};
    read_wide_fields(directory.part(at + 46 + name.size, field(30, 2), directory_name), member);
    at += 46 + name.size + field(30, 2) + field(32, 2);
    members.push_back(std::move(member));
  }
  return members;
}

// limit::expanded_bytes keeps the sizes of a sound member within zlib's 32 bits.
Bytes inflated(const Bytes& stored, const Member& member) {
  const Tensor memory = Tensor::allocate(Format::u8, {static_cast<Index>(member.size)});
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(stored.data),
                  .avail_in = static_cast<uInt>(stored.size),
                  .next_out = reinterpret_cast<Bytef*>(memory.data),
                  .avail_out = static_cast<uInt>(member.size)};
  const bool is_whole = inflateInit2(&stream, -MAX_WBITS) == Z_OK && inflate(&stream, Z_FINISH) == Z_STREAM_END;
  inflateEnd(&stream);
  if (!is_whole || stream.avail_out != 0) {
    throw InputError(fmt::format("{} is damaged: it does not inflate to its {} bytes", member.name, member.size));
  }
  return {memory.data, member.size, memory.owner};
}

Bytes contents(const Bytes& file, const Member& member) {
  if ((member.flags & 1) != 0 || (member.method != 0 && member.method != Z_DEFLATED)) {
    throw InputError(fmt::format("{} is encrypted, or compressed with something other than deflate", member.name));
  }
  const Bytes header = file.part(member.offset, 30, member.name);
  const std::uint64_t begin = member.offset + 30 + header.number(26, 2, "") + header.number(28, 2, "");
  Bytes bytes = file.part(begin, member.stored_size, member.name);
  if (member.method == Z_DEFLATED) bytes = inflated(bytes, member);
  if (crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data), bytes.size) != member.checksum) {
    throw InputError(fmt::format("{} is damaged: its checksum does not match", member.name));
  }
  return bytes;
}

}  // namespace

StoredTensor read_npy(const Bytes& file, const std::string& name) {
  const std::string what = "the npy header of " + name;
  const std::uint64_t version = file.number(6, 1, what);
  if (!file.text().starts_with("\x93NUMPY") || version < 1 || version > 3) {
    throw InputError(fmt::format("{} is not in version 1, 2 or 3 of the npy format", name));
  }
  const Index width = version == 1 ? 2 : 4;
  const std::string_view header = file.part(8 + width, file.number(8, width, what), what).text();
  StoredTensor tensor{npy_type(after_key(header, "descr", name), name),
                      npy_shape(after_key(header, "shape", name), name)};
  const std::string_view order = after_key(header, "fortran_order", name);
  tensor.fortran_order = order.starts_with("True");
  if (!tensor.fortran_order && !order.starts_with("False")) throw InputError(what + " is damaged");
  const std::uint64_t begin = 8 + width + header.size();
  tensor.data = file.part(begin, file.size - begin, name);
  return tensor;
}

Container read_npz(const Bytes& file, const Wanted& wanted) {
  Container container;
  std::map<std::string, Member> chosen;
  std::uint64_t expanded = 0;
  std::uint64_t stored = 0;
  for (const Member& member : list_members(file)) {
    if (member.name.ends_with(".pkl")) refuse_pickle();
    if (!member.name.ends_with(".npy")) continue;
    const std::string& key = container.keys.emplace_back(member.name.substr(0, member.name.size() - 4));
    if (!wanted(key)) continue;
    if (!chosen.emplace(key, member).second) throw InputError(fmt::format("it has two members named {}", member.name));
    // Members that overlap would let a small file cost as much as a huge one.
    stored += file.part(stored, member.stored_size, member.name).size;
    if (member.method == 0) continue;
    check_expansion(member.size, file.size, key);
    check_expansion(expanded += member.size, file.size, key);
  }
  for (const auto& [key, member] : chosen) container.tensors[key] = read_npy(contents(file, member), key);
  return container;
}

}  // namespace radiance::golden
