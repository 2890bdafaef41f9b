#include "../norm/rmsnorm.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// Which row of positions each pair takes.
struct Sections {
  int first_end = 1 << 30, second = 0, third = 0;
  bool is_cyclic = false;

  explicit Sections(const Launch& call) {
    if (call["positions"].rank() == 1 || call.word("sections") == "none") return;
    const std::vector<std::string> words = split(call.word("sections"), ",");
    if (words.size() != 3) throw Decline("there are three sections, or none");
    const auto size = [&](int i) { return static_cast<int>(parse_integer(words[i], "a section")); };
    first_end = size(0);
    second = size(1);
    third = size(2);
    is_cyclic = call.word("section_order") == "cyclic";
  }

  RADIANCE_DEVICE int row_of(int pair) const {
    if (is_cyclic) return pair / 3 < (pair % 3 == 1 ? second : third) ? pair % 3 : 0;
    return pair < first_end ? 0 : pair < first_end + second ? 1 : 2;
  }
};

// A thread turns eight pairs of a few heads, so that it looks their angles up once.
template <class T>
struct Rope {
  static constexpr int threads = 128;
  static constexpr int heads_per_thread = 4;

  View heads, table;
  Integers<int> positions;
  Sections sections;
  int tokens, head_count, pairs;
  bool is_neox;

  RADIANCE_DEVICE void operator()() const {
    admit_next_kernel();
    const int packs = (pairs + pack_width - 1) / pack_width;
    const int turns = (head_count + heads_per_thread - 1) / heads_per_thread;
    const int item = block_index().x * threads + thread_index();
    const int token = item / packs / turns;
    if (token >= tokens) return;
    const int pair = item % packs * pack_width;
    Eight cos{}, sin{};
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) {
      if (pair + i >= pairs) continue;
      const int position = positions.column_bytes != 0 ? positions(sections.row_of(pair + i), token) : positions(token);
      cos[i] = table(position, pair + i);
      sin[i] = table(position, pairs + pair + i);
    }
    for (int head = item / packs % turns; head < head_count; head += turns) turn(token, head, pair, cos, sin);
  }

  RADIANCE_DEVICE void turn(int token, int head, int pair, const Eight& cos, const Eight& sin) const {
    const int first = is_neox ? pair : 2 * pair;
    const int second = is_neox ? pairs + pair : first + pack_width;
    const Run runs[2] = {{heads, 2, heads.offset(token, head, first), (is_neox ? pairs : 2 * pairs) - first},
                         {heads, 2, heads.offset(token, head, second), 2 * pairs - second}};
    Eight halves[2] = {widen(runs[0].load<T, pack_width>()), widen(runs[1].load<T, pack_width>())};
    const auto rotate = [&](float& a, float& b, int i) {
      const float turned = multiply_add(a, cos[i], -(b * sin[i]));
      b = multiply_add(b, cos[i], a * sin[i]);
      a = turned;
    };
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) {
      if (is_neox) rotate(halves[0][i], halves[1][i], i);
    }
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) {
      if (!is_neox) rotate(halves[i / 4][i % 4 * 2], halves[i / 4][i % 4 * 2 + 1], i);
    }
    runs[0].store<T>(halves[0]);
    runs[1].store<T>(halves[1]);
  }
};

void launch_rope(const Launch& call) {
  const Sections sections(call);
  const int pairs = extent(call, "cos_sin", 1) / 2;
  for (const Tensor* heads : {call.find("q"), call.find("k")}) {
    if (heads == nullptr) continue;
    const bool is_typed = holds_packs(heads, heads->format, pack_width) && pairs % pack_width == 0;
    with_element_type(heads->format, is_typed, [&]<class T>(T) {
      const Index items =
          heads->shape[0] * ceil_div(heads->shape[1], Rope<T>::heads_per_thread) * ceil_div(pairs, pack_width);
      launch(call.stream, {blocks_for(items, Rope<T>::threads)},
             Rope<T>{View(heads), View(call["cos_sin"]), Integers<int>(&call["positions"]), sections,
                     extent(call, "q", 0), static_cast<int>(heads->shape[1]), pairs, call.word("style") == "neox"});
    });
  }
}

// Not fused: the norms are stored, and then turned.
void launch_qk_norm_rope(const Launch& call) {
  static_cast<void>(Sections(call));  // It may decline.
  for (const auto& [heads, weight] : {std::pair{"q", "q_weight"}, {"k", "k_weight"}}) {
    if (call.find(heads) != nullptr)
      launch_rows(call, call[heads], {heads, weight}, Normalized(call, heads, weight), Stored{RowView(&call[heads])});
  }
  if (const Tensor* gate = call.find("gate"))
    launch_rows(call, *gate, {"gate", "gate_out"}, Copied{RowView(gate)}, Stored{RowView(&call["gate_out"])});
  launch_rope(call);
}

}  // namespace

void add_rope(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "rope", .op = "rope", .launch = launch_rope, .recipe = "plain", .laws = unsplit_laws()});
  kernels.push_back({.name = "qk_norm_rope",
                     .op = "qk_norm_rope",
                     .launch = launch_qk_norm_rope,
                     .recipe = "narrow-before-rope",
                     .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
