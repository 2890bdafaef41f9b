#include "../norm/rmsnorm.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// Which row of positions each pair takes.
struct Sections {
  int count = 1, first_end = 0, second = 0, third = 0;
  bool is_cyclic = false;

  explicit Sections(const Launch& call) {
    if (call["positions"].rank() == 1 || call.word("sections") == "none") return;
    const std::vector<std::string> words = split(call.word("sections"), ",");
    if (words.size() != 3) throw Decline("there are three sections, or none");
    const auto size = [&](int i) { return static_cast<int>(parse_integer(words[i], "a section")); };
    count = 3;
    first_end = size(0);
    second = size(1);
    third = size(2);
    is_cyclic = call.word("section_order") == "cyclic";
  }

  RADIANCE_DEVICE int row_of(int pair) const {
    if (is_cyclic) return pair / 3 < (pair % 3 == 1 ? second : third) ? pair % 3 : 0;
    return pair < first_end ? 0 : pair < first_end + second ? 1 : 2;
  }
  RADIANCE_DEVICE int pick(int pair, int of_first, int of_second, int of_third) const {
    const int section = row_of(pair);
    return section == 0 ? of_first : section == 1 ? of_second : of_third;
  }
};

RADIANCE_DEVICE void sine_and_cosine(float angle, float& sine, float& cosine) {
  const float cycles = angle * 0.15915494F;
  const float rest = cycles - rintf(cycles);
#ifdef RADIANCE_CUDA
  // Unlike sinf, it has no slow path for huge angles, which would cost registers.
  sincospif(2 * rest, &sine, &cosine);
#else
  sine = sinf(rest * 6.2831853F);
  cosine = cosf(rest * 6.2831853F);
#endif
}

// The queries, the keys, or the gate, which is only copied.
struct Heads {
  View from, to, weight;
  int count = 0, pairs = 0;

  Heads() = default;
  Heads(const Tensor* given, const Tensor* stored, const Tensor* gains, int turned_pairs)
      : from(given),
        to(stored),
        weight(gains),
        count(given != nullptr ? static_cast<int>(given->shape[1]) : 0),
        pairs(turned_pairs) {}
};

// A team takes a few heads of a token, so that it looks their angles up once. Each lane has two packs of each head:
// eight pairs, or else channels that do not turn, if the head is normalised or copied.
template <class T>
struct Rope {
  static constexpr int threads = Teams::threads;
  static constexpr int team_heads = is_any<T> ? 1 : 2;
  static constexpr int resident_blocks = 3;
  using Shared = Teams::Shared;

  Heads kinds[3];  ///< By the grid's y.
  View table, frequencies;
  Integers<int> positions;
  Sections sections;
  Teams teams;
  int tokens, size;  ///< The channels of a head that are touched.
  bool is_neox;
  float eps, offset;
  float inverse_size = 1 / static_cast<float>(size);

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    const Heads& heads = kinds[block_index().y];
    const int groups = (heads.count + team_heads - 1) / team_heads;
    if (teams.first_row() >= tokens * groups) return;
    const int token = teams.row() / groups;
    const int first_head = teams.row() % groups * team_heads;
    const int pairs = heads.pairs;
    const int pair = teams.lane() * pack_width;
    const bool turns = pair < pairs;
    // Each pack holds the channels from its start, up to its end.
    const int still = 2 * pairs + pair - (pairs + pack_width - 1) / pack_width * pack_width;
    const int middle = 2 * pairs + (size - 2 * pairs + 2 * pack_width - 1) / (2 * pack_width) * pack_width;
    const int starts[2] = {!turns    ? still
                           : is_neox ? pair
                                     : 2 * pair,
                           !turns    ? still + middle - 2 * pairs
                           : is_neox ? pairs + pair
                                     : 2 * pair + pack_width};
    const int ends[2] = {!turns ? smaller(middle, size) : is_neox ? pairs : 2 * pairs, turns ? 2 * pairs : size};
    const auto has = [&](int head, int half) {
      return token < tokens && first_head + head < heads.count && starts[half] < ends[half];
    };
    const auto run = [&](const View& view, int head, int half) {
      return Run(view, 2, view.offset(token, first_head, 0), ends[half]).from<T>(starts[half]) + head * view.strides[1];
    };
    Pack<T, pack_width> packs[team_heads][2] = {};
    RADIANCE_UNROLL
    for (int i = 0; i < 2 * team_heads; ++i) {
      if (has(i / 2, i % 2)) packs[i / 2][i % 2] = run(heads.from, i / 2, i % 2).template load<T, pack_width>();
    }
    Pack<T, pack_width> gains[2] = {};
    RADIANCE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (heads.weight && has(0, half))
        gains[half] = Run(heads.weight, 0, 0, ends[half]).from<T>(starts[half]).template load<T, pack_width>();
    }
    Eight cos, sin;
    if (turns && token < tokens) {
      const bool is_f32 = !is_any<T> && (frequencies || table.format == Format::f32);
      is_f32 ? look_up<float>(token, pair, pairs, cos, sin) : look_up<T>(token, pair, pairs, cos, sin);
    }
    RADIANCE_UNROLL
    for (int head = 0; head < team_heads; ++head) {
      Eight halves[2] = {widen(packs[head][0]), widen(packs[head][1])};
      if (heads.weight) {
        const float squares = teams.reduce(shared, add_squares(halves[1], add_squares(halves[0], 0)), Sum());
        const float factor = fast_rsqrt(multiply_add(squares, inverse_size, eps));
        RADIANCE_UNROLL
        for (int i = 0; i < 2 * pack_width; ++i) halves[i / 8][i % 8] *= factor * (offset + gains[i / 8][i % 8]);
      }
      if (turns) rotate(halves, cos, sin);
      RADIANCE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (has(head, half)) run(heads.to, head, half).template store<T>(halves[half]);
      }
    }
  }

  // `Entry` is the element type of the table. All loads are under way before the first is used.
  template <class Entry>
  RADIANCE_DEVICE void look_up(int token, int first, int pairs, Eight& cos, Eight& sin) const {
    const int position = positions.column_bytes != 0 ? positions(0, token) : positions(token);
    if (sections.count == 1 && table) {
      const Run row = Run(table, 1, table.offset(position), pairs).from<Entry>(first);
      cos = widen(row.load<Entry, pack_width>());
      sin = widen((row + pairs * table.strides[1]).template load<Entry, pack_width>());
      return;
    }
    const int second = sections.count > 1 ? positions(1, token) : position;
    const int third = sections.count > 1 ? positions(2, token) : position;
    const auto row_of = [&](int pair) { return sections.pick(pair, position, second, third); };
    if (frequencies) {
      const Eight speeds = load_eight<Entry>(Run(frequencies, 0, 0, pairs), first);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i)
        sine_and_cosine(static_cast<float>(row_of(first + i)) * speeds[i], sin[i], cos[i]);
      return;
    }
    RADIANCE_UNROLL
    for (int i = 0; i < pack_width; ++i) {
      const Run row = Run(table, 1, table.offset(row_of(first + i)), pairs).from<Entry>(first + i);
      cos[i] = row.load<Entry, 1>()[0];
      sin[i] = (row + pairs * table.strides[1]).template load<Entry, 1>()[0];
    }
  }

  RADIANCE_DEVICE void rotate(Eight (&halves)[2], const Eight& cos, const Eight& sin) const {
    const auto turn = [&](float& a, float& b, int i) {
      const float turned = multiply_add(a, cos[i], -(b * sin[i]));
      b = multiply_add(b, cos[i], a * sin[i]);
      a = turned;
    };
    if (is_neox) {
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) turn(halves[0][i], halves[1][i], i);
    } else {
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) turn(halves[i / 4][i % 4 * 2], halves[i / 4][i % 4 * 2 + 1], i);
    }
  }
};

void launch_rope(const Launch& call) {
  const Tensor& q = call["q"];
  const Tensor* const table = call.find("cos_sin");
  const int pairs = table != nullptr ? extent(call, "cos_sin", 1) / 2 : extent(call, "frequencies", 0);
  const bool has_norm = call.find("q_weight") != nullptr;
  const int size = has_norm ? extent(call, "q", 2) : 2 * pairs;
  const Index lanes = ceil_div(pairs, pack_width) + ceil_div(size - 2 * pairs, 2 * pack_width);
  if (lanes > Teams::threads) throw Decline("a head has at most 4096 channels");
  const Heads queries(&q, &q, call.find("q_weight"), pairs);
  const Heads keys(call.find("k"), call.find("k"), call.find("k_weight"), pairs);
  const Heads gate(call.find("gate"), call.find("gate_out"), nullptr, 0);
  const Tensor& waves = table != nullptr ? *table : call["frequencies"];
  bool is_typed =
      pairs % pack_width == 0 && holds_packs(&waves, waves.format == Format::f32 ? Format::f32 : q.format, pack_width);
  for (const char* name : {"q", "k", "q_weight", "k_weight", "gate", "gate_out"})
    is_typed &= holds_packs(call.find(name), q.format, pack_width);
  const auto real = [&](const char* name) { return has_norm ? static_cast<float>(call.real(name)) : 0; };
  with_element_type(q.format, is_typed, [&]<class T>(T) {
    const Index groups = ceil_div(std::max(queries.count, keys.count), Rope<T>::team_heads);
    const Teams teams(static_cast<int>(q.shape[0] * groups), lanes);
    launch(call.stream, {teams.blocks(), gate.count > 0 ? 3 : 2},
           Rope<T>{{queries, keys, gate},
                   View(table),
                   View(call.find("frequencies")),
                   Integers<int>(&call["positions"]),
                   Sections(call),
                   teams,
                   extent(call, "q", 0),
                   size,
                   call.word("style") == "neox",
                   real("eps"),
                   real("weight_offset")});
  });
}

}  // namespace

void add_rope(std::vector<Kernel>& kernels) {
  for (const char* op : {"rope", "qk_norm_rope"}) {
    kernels.push_back({.name = op,
                       .op = op,
                       .launch = launch_rope,
                       .recipe = "plain",
                       .serves = {{"frequencies", {"no", "no", "yes"}}},
                       .laws = unsplit_laws()});
  }
}

}  // namespace radiance::kernels
