#include "../norm/rmsnorm.hpp"

namespace radiance::kernels {
namespace {

using namespace gpu;

// Which row of positions each pair takes.
struct Sections {
  int first_end = 0, second = 0, third = 0;
  bool is_cyclic = true;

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

// The queries or the keys. The queries' gate is only copied.
struct Heads {
  View values, weight, gate, gate_out;
  int count;
};

// A team takes a few heads of a token, and each lane one pack of each, so that a load or a store covers whole lines.
// While the packs are on their way, the block looks up each of its angles once.
template <class T, bool has_norm>
struct Rope {
  static constexpr int threads = is_any<T> ? Teams::threads : 64;
  static constexpr int resident_blocks = is_any<T> ? 0 : 14;
  static constexpr int team_heads = is_any<T> ? 1 : 4;
  struct Shared {
    Eight cos[threads], sin[threads];  ///< Of each channel. The first of a pair has its sine negated.
    Eight values[is_any<T> ? threads : 1];
    Teams::Shared sums;
  };

  Heads queries, keys;
  View table, frequencies;
  Integers<int> positions;
  Sections sections;
  Teams teams;
  unsigned query_teams, token_teams;
  int pairs;
  int size;  ///< The channels of a head that are touched.
  bool is_neox;
  float eps, offset;
  float inverse_size = 1 / static_cast<float>(size);
  Teams angle_teams{0, std::min(pairs, threads)};

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    admit_next_kernel();
    const unsigned token = teams.row() / token_teams;
    const unsigned team = teams.row() - token * token_teams;
    const Heads& heads = team < query_teams ? queries : keys;
    const unsigned first_head = (team < query_teams ? team : team - query_teams) * team_heads;
    const int channel = teams.lane() * pack_width;
    const int count = teams.row() < teams.rows && channel < size ? heads.count - static_cast<int>(first_head) : 0;
    const auto each_head = [&](const View& view, const auto& visit) {
      const Run first = Run(view, 2, view.offset(token, first_head), size).from<T>(channel);
      RADIANCE_UNROLL
      for (int head = 0; head < team_heads; ++head) visit(first + head * view.strides[1], head);
    };
    Pack<T, pack_width> packs[team_heads] = {}, gates[team_heads], gains = {};
    const auto load = [&](const View& view, Pack<T, pack_width>* loaded) {
      each_head(view, [&](const Run& run, int head) {
        if (head < count) loaded[head] = run.load<T, pack_width>();
      });
    };
    load(heads.values, packs);
    if (has_norm && count > 0) gains = Run(heads.weight, 0, 0, size).from<T>(channel).template load<T, pack_width>();
    if (has_norm && heads.gate) load(heads.gate, gates);
    const int first_token = teams.first_row() / token_teams;
    look_up(shared, first_token);
    if (has_norm && heads.gate) {
      each_head(heads.gate_out, [&](const Run& run, int head) {
        if (head < count) run.store(gates[head]);
      });
    }
    sync_block();
    const int angles = (token - first_token) * teams.lanes + teams.lane();
    const Eight cos = shared.cos[angles], sin = shared.sin[angles];
    each_head(heads.values, [&](const Run& run, int head) {
      Eight values = widen(packs[head]);
      if constexpr (has_norm) {
        const float squares = teams.reduce(shared.sums, add_squares(values, 0), Sum());
        const float factor = fast_rsqrt(multiply_add(squares, inverse_size, eps));
        RADIANCE_UNROLL
        for (int i = 0; i < pack_width; ++i) values[i] *= factor * (offset + gains[i]);
      }
      const Eight others = partners(shared, values, channel);
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) {
        if (channel + (is_any<T> ? i : 0) < 2 * pairs) values[i] = multiply_add(values[i], cos[i], others[i] * sin[i]);
      }
      if (head < count) run.store<T>(values);
    });
  }

  RADIANCE_DEVICE void look_up(Shared& shared, int first_token) const {
    const int last_token = (smaller(teams.first_row() + teams.block_rows, teams.rows) - 1) / token_teams;
    RADIANCE_NO_UNROLL
    for (int token = first_token + (thread_index() >> angle_teams.lane_bits); token <= last_token;
         token += threads >> angle_teams.lane_bits) {
      RADIANCE_NO_UNROLL
      for (int pair = angle_teams.lane(); pair < pairs; pair += angle_teams.lanes) {
        const int position = positions(sections.row_of(pair), token);
        float cos = 0, sin = 0;
        if (table) {
          const Scalar entries[2] = {table.scalar(position, pair), table.scalar(position, pairs + pair)};
          const Scalar::Halves loaded[2] = {entries[0].load(), entries[1].load()};
          cos = entries[0].value(loaded[0]);
          sin = entries[1].value(loaded[1]);
        } else {
          sine_and_cosine(static_cast<float>(position) * frequencies(pair), sin, cos);
        }
        const int first = (token - first_token) * teams.lanes * pack_width + (is_neox ? pair : 2 * pair);
        const int second = first + (is_neox ? pairs : 1);
        at(shared.cos, first) = at(shared.cos, second) = cos;
        at(shared.sin, first) = -sin;
        at(shared.sin, second) = sin;
      }
    }
  }

  // The other value of each channel's pair.
  RADIANCE_DEVICE Eight partners(Shared& shared, const Eight& values, int channel) const {
    Eight others{};
    if (!is_neox) {
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) others[i] = values[i ^ 1];
    } else if constexpr (is_any<T>) {
      shared.values[thread_index()] = values;
      sync_block();
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) {
        if (channel + i < 2 * pairs)
          others[i] = at(shared.values, thread_index() * pack_width + i + (channel + i < pairs ? pairs : -pairs));
      }
    } else {
      const int source = thread_index() + (channel < pairs ? pairs : -pairs) / pack_width;
      RADIANCE_UNROLL
      for (int i = 0; i < pack_width; ++i) others[i] = shuffle(values[i], source);
    }
    return others;
  }

  static RADIANCE_DEVICE float& at(Eight* packs, int channel) { return reinterpret_cast<float*>(packs)[channel]; }
};

template <bool has_norm>
void launch_rope(const Launch& call) {
  const Tensor& q = call["q"];
  const Tensor* const table = call.find("cos_sin");
  const int pairs = table != nullptr ? extent(call, "cos_sin", 1) / 2 : extent(call, "frequencies", 0);
  const int size = has_norm ? extent(call, "q", 2) : 2 * pairs;
  if (size > Teams::threads * pack_width) throw Decline("a head has at most 2048 channels");
  const auto view = [&](const char* name) { return View(call.find(name)); };
  const Heads queries{view("q"), view("q_weight"), view("gate"), view("gate_out"), extent(call, "q", 1)};
  const Heads keys{view("k"), view("k_weight"), {}, {}, call.find("k") != nullptr ? extent(call, "k", 1) : 0};
  Integers<int> positions(&call["positions"]);
  if (call["positions"].rank() == 1) std::swap(positions.row_bytes, positions.column_bytes);
  // On the vector path, a pair lies within 32 lanes and a head within a block.
  bool is_typed = pairs % pack_width == 0 && 2 * pairs <= 32 * pack_width && size <= 64 * pack_width;
  for (const char* name : {"q", "k", "q_weight", "k_weight", "gate", "gate_out"})
    is_typed &= holds_packs(call.find(name), q.format, pack_width);
  const auto real = [&](const char* name) { return has_norm ? static_cast<float>(call.real(name)) : 0; };
  with_element_type(q.format, is_typed, [&]<class T>(T) {
    using Op = Rope<T, has_norm>;
    const unsigned query_teams = blocks_for(queries.count, Op::team_heads);
    const unsigned token_teams = query_teams + blocks_for(keys.count, Op::team_heads);
    Teams teams(static_cast<int>(q.shape[0] * token_teams), ceil_div(size, pack_width));
    teams.block_rows = Op::threads / teams.lanes;
    launch(call.stream, {teams.blocks()},
           Op{queries, keys, View(table), view("frequencies"), positions, Sections(call), teams, query_teams,
              token_teams, pairs, size, call.word("style") == "neox", real("eps"), real("weight_offset")});
  });
}

}  // namespace

void add_rope(std::vector<Kernel>& kernels) {
  for (const auto& [op, function] : {std::pair{"rope", &launch_rope<false>}, {"qk_norm_rope", &launch_rope<true>}}) {
    kernels.push_back({.name = op,
                       .op = op,
                       .launch = function,
                       .recipe = "plain",
                       .serves = {{"frequencies", {"no", "no", "yes"}}},
                       .laws = unsplit_laws()});
  }
}

}  // namespace radiance::kernels
