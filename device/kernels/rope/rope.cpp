#include "../norm/rmsnorm.hpp"
#include "../scratch.hpp"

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

struct Positions {
  Integers<int> given;  ///< If absent, each token has its own row of the table.
  Sections sections;

  RADIANCE_DEVICE int operator()(int token, int pair) const {
    return given.column_bytes != 0 ? given(sections.row_of(pair), token) : given.value_or(token, token);
  }
};

// Makes a table with a row for each token, for a call that has none.
struct Waves {
  static constexpr int threads = 128;

  View frequencies, table;
  Positions positions;
  int tokens, pairs;

  RADIANCE_DEVICE void operator()() const {
    const int item = block_index().x * threads + thread_index();
    const int token = item / pairs;
    const int pair = item % pairs;
    if (token >= tokens) return;
    const float turns = static_cast<float>(positions(token, pair)) * frequencies(pair) * 0.15915494F;
    const float angle = (turns - rintf(turns)) * 6.2831853F;
    table.store(cosf(angle), token, pair);
    table.store(sinf(angle), token, pairs + pair);
  }
};

Tensor own_table(const Launch& call, ScratchTensors& scratch) {
  const Tensor* const frequencies = call.find("frequencies");
  if (frequencies == nullptr) return call["cos_sin"];
  return scratch.take(Format::f32, {call["q"].shape[0], 2 * frequencies->shape[0]});
}

// A thread turns eight pairs of a few heads, so that it looks their angles up once.
template <class T>
struct Rope {
  static constexpr int threads = 128;
  static constexpr int heads_per_thread = 2;

  View q, k, table;
  Positions positions;
  int tokens, query_heads, head_count, pairs;  ///< The heads of k follow those of q.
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
      const int position = positions(token, pair + i);
      cos[i] = table(position, pair + i);
      sin[i] = table(position, pairs + pair + i);
    }
    int head = item / packs % turns;
    for (; head < query_heads; head += turns) turn(q, token, head, pair, cos, sin);
    for (; head < head_count; head += turns) turn(k, token, head - query_heads, pair, cos, sin);
  }

  RADIANCE_DEVICE void turn(const View& heads, int token, int head, int pair, const Eight& cos,
                            const Eight& sin) const {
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
  Positions positions{Integers<int>(&call["positions"]), Sections(call)};
  ScratchTensors scratch(call);
  const Tensor table = own_table(call, scratch);
  const int pairs = static_cast<int>(table.shape[1] / 2);
  if (const Tensor* frequencies = call.find("frequencies")) {
    launch(call.stream, {blocks_for(table.size() / 2, Waves::threads)},
           Waves{View(frequencies), View(table), positions, extent(call, "q", 0), pairs});
    positions.given = Integers<int>(nullptr);
  }
  const Tensor& q = call["q"];
  const Tensor* const k = call.find("k");
  const int heads = extent(call, "q", 1) + (k != nullptr ? extent(call, "k", 1) : 0);
  const bool is_typed =
      holds_packs(&q, q.format, pack_width) && holds_packs(k, q.format, pack_width) && pairs % pack_width == 0;
  with_element_type(q.format, is_typed, [&]<class T>(T) {
    const Index items = q.shape[0] * ceil_div(heads, Rope<T>::heads_per_thread) * ceil_div(pairs, pack_width);
    launch(call.stream, {blocks_for(items, Rope<T>::threads)},
           Rope<T>{View(q), View(k), View(table), positions, extent(call, "q", 0), extent(call, "q", 1), heads, pairs,
                   call.word("style") == "neox"});
  });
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
  const auto add = [&](const char* op, void (*launcher)(const Launch&), const char* recipe) {
    kernels.push_back({.name = op,
                       .op = op,
                       .launch = launcher,
                       .scratch_bytes = scratch_for(own_table),
                       .recipe = recipe,
                       .serves = {{"frequencies", {"no", "no", "yes"}}},
                       .laws = unsplit_laws()});
  };
  add("rope", launch_rope, "plain");
  add("qk_norm_rope", launch_qk_norm_rope, "narrow-before-rope");
}

}  // namespace radiance::kernels
